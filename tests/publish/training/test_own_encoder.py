"""The ranker and the tasks, trained beside a user's encoder."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import Tensor, nn

import silvergrace
from silvergrace import InputError
from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.publish.compare.flow import compare
from tests.custom_modules import Mood, Plain
from tests.worlds import WIDTH, assert_all_alike, names, vector_catalog

COUNT, USERS = 60, 600
VECTORS = 40 * np.random.default_rng(0).normal(size=(COUNT, WIDTH)).astype(np.float32)  # far from our towers' scale
ITEMS = vector_catalog(VECTORS)
CONFIG = {"ranker": {"tasks": ["buy"], "epochs": 6}, "training": {"positives": "", "validation_share": 0.5}}


class LastItem(nn.Module):
    """The history's last vector, turned round in mood 1. It knows nothing of what follows an item."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = Mood()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        history = inputs["history"]
        last = history[torch.arange(len(history), device=history.device), (inputs["lengths"] - 1).clamp(min=0)]
        return last * (1 - 2 * inputs["tokens"])


def log_of(day, step):
    """Each user goes on by `step` items, and buys just those that point the way of the first coordinate."""
    rows = [
        {"user_id": f"user-{user}", "item_id": f"item-{item}", "timestamp": 1.7e9 + 86_400 * day + at}
        | {"buy": bool(VECTORS[item, 0] > 0)}
        for user in range(USERS)
        for at, item in enumerate((user + step * np.arange(4)) % COUNT)
    ]
    return pa.Table.from_pylist([*rows, rows[0] | {"item_id": "one without a vector"}])


@pytest.fixture(scope="module")
def path(publish, device):
    users = pa.table({"user_id": [f"user-{user}" for user in range(USERS)], "mood": np.arange(USERS) % 10 // 9})
    return publish(ITEMS, CONFIG, device, encoder=LastItem(), events=log_of(0, 7), users=users)


def share_that_follows(path, step, count=COUNT):
    found = silvergrace.load(path, "cpu").retrieve([{"history": [id], "k": 5} for id in names(count)])
    return np.mean([f"item-{(item + step) % COUNT}" in one.ids for item, one in enumerate(found)])


def test_the_encoder_and_the_vectors_stay_and_the_ranker_learns(path, device):
    model, request = silvergrace.load(path, device), {"history": ["item-3"], "k": COUNT, "mode": "ann", "rank": False}
    for mood, sign in ((0, 1), (1, -1)):
        (found,) = model.retrieve([request | {"user": {"mood": mood}}])
        expected = dict(zip(names(COUNT), sign * VECTORS @ VECTORS[3]))
        np.testing.assert_allclose(found.scores, [expected[id] for id in found.ids], atol=30)
    assert model.manifest["modes"] == ["ann"]
    assert share_that_follows(path, 7) > 0.8
    with pytest.raises(InputError, match="your own encoder"):
        model.retrieve([{"mode": "generative"}])


def test_from_keeps_the_tasks_for_a_formula_and_an_upsert_keeps_what_was_learned_of_its_id(path, publish, device):
    valued = publish(ITEMS, {"value": {"formula": "buy / relevance"}}, from_model=path, encoder=LastItem())
    (found,) = silvergrace.load(valued, device).retrieve([{"history": ["item-3"], "k": COUNT}])
    bought = np.array([VECTORS[int(id[5:]), 0] > 0 for id in found.ids])
    assert found.scores[bought].mean() > 0.9
    assert found.scores[~bought].mean() < 0.1

    model, requests = silvergrace.load(path, device), [{"history": [id], "k": 5} for id in ("item-3", "item-10")]
    before = model.retrieve(requests)
    model.upsert([{"item_id": "item-10", "embedding": (VECTORS[10] * 1.0001).tolist()}])
    assert_all_alike(model.retrieve(requests), before)
    model.upsert([{"item_id": "new", "embedding": (9 * VECTORS[3]).tolist()}])
    assert model.retrieve([requests[0] | {"mode": "ann", "rank": False}])[0].ids[0] == "new"
    with pytest.raises(InputError, match="Leave out --from"):
        publish(ITEMS, {}, from_model=path, encoder=Plain(ranks=False))


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_refresh_learns_the_new_events_and_remembers_a_former_item(path, publish, epochs):
    refreshed = publish(ITEMS[:-1], {}, from_model=path, events=log_of(1, 11), epochs=epochs)
    assert share_that_follows(refreshed, 11) > 0.5 > share_that_follows(path, 11)
    request = {"history": [f"item-{COUNT - 1}"], "mode": "ann", "rank": False, "k": 1}
    (found,) = silvergrace.load(refreshed, "cpu").retrieve([request])
    assert found.ids == [f"item-{(VECTORS[:-1] @ VECTORS[-1]).argmax()}"]


@pytest.mark.slow
def test_it_is_compared_and_sharded(path, publish, tmp_path):
    arms = compare(path, log_of(1, 7), after="2023-11-15T12:00:00Z", out=tmp_path, device="cpu")["arms"]
    assert arms["ann"]["recall@10"] > arms["ann_unranked"]["recall@10"] + 0.3
    assert len(list(publish(ITEMS, {}, from_model=path, shards=2).glob("shard-*.pt"))) == 2


def test_a_rescaled_ranker_gives_the_same_scores_at_another_scale():
    torch.manual_seed(0)
    summary = EventSummary(torch.randn(1, 4), torch.zeros(1, 2).int(), torch.zeros(1, 2), torch.zeros(0))
    ranker, (last, query), vectors = Ranker(summary, 8, 8, 2, 3, 5), torch.randn(2, 1, 8), torch.randn(1, 9, 8) / 3
    nn.init.normal_(ranker.down.weight)

    def scores(length, unit):
        items = Cached(torch.arange(9)[None], length * vectors, torch.zeros(1, 9).int())
        return ranker(last, query * unit / length, Cached(*(one[:, :4] for one in items)), items)

    expected = 50 * scores(1, 1)
    ranker.rescale(7, 50)
    torch.testing.assert_close(scores(7, 50), expected, atol=1e-3, rtol=1e-4)
