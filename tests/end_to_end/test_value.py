"""Tasks and a value formula, from label columns to responses."""

import numpy as np
import pyarrow as pa
import pytest

import silvergrace
from tests.bare import loaded_bare
from tests.worlds import NOON, TINY, assert_alike, assert_promises, catalog, in_modes, names

COUNT, USERS, EVENTS = 24, 600, 8
BIDS = [None if item == 0 else 1.0 + item % 5 for item in range(COUNT)]
REQUEST = {"history": ["item-3"], "user": {"team": "a"}, "time": NOON, "k": COUNT}


@pytest.fixture(scope="module")
def path(publish, device):
    """Team a clicks on even items and team b on odd ones. Only the first four items sell, and half of that is known."""
    random = np.random.default_rng(0)
    users, items = np.arange(USERS).repeat(EVENTS), random.integers(COUNT, size=USERS * EVENTS)
    teams = random.integers(2, size=USERS)
    events = {
        "user_id": users,
        "item_id": np.array(names(COUNT))[items],
        "position": np.arange(len(users)),
        "Click": items % 2 == teams[users],
        "purchase": pa.array((items < 4) * 0.5, mask=random.random(len(users)) < 0.5),
    }
    people = pa.table({"user_id": range(USERS), "team": np.array(["a", "b"])[teams]})
    config = TINY | {"ranker": {"tasks": ["click", "purchase"]}, "value": {"formula": "bid * click + 0.3 * purchase"}}
    config["training"] = TINY.get("training", {}) | {"positives": ""}
    return publish(catalog(COUNT, bid=BIDS), config, device, events=pa.table(events), users=people)


def by_item(response):
    return np.array([response.scores[response.ids.index(id)] for id in names(COUNT)])


def test_values_follow_the_labels_and_the_bids(path, device):
    first, second = map(by_item, silvergrace.load(path, device).retrieve([REQUEST, REQUEST | {"user": {"team": "b"}}]))
    clicks = np.array([first[4:], second[4:]]) / BIDS[4:]
    assert clicks[0, 0::2].min() > 2 * clicks[0, 1::2].max()
    assert clicks[1, 1::2].min() > 2 * clicks[1, 0::2].max()
    assert clicks.sum(1) == pytest.approx([10 / COUNT] * 2, rel=0.4)  # each item is as likely as any other to be next
    assert first[0] == pytest.approx(0.3 * 0.5 / COUNT, rel=0.5)  # no bid


def test_every_back_end_and_mode_gives_the_scripted_values(path, load, device, interpreted):
    ids, scores = loaded_bare(path, device).recommend(["item-3"], {"team": ["a"]}, COUNT, "hybrid", float(NOON))
    for response in load(path).retrieve(in_modes(["ann"], **REQUEST) if interpreted else in_modes(**REQUEST)):
        assert_alike(response.to_dict(), {"ids": ids, "scores": scores.tolist()})


def test_another_formula_needs_no_training(path, publish, device):
    config = {"value": {"formula": "exp(bid * 1000) / bid * (1 - 2 * min(bid - 1, 1)) + purchase / relevance"}}
    items = catalog(COUNT + 1, bid=[0.0] * COUNT + [2.0])
    model, earlier = (silvergrace.load(one, device) for one in (publish(items, config, from_model=path), path))
    unranked = REQUEST | {"mode": "ann", "rank": False, "exclude": [f"item-{COUNT}"]}
    everything = REQUEST | {"k": COUNT + 1}
    response, plain = model.retrieve([everything, unranked])
    assert_promises(everything, response, names(COUNT + 1))
    assert (response.ids[-1], response.scores[-1] < -1e38) == (f"item-{COUNT}", True)
    assert by_item(response) == pytest.approx([0.5] * 4 + [0] * (COUNT - 4), abs=0.12)
    assert_alike(plain.to_dict(), earlier.retrieve([unranked])[0].to_dict())
