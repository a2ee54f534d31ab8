"""The beam search against teacher forcing over every possible Semantic ID."""

import itertools

import numpy as np
import pytest
import torch

from silvergrace.artifact import read
from silvergrace.publish.compression.packing import unpack
from silvergrace.publish.training import sequence_log_probs
from tests.end_to_end.worlds import assert_alike, assert_promises, catalog, names

HISTORIES = [["item-3", "item-40", "item-7"], [], names(20)]


def random_sids(codes, count=60):
    """Distinct, and the first has each level's greatest code."""
    every = list(itertools.product(*map(range, codes)))
    return [every[-1], *(every[i] for i in np.random.default_rng(0).choice(len(every) - 1, count - 1, replace=False))]


def every_log_prob(path, history, codes):
    """Shaped as `codes`."""
    _, module = read(path)
    pipeline = module.pipeline
    rows = torch.tensor([module.codec.ids.find(history[-pipeline.encoder.max_history :] or ["item-0"])])
    lengths = torch.tensor([rows.size(1) if history else 0])
    encoded = pipeline.encoder(pipeline.cache(rows), lengths, torch.full([1, 1], -1))
    sids = torch.tensor([list(itertools.product(*map(range, codes)))])
    return sequence_log_probs(
        unpack(pipeline.generator.decoder.weights), encoded.states, lengths + 1, encoded.last, sids
    ).view(codes)


def plain_beam_search(log_probs, items, widths):
    """`items` maps the eligible SIDs to ids. A prefix's probability is the sum over all that could follow it."""
    beam = [()]
    for depth, width in enumerate(widths, 1):
        children = {sid[:depth] for sid in items if sid[: depth - 1] in beam}
        beam = sorted(children, key=lambda prefix: -log_probs[prefix].flatten().logsumexp(0))[:width]
    return {"ids": [items[sid] for sid in beam], "scores": [float(log_probs[sid]) for sid in beam]}


@pytest.mark.parametrize(
    ("codes", "widths"),
    [
        pytest.param([3, 33, 5], [60, 60, 60], id="as wide as the catalog"),
        pytest.param([9, 4, 17], [3, 7, 5], id="unequal"),
        pytest.param([70], [9], id="one level"),
        pytest.param([4, 2, 3, 5], [2, 1, 3, 4], id="four levels"),
    ],
)
def test_the_beam_equals_plain_scoring(train, load, interpreted, codes, widths):
    sids = random_sids(codes)
    path = train(catalog(60, sid=sids), {"retrieval": {"beams": widths}})
    cases = list(itertools.product([45, 60, 4], HISTORIES))[: 1 if interpreted else None]
    request = {"k": 60, "mode": "generative", "rank": False}
    responses = load(path).retrieve([request | {"filter": f"n < {n}", "history": history} for n, history in cases])
    for (count, history), response in zip(cases, responses):
        expected = plain_beam_search(every_log_prob(path, history, codes), dict(zip(sids, names(count))), widths)
        assert_alike(response.to_dict(), expected)
        assert min(widths) < 60 or len(response.ids) == count


def test_bfloat16_moves_scores_only_by_rounding(train, publish, load, interpreted):
    if interpreted:
        pytest.skip("needs a CUDA device, as Triton's interpreter has no bfloat16 arithmetic")
    codes = [3, 33, 5]
    items = catalog(60, sid=random_sids(codes))
    exact = train(items, {})
    rounded = publish(items, {"retrieval": {"precision": "bfloat16"}}, from_model=exact)
    requests = [{"k": 60, "mode": "generative", "rank": False, "history": history} for history in HISTORIES]
    for request, found, expected in zip(requests, load(rounded).retrieve(requests), load(exact).retrieve(requests)):
        assert_promises(request, found, names(60), narrowest_beam=256)
        assert_alike(found.to_dict(), expected.to_dict(), tolerance=0.02)
        assert not np.array_equal(found.scores, expected.scores)
