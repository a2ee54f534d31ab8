"""A cap, against a walk down the same request's uncapped answer."""

from collections import Counter

import numpy as np
import pytest
import torch

import silvergrace
from tests.worlds import NOON, assert_alike, assert_all_alike, catalog, in_modes, names

COUNT = 70
COLUMNS = {
    "advertiser_id": [None if i % 10 == 9 else f"a{i * i % 7}" for i in range(COUNT)],
    "tier": [i % 2 for i in range(COUNT)],
    "tags": [["x", "y"]] * COUNT,
}
REQUEST = {"history": ["item-3"], "time": NOON, "filter": "n != 5"}


@pytest.fixture(scope="module")
def path(train):
    """A budget of 20 candidates, or with a cap the whole catalog."""
    return train(catalog(COUNT, **COLUMNS), {"retrieval": {"min_candidates": 20}})


def walk(ids, cap, k):
    ((column, most),) = cap.items()
    values, seen, kept = dict(zip(names(COUNT), COLUMNS[column.lower()])), Counter(), []
    for id in ids:
        seen[values[id]] += 1
        if values[id] is None or seen[values[id]] <= most:
            kept.append(id)
    return kept[:k]


def test_a_cap_keeps_the_best_of_each_value(path, load, interpreted):
    model = load(path)
    ways = in_modes(**REQUEST) + in_modes(["ann", "generative"], rank=False, **REQUEST)
    cases = [({"advertiser_id": 1}, 10), ({"Advertiser_ID": 2}, 9), ({"tier": 3}, 10), ({"tier": 1}, 1)]
    if interpreted:
        ways, cases = ways[1:2], cases[:2]
    for way in ways:
        whole, *capped = model.retrieve([way | {"k": COUNT}] + [way | {"cap": cap, "k": k} for cap, k in cases])
        for (cap, k), response in zip(cases, capped):
            if k > 1:  # a cap of k or more is no cap, and brings no more candidates
                assert response.ids == walk(whole.ids, cap, k) != whole.ids[:k]
            assert 0 < len(response.ids) <= k
            assert (np.diff(response.scores) <= 0).all()


def test_a_cap_changes_no_other_answer_of_its_batch(path, device):
    model = silvergrace.load(path, device)
    caps = [None, {"tier": 2}, {}, {"advertiser_id": 1}, {"tier": 2**40}]
    requests = [request | {"cap": cap} for cap in caps for request in in_modes(k=6, **REQUEST)]
    assert_all_alike(model.retrieve(requests), [model.retrieve([request])[0] for request in requests])


def test_the_scripted_module_caps_alike(path, device):
    cap = {"advertiser_id": 1}
    ids, scores = torch.jit.load(path, device).recommend(["item-3"], {}, 8, "hybrid", float(NOON), "n != 5", cap=cap)
    (expected,) = silvergrace.load(path, "cpu").retrieve([REQUEST | {"k": 8, "cap": cap}])
    assert_alike({"ids": ids, "scores": scores.tolist()}, expected.to_dict())


def test_a_bad_cap_is_refused(path):
    model = silvergrace.load(path, "cpu")
    for cap, message in [
        (2, "expected a column and an integer"),
        ({"tier": 1.5}, "expected a column and an integer"),
        ({"tier": True}, "expected a column and an integer"),
        ({"tier": 0}, "at least 1"),
        ({"tier": 1, "n": 1}, "one column, not 2"),
        ({"advertiser": 1}, "did you mean advertiser_id"),
        ({"tags": 1}, "several values of"),
    ]:
        with pytest.raises(silvergrace.InputError, match=f"field cap: .*{message}"):
            model.retrieve([{"cap": cap}])


def test_an_upsert_cannot_take_a_cap_away_from_everyone(path):
    model, row = silvergrace.load(path, "cpu"), {"item_id": "new", "text": "topic1", "tags": ["x", "z"], "n": -1}
    with pytest.raises(silvergrace.InputError, match=r"items\[0\], field tier: .*caps"):
        model.upsert([row | {"tier": [0, 1]}])
    model.upsert([row | {"tier": [1]}])
    assert model.retrieve([{"filter": "n < 0", "cap": {"tier": 1}}])[0].ids == ["new"]
    model.upsert([row | {"item_id": f"new-{n}", "shop": shop} for n, shop in enumerate(["a", "a", ["a", "b"], []])])
    capped = {"filter": "n < 0 AND shop IS NOT NULL", "cap": {"shop": 1}}
    assert sorted(model.retrieve([capped])[0].ids) in (["new-0", "new-3"], ["new-1", "new-3"])
    assert model.explain(capped, "new-2")["cap"] == {"shop": 1}
    assert len(model.retrieve([{"filter": "shop = 'a'"}])[0].ids) == 3
