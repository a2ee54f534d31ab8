"""Lays a step's windows out as tensors on the CPU, in which zeros are padding, and runs the user encoder over them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.towers.encoder import UserEncoder
from silvergrace.publish.training import distributed
from silvergrace.publish.training.histories import Spans, enumerate_runs

FEATURE_DROPOUT = 0.2  # user attributes that are hidden for a step, so that a request works without them
CPU_PADDING = 96  # places of padding that cost as much as one more pass through the layers


class Group(NamedTuple):
    """W windows of about one length, and the R predictions that are made along them."""

    histories: Tensor  # [W, T] items
    lengths: Tensor  # [W]
    features: Tensor  # [W, F]: one more than each feature's id
    windows: Tensor  # [R]
    steps: Tensor  # [R]: how many of its window's items it has read
    targets: Tensor  # [R] items
    periods: Tensor  # [R], of the trend
    shares: Tensor  # float32 [R], of the whole batch's loss

    def places(self) -> Tensor:
        """Each prediction's row [R] among the encoder's states, flattened to [W x (T + 1)]."""
        return self.windows * (self.histories.size(1) + 1) + self.steps


def lay_out(
    windows: Spans, features: np.ndarray, periods: np.ndarray | None, on_cpu: bool, random: np.random.Generator
) -> tuple[list[Group], np.ndarray]:
    """This rank's share of the windows, and the items of all ranks'. Each draws for them all, as one alone would.

    `features` [users, F] are each user's, and `periods` each event's.
    """
    groups, used, before, total = [], [], 0, int(windows.sizes.sum())
    for spans in _by_length(windows, CPU_PADDING if on_cpu else math.inf):
        rows, steps = enumerate_runs(spans.sizes)
        events, items = spans.draw_targets(rows, steps, random), spans.padded()
        used += [items[items >= 0], spans.items[events]]
        kept = (features[spans.users] + 1) * (random.random((len(spans), features.shape[1])) >= FEATURE_DROPOUT)
        weights = np.ones(len(events), np.float32) if spans.weights is None else spans.weights[events]

        local, before = np.arange(len(spans))[distributed.local_rows(before)], before + len(spans)
        numbers = np.full(len(spans), -1)
        numbers[local] = np.arange(len(local))
        if (ours := (numbers[rows] >= 0) & (weights > 0)).any():
            events = events[ours]
            when = np.zeros_like(events) if periods is None else periods[events]
            by_window = items[local, :-1].clip(min=0), spans.sizes[local] - 1, kept[local]
            arrays = *by_window, numbers[rows[ours]], steps[ours], spans.items[events], when
            tensors = [torch.from_numpy(array.astype(np.int64)) for array in arrays]
            groups.append(Group._make([*tensors, torch.from_numpy((weights[ours] / total).astype(np.float32))]))
    return groups, np.unique(np.concatenate(used))


def encode_groups(encoder: UserEncoder, groups: tuple[Group, ...], vectors: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each group's states [W, T + 1, E] and queries [R, D]. Its items are rows of `vectors`."""
    # One look-up serves all groups, as the gradient of each is as large as `vectors`.
    items = [group.histories.flatten() for group in groups]
    encoded = []
    for group, history in zip(groups, F.embedding(torch.cat(items), vectors).split(list(map(len, items)))):
        states = encoder(
            history.view(*group.histories.shape, vectors.size(1)), group.lengths, group.features - 1
        ).states
        encoded.append((states, encoder.queries(states.flatten(0, 1).index_select(0, group.places()))))
    return encoded


def _by_length(spans: Spans, max_padding: float) -> list[Spans]:
    """Splits a batch into groups of similar length, longest first, where padding would cost more than the passes."""
    spans, groups = spans[np.argsort(-spans.sizes, kind="stable")], []
    while len(spans):
        count = int(np.searchsorted(np.cumsum(spans.sizes[0] - spans.sizes), max_padding, side="right"))
        groups.append(spans[:count])
        spans = spans[count:]
    return groups
