import time
from datetime import datetime

import numpy as np
import pytest
import torch

from silvergrace import InputError
from silvergrace.limits import MAX_K
from silvergrace.request.parsing import parse_request

FIELDS = ["user_id", "history", "user", "filter", "exclude", "vector", "k", "mode", "rank", "time"]
NOON = 1772366400.0


@pytest.mark.parametrize("raw", [{}, dict.fromkeys(FIELDS)])
def test_absent_and_null_fields_take_their_defaults(raw, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOON)
    request = parse_request(raw)
    assert [getattr(request, name) for name in FIELDS] == [None, [], {}, "", [], None, 100, None, True, NOON]


def test_values_become_canonical():
    user = {"Country": "US", "age": 31.0, "vip": True, "city": "Ko\u0308ln", "tags": ["007", 7], "none": [], "x": None}
    request = parse_request({"user_id": 5, "history": ["007", 2**63, 12.0], "exclude": {"é"}, "user": user, "k": MAX_K})
    assert (request.user_id, request.history, request.exclude) == ("5", ["007", "9223372036854775808", "12"], ["é"])
    assert request.k == MAX_K
    assert request.user == {
        "country": ["US"],
        "age": ["31"],
        "vip": ["true"],
        "city": ["K\u00f6ln"],
        "tags": ["007", "7"],
        "none": [],
    }


def test_a_whole_number_may_be_written_as_a_float():
    request = parse_request({"k": 2.0, "cap": {"brand": 1.0}})
    assert repr((request.k, request.cap)) == "(2, {'brand': 1})"


def test_arrays_and_tensors():
    request = parse_request(
        {
            "history": np.array(["a", "b"]),
            "exclude": torch.tensor([4, 5]),
            "user": {"score": np.float32(19.9), "vip": np.True_, "tags": np.array([1, 2])},
            "vector": torch.tensor([1, 0.5], dtype=torch.bfloat16, requires_grad=True),
            "k": np.int64(3),
            "mode": "ann",
            "rank": np.False_,
        }
    )
    assert (request.history, request.exclude, request.k, request.rank) == (["a", "b"], ["4", "5"], 3, False)
    assert request.user == {"score": ["19.9"], "vip": ["true"], "tags": ["1", "2"]}
    np.testing.assert_array_equal(request.vector, np.array([1, 0.5], np.float32), strict=True)


@pytest.mark.parametrize(
    "moment",
    [
        *("2026-03-01T12:00:00Z", "2026-03-01 12:00", "2026-03-01T07:00:00-05:00", "1772366400"),
        *(202603011200, 202603011200.0),
        *(NOON, int(NOON) * 1000, datetime(2026, 3, 1, 12), np.datetime64("2026-03-01T12:00", "ns")),
    ],
)
def test_times(moment):
    assert parse_request({"time": moment}).time == NOON


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ([], "A request is an object"),
        ({"histroy": []}, "unknown field 'histroy'. Did you mean 'history'"),
        *(({"k": k}, "field k: expected an integer from 1 to 16,384") for k in (0, MAX_K + 1, True, 2.5, np.inf, "10")),
        ({"history": "sku-4"}, "field history: expected a list"),
        ({"history": {"a", "b"}}, "field history: expected a list"),
        *(({"exclude": [one]}, "field exclude: .* is not an id") for one in (None, True, 1.5, 2.0**53, ["a"])),
        *(({"history": ids}, "field history: ") for ids in (torch.ones(2).to_sparse(), torch.ones(2, device="meta"))),
        ({"user": ["US"]}, "field user: expected an object"),
        ({"user": {"Age": 1, "age": None}}, "'Age' and 'age' are one attribute"),
        *(({"user": {"x": x}}, "field user.x: ") for x in (["a", None], [["a"]], {"a": 1}, np.nan, [np.inf], "\ud800")),
        *(({name: "\udc00"}, f"field {name}: .* surrogate") for name in ("filter", "user_id")),
        ({"filter": {"price": 20}}, "field filter: expected a rule as text"),
        *(({"vector": v}, "field vector: expected a flat") for v in ([], [[1]], ["1"], [1, True], [1, None], [1, [2]])),
        *(({"vector": [0, x]}, "field vector: element 1") for x in (np.nan, -np.inf, 1e39)),
        ({"mode": "generate"}, "Did you mean 'generative'"),
        ({"rank": 0}, "field rank: expected true or false"),
        ({"rank": False, "mode": "hybrid"}, 'field rank: .*"ann" or "generative"'),
        *(({"time": t}, "field time: ") for t in ("noon", "03/04/2026", np.nan, np.inf, True, 10**400)),
    ],
)
def test_mistakes_name_the_field(raw, message):
    with pytest.raises(InputError, match=message):
        parse_request(raw)


@pytest.mark.parametrize("pair", [[48.85, -2.35], [1e-7, 0.5], [48.0, 2.5], [48.0, 2.0], [0.5, "x"], [1e300, 0.5]])
def test_a_list_of_two_numbers_is_read_as_any_other(pair):
    listed, other = (parse_request({"user": {"home": values}}) for values in (pair, tuple(pair)))
    assert (listed.user, listed.fractions) == (other.user, other.fractions)
