"""Trains the task heads on the label columns. The towers never saw a label, so their own events serve."""

import copy
import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.machine.progress import track
from silvergrace.publish.training import distributed
from silvergrace.publish.training.frozen_towers import FrozenTowers
from silvergrace.publish.training.histories import Spans, cut_windows
from silvergrace.publish.training.impressions import LabelledRows

log = logging.getLogger("silvergrace")

HELD_OUT_EVERY = 10  # one user in this many chooses the epoch
LEVEL_REQUESTS = 64
STEPS = 100  # in an epoch, where batches of this many windows allow it:
LEAST_WINDOWS, MOST_WINDOWS = 8, 1024
LEARNING_RATE = 1e-2
PRIOR = 4.0  # events with a label, and without, that an item must be expected to have before its own count for half


class _Batch(NamedTuple):
    """The heads' inputs and labels, with one row for each event or impression."""

    states: Tensor  # [B, E], before it
    features: Tensor  # [B, F]
    items: Cached  # [B, 1]
    labels: Tensor  # [B, 1, tasks]

    def logits(self, heads: TaskHeads) -> Tensor:
        return heads.logits(self.states, self.features, self.items)

    def errors(self, heads: TaskHeads) -> Tensor:
        """Each task's summed log loss, to which a null label adds nothing."""
        each = F.binary_cross_entropy_with_logits(self.logits(heads), self.labels.nan_to_num(), reduction="none")
        return (each * self.labels.isfinite()).sum((0, 1))


@dataclass(frozen=True)
class _Examples:
    """Windows of events, and the rows along them. `labels` [rows, tasks] lies beside `rows.items`."""

    towers: FrozenTowers
    windows: Spans
    rows: LabelledRows
    labels: np.ndarray

    def of(self, rows: np.ndarray) -> "_Examples":
        return dataclasses.replace(self, windows=self.windows[rows])

    def steps(self, name: str) -> Iterator[tuple[_Batch | None, int]]:
        """This rank's share of each batch, if it has one, and the whole batch's size, in a random order."""
        size = min(max(len(self.windows) // STEPS, LEAST_WINDOWS), MOST_WINDOWS)
        for rows in track(distributed.randperm(len(self.windows)).split(size), name):
            windows = self.windows[rows.numpy()]
            local = windows[distributed.local_rows()]
            yield self._batch(local) if len(local) else None, max(1, len(self.rows.along(windows)[0]))

    def batches(self, name: str) -> Iterator[_Batch]:
        """This rank's shares of the batches."""
        return (batch for batch, _ in self.steps(name) if batch is not None)

    def _batch(self, windows: Spans) -> _Batch:
        runs, steps, rows = self.rows.along(windows)
        arrays = self.towers.features[windows.users[runs]], self.rows.items[rows], self.labels[rows]
        features, items, labels = map(self.towers.tensor, arrays)
        states = self.towers.states(_without_last(windows), runs, steps)
        return _Batch(states, features.long(), self.towers.lookup(items[:, None].long()), labels[:, None])


def fit_tasks(
    towers: FrozenTowers, rows: LabelledRows, hidden: int, epochs: int, start: TaskHeads | None = None
) -> tuple[TaskHeads, dict[str, Any]]:
    """Trains the heads. Those that do not beat each task's overall rate, for held-out users, give that rate.

    A refresh goes on from `start`, whose items and features are numbered as today's.
    """
    windows, labels = cut_windows(rows.histories, towers.encoder.max_history), rows.labels
    item_logits = torch.zeros(int(towers.entries.max()) + 1, len(labels))
    width, level = towers.vectors.size(1), _level(towers, windows)
    feature_count = towers.encoder.feature_count if labels else 0
    heads = TaskHeads(item_logits, level, towers.temperature, width, towers.encoder.width, feature_count, hidden)
    if start is not None:
        heads.load_state_dict(start.state_dict())
    distributed.sync_parameters(heads.to(towers.vectors.device))
    if not labels:
        return heads, {}
    events = _Examples(towers, windows, rows, np.stack(list(labels.values()), 1))
    seen = events.labels[rows.along(windows)[2]].astype(np.float64)
    rates = (np.nansum(seen, 0) + 0.5) / (np.isfinite(seen).sum(0) + 1)
    if start is None:
        heads.bias.data.copy_(torch.from_numpy(rates).logit())
    report = {name: {"rate": float(rate)} for name, rate in zip(labels, rates)}

    held_out = windows.users % HELD_OUT_EVERY == 0
    if epochs and held_out.any() and not held_out.all():
        before = _loss(heads, events.of(held_out))
        after = _train(heads, events.of(~held_out), events.of(held_out), before, epochs)
        for name, plain, learned in zip(labels, before.tolist(), after.tolist()):
            report[name] |= {"rate_loss": plain, "validation_loss": learned}
            log.info("Task %s: validation log loss %.4f (%.4f from its rate alone)", name, learned, plain)
    if epochs:
        heads.item_logits.add_(_item_logits(heads, events))
    return heads, report


def _without_last(windows: Spans) -> Spans:
    return dataclasses.replace(windows, sizes=windows.sizes - 1)


def _level(towers: FrozenTowers, windows: Spans) -> float:
    """The usual denominator of the dense softmax, as a score. A request's own would take the whole catalog."""
    some = windows[torch.randperm(len(windows))[:LEVEL_REQUESTS].numpy()]
    queries = towers.encode(_without_last(some))[0].query
    latest = towers.trend_of(towers.tensor(np.array([-1])))
    return towers.temperature * float(((towers.scores(queries) + latest) / towers.temperature).logsumexp(1).mean())


def _train(heads: TaskHeads, training: _Examples, validation: _Examples, best: Tensor, epochs: int) -> Tensor:
    """Keeps the epoch whose loss [tasks] is least, if that is less than `best`. Rare tasks count as much as others."""
    kept, scale = copy.deepcopy(heads.state_dict()), best.clamp(min=1e-6)
    optimizer = torch.optim.AdamW(heads.parameters(), LEARNING_RATE, fused=True)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2
        for batch, events in training.steps(f"Tasks, epoch {epoch + 1} of {epochs}"):
            if batch is not None:
                (batch.errors(heads).sum() / events).backward()
            distributed.step(optimizer)
        loss = _loss(heads, validation)
        if ((loss - best) / scale).sum() < 0:
            best, kept = loss, copy.deepcopy(heads.state_dict())
    heads.load_state_dict(kept)
    return best


@torch.no_grad()
def _loss(heads: TaskHeads, events: _Examples) -> Tensor:
    total, count = torch.zeros_like(heads.bias), torch.zeros_like(heads.bias)
    for batch in events.batches("Checking the tasks"):
        total += batch.errors(heads)
        count += batch.labels.isfinite().sum((0, 1))
    return distributed.all_reduce(total) / distributed.all_reduce(count).clamp(min=1)


@torch.no_grad()
def _item_logits(heads: TaskHeads, events: _Examples) -> Tensor:
    """The log of each item's observed odds over those that the heads expect."""
    totals = heads.item_logits.new_zeros(len(heads.item_logits), 4, len(heads.bias))
    for batch in events.batches("Counting each item's labels"):
        expected = batch.logits(heads).sigmoid().masked_fill(batch.labels.isnan(), math.nan)
        counts = torch.cat([batch.labels, 1 - batch.labels, expected, 1 - expected], 1).nan_to_num()
        totals.index_add_(0, batch.items.entries[:, 0], counts)
    with_label, without, expected_with, expected_without = (distributed.all_reduce(totals) + PRIOR).log().unbind(1)
    return with_label - without - (expected_with - expected_without)
