"""Trend and value steer both retrievers: on every back end, under bare torch, for upserted items and on shards."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import silvergrace
from silvergrace.indexing import boosts
from tests.bare import loaded_bare
from tests.sharding.test_variants import merged_answers
from tests.worlds import MODES, NOON, PARTIAL, TINY, assert_alike, assert_promises, in_modes

REQUEST = {"history": ["item-3"], "time": NOON, "k": 3}
FRESH = {"note": "new"}  # a new column moves an item to the fresh segment
UNRANKED = in_modes(["ann", "generative"], **REQUEST, rank=False)


def with_bids(world):
    return world.items.append_column("bid", [np.random.default_rng(0).lognormal(0, 0.3, len(world.ids))])


@pytest.fixture(scope="module")
def open_ids(world):
    return sorted(world.eligible(REQUEST))


@pytest.fixture(scope="module")
def path(world, open_ids, publish):
    """Each span of the log has its craze. The last is for the first open item, and the one before for the second."""
    random, count = np.random.default_rng(0), 6000
    crazes = np.array([*random.choice(world.ids, 10), open_ids[1], open_ids[0]])[np.arange(count) * 12 // count]
    items = np.where(random.random(count) < 0.5, crazes, random.choice(world.ids, count))
    events = {
        "user_id": random.integers(1500, size=count),
        "item_id": items,
        "timestamp": NOON - 60 * np.arange(count)[::-1],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boosts, "HOT", 16)
        config = TINY | PARTIAL | {"value": {"formula": "bid * relevance"}}
        return publish(with_bids(world), config, events=pa.table(events))


def test_what_is_popular_now_leads_in_every_mode(path, load, device, open_ids, interpreted):
    requests, module = (in_modes(**REQUEST) + UNRANKED)[:: 4 if interpreted else 1], loaded_bare(path, device)
    for request, response in zip(requests, load(path).retrieve(requests)):
        assert response.ids[0] == open_ids[0]
        rank = request.get("rank", True)
        answer = module.answer(module.codec(["item-3"], {}, 3, request["mode"], float(NOON), "", [], None, rank))
        assert_alike(response.to_dict(), {"ids": answer.ids, "scores": answer.scores.tolist()})


def test_eligibility_and_counts_hold(path, load, world, interpreted):
    model = load(path)
    requests, eligible = world.requests(3, 3 if interpreted else 90)
    for _ in range(2):
        for request, response, ids in zip(requests, model.retrieve(requests), eligible):
            assert_promises(request, response, ids)
        rows = [{"item_id": id, "bid": 10.0 ** (at % 7)} for at, id in enumerate(world.ids[::5])]
        model.upsert([row | FRESH for row in rows[::2]])
        model.upsert(rows[1::2])


class ByTrend(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return 2 * inputs["trend"]


def test_a_custom_ranker_is_given_the_trend_and_has_the_last_word(path, publish, world, open_ids, device):
    config = {"value": {"formula": ""}}
    model = silvergrace.load(publish(world.items, config, from_model=path, ranker=ByTrend()), device)
    for response in model.retrieve(in_modes(**REQUEST)):
        assert response.ids[0] == open_ids[0]
        trends = [model.explain(REQUEST, id)["parts"]["trend"] for id in response.ids]
        assert response.scores == pytest.approx(2 * np.array(trends))


def raised(world, item_id, bid):
    bids = with_bids(world)["bid"].to_numpy().copy()
    bids[world.ids.index(item_id)] = bid
    return world.items.append_column("bid", [bids])


@pytest.mark.parametrize("how", ["published", "verified in parallel", "in place", "fresh", "beside a fresh item"])
def test_a_high_bid_brings_an_item_in_and_moves_no_unranked_answer(path, publish, world, open_ids, device, how):
    model = silvergrace.load(path, device)
    before = model.retrieve(in_modes(**REQUEST) + UNRANKED)
    lost = next(id for id in open_ids if model.explain(REQUEST, id)["reason"] == "not_retrieved")
    if how == "beside a fresh item":
        model.upsert([{"item_id": open_ids[1]} | FRESH])
    if how in ("in place", "fresh", "beside a fresh item"):
        model.upsert([{"item_id": lost, "bid": 1e30} | (FRESH if how == "fresh" else {})])
    else:
        config = {"retrieval": {"tree": [400, 0]}} if how != "published" else {}
        model = silvergrace.load(publish(raised(world, lost, 1e30), config, from_model=path), device)
    after = model.retrieve(in_modes(**REQUEST) + UNRANKED)
    assert [response.ids[:2] for response in after[:3]] == [[lost, open_ids[0]]] * 3
    assert [response.ids[0] for response in after[3:]] == [open_ids[0]] * 2
    assert [one.scores[0] for one in after[3:]] == pytest.approx([one.scores[0] for one in before[3:]], abs=1e-3)


def test_feeds_leave_the_summaries_of_a_publish(path, publish, world, device, monkeypatch):
    monkeypatch.setattr(boosts, "HOT", 16)
    model, bids = silvergrace.load(path, device), with_bids(world)["bid"].to_numpy().copy()
    for places, factor in ((np.arange(0, len(bids), 3), 2.5), ([7], 1e30), ([3, 4], 0), ([5], 0.1)):
        bids[places] *= factor
        model.upsert(pa.table({"item_id": np.array(world.ids)[places], "bid": bids[places]}))
    published = silvergrace.load(publish(world.items.append_column("bid", [bids]), from_model=path), device)
    ours, theirs = (one._engine.module.pipeline for one in (model, published))
    shift = (ours.boost.table - theirs.boost.table).median(1, keepdim=True).values  # as the typical bid has changed
    assert model._engine.catalog.count_fresh() == 0
    assert torch.equal(ours.value.columns, theirs.value.columns)
    assert torch.equal(ours.lists.boosted.hot, theirs.lists.boosted.hot)
    for name in ("boost.table", "lists.boosted.floors", "lists.boosted.lifts", "generator.trie.lifts"):
        found, expected = (one.get_buffer(name).view(2, -1) for one in (ours, theirs))
        gain, used = (ours.boost.beam_gain, slice(2, None)) if "trie" in name else (1, slice(None))  # not the root's
        expected = torch.where(expected == 0, 0, expected + gain * shift)
        torch.testing.assert_close(found[:, used], expected[:, used], atol=0.01 * gain, rtol=1e-3)


def test_explain_gives_the_parts_and_the_cutoffs_that_applied(path, open_ids, device):
    model = silvergrace.load(path, device)
    model.upsert(
        [{"item_id": id, "bid": 0.5} | FRESH for id in open_ids[5:15]] + [{"item_id": open_ids[0], "bid": np.e}]
    )
    (response,) = model.retrieve(UNRANKED[:1])
    plain, ranked = (model.explain(request, open_ids[0])["parts"] for request in (UNRANKED[0], REQUEST))
    assert plain["taste"] + plain["trend"] == pytest.approx(response.scores[0], abs=1e-3)
    e_fold = model._engine.module.pipeline.tasks.temperature
    assert (plain["value"], ranked["value"]) == (0, pytest.approx(e_fold, rel=0.07))  # over the median bid
    assert plain["trend"] > model.explain(REQUEST, open_ids[1])["parts"]["trend"] + 0.07
    losses = [loss for id in open_ids for loss in model.explain(REQUEST, id).get("retrievers", {}).values()]
    assert {"beam", "score"} <= {loss["cause"] for loss in losses}
    assert all(loss["score"] <= loss["cutoff"] + 1e-4 for loss in losses if "cutoff" in loss)


def test_shards_answer_as_one_file(path, publish, world, open_ids):
    whole = {"index": dict.fromkeys(PARTIAL["index"], ""), "retrieval": {"beams": [400], "min_candidates": 400}}
    items = raised(world, open_ids[7], 1e6)
    one, several = (publish(items, whole, from_model=path, shards=count) for count in (1, 2))
    requests = in_modes(MODES, **REQUEST | {"k": 20}) + UNRANKED
    for found, expected in zip(merged_answers(several, requests), silvergrace.load(one, "cpu").retrieve(requests)):
        assert_alike(found, expected.to_dict())
