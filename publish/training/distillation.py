"""Distils the decoder from the finished dense head and ranker, as well as from the events.

An event names one SID among thousands, and the teachers have an opinion on all of them. So most of a position's target
is their best items. One of them is decoded, and at each level the target is all the codes that may follow. The ranker
also judges what followed the user's newest items in the log, so the decoder learns items that the search would miss.

With one seed on Amazon Beauty (c9ca27a), a decoder of the dense score alone added 0.2% to Recall@100, and SIDs from
content lost 0.5%, with or without extra weight on the events that the search misses.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from silvergrace.config import Config
from silvergrace.indexing.boosts import SHARPNESS
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.publish.training.batches import Group, encode_groups, lay_out
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.frozen_towers import FrozenTowers
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.loop import Objective, Schedule, fit
from silvergrace.publish.training.teacher_forcing import request_logits, window_logits

TEACHER_TOP_K = 64
FOLLOWED = 2  # the newest items of a history, whose followers the ranker judges
EVENT_WEIGHT = 0.1
CPU_CELLS, GPU_CELLS = 1 << 25, 1 << 29  # dense scores in one step


class DistillationData(NamedTuple):
    """All that a decoder learns from and is validated on."""

    teacher: FrozenTowers
    ranker: Ranker | None  # if it is more than the dense score
    sids: Tensor  # [N + former, L]
    windows: Spans
    validation: Validation

    def to(self, device: torch.device) -> "DistillationData":
        ranker = self.ranker and copy.deepcopy(self.ranker).to(device)
        return self._replace(teacher=self.teacher.to(device), ranker=ranker, sids=self.sids.to(device))

    def decoder_inputs(self, requests: Validation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments of `request_logits` that score each request's target."""
        (states, last, _), history = self.teacher.encode(requests.histories)
        return states, (history >= 0).sum(1) + 1, last, self.sids[self.teacher.tensor(requests.targets), None]


