"""A compressed decoder in the file: on every back end, in bare torch, with parallel verification and with upserts."""

import pytest

import silvergrace
from silvergrace.artifact import load_script
from silvergrace.kernels.runtime.backend import has_tensor_cores
from tests.end_to_end.decoders import HISTORIES, compressing, every_log_prob, plain_beam_search, random_sids
from tests.worlds import assert_alike, catalog, names

CODES = [6, 3, 5]
ITEMS = catalog(60, sid=random_sids(CODES))


@pytest.fixture(scope="module")
def plain(train):
    return train(ITEMS, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "sparsity", "lacking"), [("fp8", "none", "FP8"), ("int4", "adaptive", None), ("plain", "2:4", "2:4")]
)
def test_it_scores_as_the_weights_that_it_holds(plain, publish, device, caplog, weights, sparsity, lacking):
    with compressing(weights, sparsity):
        path = publish(ITEMS, {"retrieval": {"tree": [16, 0]}}, from_model=plain)
    model, bare, history = silvergrace.load(path, device), load_script(path, device), HISTORIES[0]
    falls_back = lacking is not None and not has_tensor_cores(lacking.lower(), device)
    assert (f"published for {lacking} tensor cores" in caplog.text) == falls_back

    log_probs, tolerance = every_log_prob(path, history, CODES), 0.05 if weights == "fp8" else 0.02
    for count in (12, 60):  # verified in one pass, and step by step
        request = {"k": 60, "mode": "generative", "history": history, "filter": f"n < {count}"}
        unranked, ranked = model.retrieve([request | {"rank": False}, request])
        expected = plain_beam_search(log_probs, dict(zip(random_sids(CODES), names(count))), [60] * 3)
        assert_alike(unranked.to_dict(), expected, tolerance)
        ids, scores = bare.recommend(history, {}, 60, "generative", 0.0, request["filter"])
        assert_alike({"ids": ids, "scores": scores.cpu()}, ranked.to_dict())
    model.upsert([{"item_id": "new", "text": "new", "sid": [0, 0, 0], "n": -1}])
    (found,) = model.retrieve([request | {"filter": "n < 0", "rank": False}])
    assert_alike(found.to_dict(), {"ids": ["new"], "scores": [float(log_probs[0, 0, 0])]}, tolerance)
