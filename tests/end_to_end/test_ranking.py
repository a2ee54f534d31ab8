"""The trained ranker as a file serves it, and the candidates of several retrieval vectors."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import silvergrace
from tests.worlds import NOON, PARTIAL, TINY, assert_alike, assert_all_alike, assert_promises, names, not_partial


@pytest.mark.slow
def test_the_ranker_knows_successors_that_narrow_towers_cannot_hold(publish, device):
    random, ids = np.random.default_rng(0), np.array(names(150))
    successors, walks = random.permutation(150), [random.integers(150, size=1200)]
    for _ in range(3):
        walks.append(successors[walks[-1]])
    users, positions = np.divmod(np.arange(4 * 1200), 4)
    events = pa.table({"user_id": users, "item_id": ids[np.stack(walks, 1).ravel()], "position": positions})
    narrow = {"encoder": TINY["encoder"] | {"width": 2}, "training": TINY["training"] | {"validation_share": 0.5}}
    narrow["decoder"] = TINY["decoder"] | {"epochs": 1}  # no request decodes
    trained = publish(pa.table({"item_id": ids}), TINY | narrow, device, events=events)
    reordered = publish(pa.table({"item_id": ["new", *ids[::-1]]}), None, from_model=trained)

    def recall(path, **fields):
        requests = [{"history": [id], "k": 5, "mode": "ann"} | fields for id in ids]
        responses = silvergrace.load(path, device).retrieve(requests)
        return np.mean([wanted in response.ids for wanted, response in zip(ids[successors], responses)])

    assert recall(trained, rank=False) < 0.5
    assert min(recall(trained), recall(reordered)) > 0.9


@pytest.fixture(scope="module")
def path(world, world_file, publish):
    """Three vectors, and as many candidates as results."""
    retrieval = PARTIAL["retrieval"] | {"vectors": 3, "candidates_per_result": 1, "min_candidates": 1}
    return publish(world.items, not_partial({"index": {"lists": 1}, "retrieval": retrieval}), from_model=world_file)


def test_several_vectors_keep_every_promise(world, path, load, interpreted):
    requests, eligible = world.requests(seed=3, count=2 if interpreted else 45, modes=["ann", "hybrid"])
    responses, alone = load(path).retrieve(requests), silvergrace.load(path, "cpu", "torch")
    for case in zip(requests, responses, eligible, strict=True):
        assert_promises(*case)
    assert_all_alike(responses, [alone.retrieve([request])[0] for request in requests])


def test_earlier_interests_get_candidates(world, path, device):
    model, beyond = silvergrace.load(path, device), set()
    for first in range(0, 120, 6):
        history = world.ids[first : first + 6]
        request = {"history": history, "mode": "ann", "time": NOON, "k": 8}
        ranked, own, newest, *earlier = model.retrieve(
            [request, request | {"vector": [1] * 16}, request | {"rank": False}]
            + [request | {"history": history[:length], "rank": False, "k": 2} for length in (4, 2)]
        )
        older = {id for response in earlier for id in response.ids}
        assert older | set(newest.ids[:3]) <= set(ranked.ids)
        beyond |= older - set(newest.ids)
    assert beyond
    assert set(own.ids) == set(model.retrieve([request | {"vector": [1] * 16, "rank": False}])[0].ids)
    ids, scores = torch.jit.load(path, device).recommend(history, {}, 8, "ann", float(NOON))
    assert_alike({"ids": ids, "scores": scores.tolist()}, ranked.to_dict())