class Student(Objective):
    """A decoder with its distillation loss."""

    def __init__(self, decoder: Decoder, data: DistillationData) -> None:
        super().__init__()
        self.decoder, self.data = decoder, data
        entries = data.teacher.entries[: data.teacher.catalog_size].long()
        self._items = entries.new_full([int(data.teacher.entries.max()) + 1], -1)  # by entry, if in the catalog
        self._items[entries[entries > 0]] = entries.nonzero()[:, 0]

    def batch(self, windows: Spans, random: Generator) -> list[Group]:
        return lay_out(windows, self.data.teacher.features, None, self.data.sids.is_cpu, random)[0]

    def forward(self, *groups: Group) -> Tensor:
        """The loss of the decoder at each of the groups' predictions."""
        teacher, sids, losses = self.data.teacher, self.data.sids, []
        with torch.no_grad(), torch.autocast(sids.device.type, enabled=False):  # in float32, as it is served
            encoded = encode_groups(teacher.encoder, groups, teacher.vectors)
        cells = (GPU_CELLS if sids.is_cuda else CPU_CELLS) / sum(len(group.targets) for group in groups)
        for group, (states, queries) in zip(groups, encoded):
            items, weights = self._targets(group, states, queries, int(cells * len(queries)))
            codes = sids[items]  # [R, targets, L]
            path = sids[items.gather(1, (weights / _exponential(weights)).argmax(1, keepdim=True))]
            levels = window_logits(self.decoder, states, group.places(), group.shares > 0, path[:, 0])
            for level, logits in enumerate(levels):
                log_probs = logits.float().log_softmax(1)
                loss = (log_probs.gather(1, codes[:, :, level]) * weights).sum(1) / weights.sum(1)
                losses.append(-(loss * group.shares).sum())
                weights = weights * (codes[:, :, level] == path[:, :, level])
        return torch.stack(losses).sum()

    @torch.no_grad()
    def validate(self, validation: Validation) -> tuple[float, dict[str, float]]:
        """Scores the decoder by the log-probability of the events' SIDs, with the sharpness taken out again."""
        total = 0.0
        for rows in validation.batches(1):
            states, lengths, last, sids = self.data.decoder_inputs(validation[rows])
            for logits, codes in zip(request_logits(self.decoder, states, lengths, last, sids), sids.split(1, 2)):
                total += float((logits / SHARPNESS).log_softmax(2).gather(2, codes).sum())
        return total, {"validation_loss": -total / len(validation)}

    @torch.no_grad()
    def _targets(self, group: Group, states: Tensor, queries: Tensor, cells: int) -> tuple[Tensor, Tensor]:
        """Each row's target items, and weights that sum to 1. On a large catalog some rows have only their event."""
        teacher, ranker, events = self.data.teacher, self.data.ranker, group.targets[:, None]
        count = min(cells // teacher.catalog_size, len(events))
        rows = ((group.shares > 0) / _exponential(group.shares)).topk(count, sorted=False).indices
        dense = teacher.scores(queries[rows])
        scores, best = dense.topk(min(TEACHER_TOP_K, teacher.catalog_size), sorted=False)
        if ranker is not None and count:
            history, steps = F.pad(group.histories, [0, 1])[group.windows[rows]], group.steps[rows, None]
            history = history.masked_fill(torch.arange(history.size(1), device=rows.device) >= steps, -1)
            best, last = self._widened(ranker, best, history, steps), states.flatten(0, 1)[group.places()[rows]]
            with torch.autocast(rows.device.type, enabled=False):
                scores = ranker(last, queries[rows], teacher.lookup(history), teacher.lookup(best))
            # The ranker's counts hold this very event, and would give it away.
            scores = torch.where(best == events[rows], dense.gather(1, best.clamp(min=0)), scores)
            scores, best = scores.masked_fill(best < 0, -math.inf), best.clamp(min=0)
        shares = (scores.float() * (SHARPNESS / teacher.temperature)).softmax(1) * (1 - EVENT_WEIGHT)
        items = torch.cat([events, events.repeat(1, best.size(1)).index_copy_(0, rows, best)], 1)
        weights = shares.new_zeros(len(events), best.size(1)).index_copy_(0, rows, shares)
        return items, torch.cat([1 - weights.sum(1, keepdim=True), weights], 1)

    def _widened(self, ranker: Ranker, best: Tensor, history: Tensor, lengths: Tensor) -> Tensor:
        """The `best` items, those of the history, and the followers of its newest: each once, and otherwise -1."""
        teacher = self.data.teacher
        newest = history.gather(1, (lengths - 1 - torch.arange(FOLLOWED, device=best.device)).clamp(min=0))
        followers = self._items[ranker.summary.followers[teacher.entries[newest] * (newest >= 0)]].flatten(1)
        items = torch.cat([best, history, followers], 1).sort(1).values
        twice = F.pad(items[:, 1:] == items[:, :-1], [1, 0])
        return items.masked_fill(twice | (items >= teacher.catalog_size), -1)


def fit_decoder(
    data: DistillationData,
    codes: list[int],
    config: Config,
    epochs: int,
    random: Generator,
    checkpoint: Checkpoint,
    start: Decoder | None = None,
    pace: float = 1.0,
) -> tuple[Decoder, dict[str, Any]]:
    """Trains a new decoder, or `start`. Such rich targets leave little to overfit, so it takes more, longer steps.

    `pace` scales the learning rate.
    """
    shape, towers = config.decoder, config.training
    decoder = start or Decoder(codes, shape.width, config.encoder.width, shape.heads, shape.layers, shape.feed_forward)
    student = Student(decoder.to(data.sids.device), data)
    rate = 2 * pace * towers.learning_rate
    schedule = Schedule("Decoder", epochs, towers.patience, -(-towers.batch_events // 2), rate)
    return decoder, fit(student, data.windows, data.validation, schedule, random, checkpoint)


def _exponential(like: Tensor) -> Tensor:
    """Noise to divide weights by, so that the greatest is a draw in proportion to them."""
    return torch.empty_like(like).exponential_().clamp_(min=1e-30)
