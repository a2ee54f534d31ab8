"""Requests that are too large or make no sense, by `Model.retrieve` and by the file's own codec."""

import functools
import json
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import silvergrace
from silvergrace import InputError, limits
from silvergrace.artifact import load_script
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import parse_request
from silvergrace.rules.interpreter import passes
from silvergrace.rules.lexer import scan
from silvergrace.rules.parser import parse
from silvergrace.text.json_lines import decode_object
from tests.fuzzing import NUMBERS, NUMERALS, ODD, RULES, SURROGATES, TEXTS, damaged, fuzz, outcome
from tests.random_rules import POOLS, as_keys
from tests.worlds import MODES, NOON, ODD_IDS, WIDTH, assert_alike, assert_promises, vector_catalog

MB = 2**20


@pytest.fixture(scope="module")
def engine(world_file):
    return LiveEngine(world_file, "cpu")


@pytest.fixture(scope="module")
def bare(world_file):
    """Encodes a request as `recommend` does."""
    codec = load_script(world_file, "cpu").codec

    def encode(history=(), user=None, k=3, mode="ann", filter="", exclude=(), cap=None):
        return codec(list(history), user or {}, k, mode, float(NOON), filter, list(exclude), None, True, cap)

    return encode


def peak_of(function, *arguments):
    """Its outcome, and the most bytes that Python and NumPy held for it."""
    tracemalloc.start()
    try:
        return outcome(function, *arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Each makes a request of a size, and has the greatest size that is allowed.
SIZES = {
    "history": (lambda size: {"history": ["a"] * size}, limits.MAX_IDS),
    "exclude": (lambda size: {"exclude": ["a"] * size}, limits.MAX_IDS),
    "values": (lambda size: {"user": {"a": [], "b": ["c"] * (size - 1)}}, limits.MAX_USER_VALUES),
    "id": (lambda size: {"exclude": ["a" * size]}, limits.MAX_TEXT),
    "value": (lambda size: {"user": {"a": ["\u00e9" * size]}}, limits.MAX_TEXT),
    "name": (lambda size: {"user": {"\u00e9" * size: ["a"]}}, limits.MAX_NAME),
    "k": (lambda size: {"k": size}, limits.MAX_K),
    "rule": (lambda size: {"filter": "age = 1".ljust(size)}, limits.MAX_RULE),
    "token": (lambda size: {"filter": "zip = '" + "\u00e9" * (size - 2) + "'"}, limits.MAX_TEXT),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_size_is_taken_up_to_its_limit_and_then_refused_without_a_copy(engine, bare, name):
    make, most = SIZES[name]
    engine.prepare(make(most))
    if most <= limits.MAX_TEXT:  # the others take TorchScript seconds
        bare(**make(most))
    with pytest.raises(torch.jit.Error, match=rf"InputError: .* ({most}|{most:,})\b"):
        bare(**make(most + 1))
    for size in (most + 1, 4 * most):
        message, peak = peak_of(engine.prepare, make(size))
        assert f" {most}" in message.replace(",", "")
        assert peak < MB


ACCENTS = "a" + "\u0301\u0316" * 30_000
FAR_PAST = {
    "name of many values": ({"user": {"n" * MB: ["1"] * 10_000}}, "field user: a name"),
    "name in a rule": ({"filter": "n" * 60_000 + " = 1"}, "name has more than 256"),
    "name of a cap": ({"cap": {"n" * 8 * MB: 1}}, "field cap: a name"),
    "array of ids": ({"history": np.broadcast_to(1, 10**10)}, "too many"),
    "array of values": ({"user": {"a": torch.ones(1).expand(10**10)}}, "more than 100,000 values"),
    "accents": ({"user": {"a": ACCENTS}}, "accents in a row"),
    "accents that decompose": ({"user": {"a": "\u0f73" * 60_000}}, "accents in a row"),
    "accents in a rule": ({"filter": f"zip = '{ACCENTS}'"}, "accents in a row"),
    "integer": ({"user": {"age": 1 << 8 * MB}}, "not a usable number"),
    "integer in a list": ({"k": [10**5000]}, "a very long integer"),
    "wide vector": ({"vector": range(10**10)}, "at most 8,192"),
    "text in a vector": ({"vector": ["a" * MB] + [0] * 100}, "flat list"),
    "deep list": ({"mode": functools.reduce(lambda inner, _: [inner], range(5000), [])}, "not a mode"),
    "matrix": ({"k": [np.eye(2)]}, "field k"),
    "bushy list": ({"k": [[[[[["a" * 80] * 6] * 6] * 6] * 6] * 6] * 6}, "field k"),
}


@pytest.mark.parametrize("name", FAR_PAST)
def test_what_would_take_gigabytes_or_minutes_is_refused_in_little_memory(engine, name):
    request, expected = FAR_PAST[name]
    message, peak = peak_of(engine.prepare, request)
    assert expected in message
    assert peak < MB


def test_accents_are_counted_wherever_they_begin():
    for start in range(1, 2 * limits.MAX_ACCENTS):
        most = "a" * start + "\u0316" * limits.MAX_ACCENTS
        assert parse_request({"user": {"a": most * 2}}).user == {"a": [most * 2]}
        with pytest.raises(InputError, match="accents in a row"):
            parse_request({"user": {"a": most + "\u0316"}})


@pytest.mark.parametrize(
    ("piece", "expected"),
    [("(", "more than 32 deep"), ("10,", "more than 1000 values"), ("NOT(" * 32 + "a=1" + ")" * 32 + "OR ", "tests")],
    ids=["depth", "values", "tests"],
)
def test_a_rule_is_read_only_as_far_as_its_limits(monkeypatch, piece, expected):
    """Under tracemalloc the real limits take seconds, so these are a hundredth of them."""
    for name in ("MAX_TESTS", "MAX_VALUES", "MAX_TOKENS"):
        monkeypatch.setattr(limits, name, getattr(limits, name) // 100)
    text = "a IN (" * (piece == "10,") + piece * (2 * MB // len(piece))
    message, peak = peak_of(parse, text)
    assert expected in message
    assert peak < len(text)


def test_the_scripted_lexer_stops_early():
    assert scan("(" * MB, 3) == ["("] * 3
    (token,) = scan("a" * MB, 3)
    assert limits.MAX_TEXT < len(token) < MB // 2


def test_a_rule_that_the_lexer_cut_short_is_never_taken_for_whole(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKENS", 2)
    with pytest.raises(InputError, match="more than 2 words, values and signs"):
        parse("a = 1 AND b = 2")


def test_a_repeated_value_is_looked_up_once(engine, bare):
    once, often = ({"user": {"country": ["US"] * count}} for count in (1, 1000))
    assert engine.prepare(often).encoded.values.tolist() == bare(**often).values == bare(**once).values != []


def test_a_catalog_may_hold_what_a_rule_cannot_name(publish):
    columns = {"a": ["b\u2019, \u2018c"] * 2, "accents": [ACCENTS[:200]] * 2, "n" * 300: [1, 2]}
    model = silvergrace.load(publish(vector_catalog(np.eye(2), **columns).drop_columns("n")), "cpu")
    assert len(model.retrieve([{"vector": [1, 0], "filter": 'a = "b\u2019, \u2018c"'}])[0].ids) == 2


_TEXTS = TEXTS | st.sampled_from(NUMERALS) | st.builds(str.__add__, TEXTS, SURROGATES)
_JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=5,
)
_IDS = st.lists(st.sampled_from(ODD_IDS) | TEXTS | st.integers(-1, 9), max_size=5)
_VALUES = st.sampled_from([value for pool in POOLS.values() for value in pool] + NUMERALS) | NUMBERS | TEXTS
_NAMES = st.sampled_from([*POOLS, "AGE"]) | TEXTS
_FIELDS = {
    "user_id": TEXTS,
    "history": _IDS,
    "exclude": _IDS,
    "user": st.dictionaries(_NAMES, _VALUES | st.lists(_VALUES, max_size=3), max_size=4),
    "filter": RULES,
    "vector": st.lists(st.floats(-1e15, 1e15) | st.integers(-2, 2), min_size=WIDTH, max_size=WIDTH),
    "k": st.sampled_from([1, 2.0, 33, limits.MAX_K]),
    "mode": st.sampled_from(MODES),
    "rank": st.booleans(),
    "cap": st.dictionaries(_NAMES, st.integers(1, 3) | NUMBERS, max_size=1),
    "time": NUMBERS | damaged(st.just(["2026-03-01", "T12:00:00", "-05:00"]), st.sampled_from(ODD + NUMERALS)),
}
_GOOD = {"history": ["item-3"], "user": {"age": 21, "country": "US"}, "k": 5, "time": NOON}


@st.composite
def _requests(draw):
    names = draw(st.lists(st.sampled_from(list(_FIELDS)), min_size=1, max_size=3))
    return _GOOD | {name: draw(_JSON if draw(st.integers(0, 3)) == 3 else _FIELDS[name]) for name in names}


@fuzz(50)
@given(_requests())
def test_a_fuzzed_request_is_refused_by_field_or_answered_without_harm(world, engine, raw):
    prepared = outcome(engine.prepare, raw)
    if isinstance(prepared, str):
        assert prepared.startswith("field ")
        return
    request, good = prepared.request, engine.prepare(_GOOD)
    response, beside = engine.answer([prepared, good])
    assert_alike(beside.to_dict(), engine.answer([good])[0].to_dict())
    rule, rows = parse(request.filter), dict(zip(world.ids, world.attributes))
    unfiltered = world.eligible({"user": request.user, "exclude": request.exclude, "time": request.time})
    eligible = {id for id in unfiltered if passes(rule, as_keys(rows[id]))}
    most = len(response.ids) if request.cap else request.k
    assert_promises({"k": most, "mode": request.mode or "hybrid"}, response, eligible)


@fuzz(50)
@given(RULES)
def test_a_fuzzed_filter_gets_one_program_from_both_compilers(engine, bare, text):
    text = unicodedata.normalize("NFC", text)
    prepared = outcome(engine.prepare, {"filter": text})
    if isinstance(prepared, str):
        with pytest.raises(torch.jit.Error, match="InputError"):
            bare(filter=text)
    else:
        assert bare(filter=text).filter == prepared.encoded.filter.tolist()


_JSON_PIECES = st.sampled_from([*'{}[]:,"\\', "\\ud800", "\\u0000", "null", "NaN", "-Infinity", "[" * 5000, "1" * 5000])


@fuzz(25)
@given(damaged(_requests().map(lambda raw: json.dumps(raw).split(" ")), _JSON_PIECES | st.sampled_from(ODD + NUMERALS)))
def test_fuzzed_json_is_read_or_refused(engine, text):
    outcome(lambda: engine.prepare(decode_object(text.encode())))
