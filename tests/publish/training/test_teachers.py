"""What the ranker learns from one span of time, and what it teaches the decoder."""

import numpy as np
import pytest
import torch

from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.layers.towers.encoder import UserEncoder
from silvergrace.publish.training.batches import encode_groups
from silvergrace.publish.training.distillation import TEACHER_TOP_K, DistillationData, Student
from silvergrace.publish.training.event_summary import summarize
from silvergrace.publish.training.frozen_towers import FrozenTowers
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.ranking import fit_ranker
from silvergrace.publish.training.trend import TrendHistory

USERS, WIDTH = 600, 8


def towers_of(vectors, catalog_size, trend=None):
    encoder = UserEncoder(WIDTH, WIDTH, 1, 1, 4, 0, 0, 0).eval().requires_grad_(False)
    entries = torch.arange(1, len(vectors) + 1).int()
    return FrozenTowers(encoder, np.zeros((USERS, 0), np.int32), vectors, entries, catalog_size, trend)


def spans_of(walks):
    count, length = walks.shape
    return Spans(walks.ravel(), np.arange(count), length * np.arange(count), np.full(count, length))


@pytest.mark.parametrize("one_span", [False, True])
def test_the_ranker_does_not_learn_that_the_most_clicked_item_falls(one_span):
    torch.manual_seed(0)
    random, table = np.random.default_rng(0), torch.zeros(1, 12)
    table[0, 0] = 3  # the story that had most of the clicks until the span, and has none in it
    walks = np.where(random.random((USERS, 3)) < 0.6, 0, random.integers(1, 12, size=(USERS, 3)))
    trend = TrendHistory(table, np.zeros(walks.size + 1, int), None, {})
    towers, histories = towers_of(torch.randn(12, WIDTH) / 1000, 12, trend), spans_of(walks)
    validation = Validation(spans_of(walks[:, :0]), random.integers(1, 4, size=USERS))
    summary, skipped = summarize(histories, towers.entries), np.zeros((USERS, 0), int)
    ranker, _ = fit_ranker(towers, summary, validation, skipped, 8, 6, one_span=one_span)
    encoding, history = towers.encode(validation[:1].histories)
    scores = ranker(encoding.last, encoding.query, towers.lookup(history), towers.lookup(torch.arange(12)[None]))
    assert ((scores + towers.trend_of(torch.tensor([0]))).argmax() == 0) == one_span


def test_the_decoder_is_taught_followers_that_the_search_misses_but_no_former_item():
    torch.manual_seed(0)
    count, random = 400, np.random.default_rng(0)
    towers = towers_of(torch.nn.functional.normalize(torch.randn(count + 1, WIDTH)), count)
    histories = spans_of(np.array([[0, later] for later in [*range(1, 21), count]]))
    ranker = Ranker(summarize(histories, towers.entries), WIDTH, WIDTH, 1, 2, 4).requires_grad_(False)
    sids = torch.zeros(count + 1, 1, dtype=torch.int64)
    student = Student(Decoder([2], WIDTH, WIDTH, 1, 1, 8), DistillationData(towers, ranker, sids, histories, None))
    (group,) = student.batch(histories[:1], random)
    ((states, queries),) = encode_groups(towers.encoder, (group,), towers.vectors)
    items, weights = (one[1] for one in student._targets(group, states, queries, 1 << 20))  # after item 0
    searched = towers.scores(queries)[1].topk(TEACHER_TOP_K).indices.tolist()
    assert not set(range(21)) <= set(searched)
    assert sorted(items[1:][weights[1:] > 0].tolist()) == sorted({*searched, *range(21)})
    assert (int(items[0]), float(weights.sum())) == (1, pytest.approx(1))
