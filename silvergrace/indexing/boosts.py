"""Sums up the items' boosts for the lists of the search and the nodes of a trie."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.indexing.read_back import level_below
from silvergrace.layers.ann.ivf import InvertedLists
from silvergrace.layers.ann.list_boosts import ListBoosts
from silvergrace.layers.pipeline import Pipeline

HOT = 2048  # items that every search scores
SHARPNESS = 1.5  # of the decoder's log-probabilities, over its teachers' logits: a beam is judged by its best few
_MOST_LOG = 600  # whose exponential, and a sum of many, float64 holds


class Write(NamedTuple):
    """What to copy into a buffer: at some places of its first dimension, or else over all of it."""

    target: Tensor
    places: Tensor | None
    source: Tensor


def list_boosts(table: Tensor, lists: InvertedLists, unit: float) -> ListBoosts | None:
    """The summary of `table` [planes, N], or None if every search reads all lists. A `unit` of score is an e-fold."""
    if table.size(1) <= max(lists.scanned, lists.most_probed):
        return None
    hot, floors = _hot_items(table, min(HOT, table.size(1) - 1))
    others = torch.where(table > floors, table.median(1, keepdim=True).values, table)
    return ListBoosts(hot, floors[:, 0].contiguous(), unit * range_lifts(others / unit, lists.starts)[:, :-1])


def range_lifts(boosts: Tensor, starts: Tensor) -> Tensor:
    """The log of the mean of exp(`boosts`) [planes, N] from each of the `starts` to the next, on the CPU.

    Where the next is no greater, as after each level of a trie, it is 0. Each range has a sum of its own, so that one
    huge boost costs no other range its precision.
    """
    edges = starts.cpu().numpy()
    sizes, lifts = np.diff(edges, append=0), np.zeros((len(boosts), len(edges)), np.float32)
    for plane, lift in zip(boosts.cpu(), lifts):
        sums = np.add.reduceat(np.append(plane.double().clamp(-_MOST_LOG, _MOST_LOG).exp().numpy(), 0), edges)
        lift[sizes > 0] = np.log(sums[sizes > 0] / sizes[sizes > 0])
    return torch.from_numpy(lifts)


class BoostSummaries:
    """Follows changes to the last plane of a pipeline's boosts, on their device, and sums up only what they touch."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._median: Tensor | None = None  # as it was when the hot items were last chosen

    def changed(self, rows: Tensor, boosts: Tensor) -> list[Write]:
        """What makes the summaries those of the table with these `boosts` at `rows`. Nothing is written yet."""
        boost, lists, generator = self._pipeline.boost, self._pipeline.lists, self._pipeline.generator
        assert boost is not None
        plane, writes = boost.table[-1].index_copy(0, rows, boosts), []
        if (summary := lists.boosted) is not None:
            floor, unit, touched = summary.floors[-1:], SHARPNESS / boost.beam_gain, _ranges_of(rows, lists.starts)
            if self._median is None or (torch.maximum(boosts, boost.table[-1][rows]) >= floor).any():
                (hot,), (floor,) = _hot_items(plane[None], summary.hot.size(1))
                writes += [Write(summary.hot[-1], None, hot), Write(summary.floors[-1:], None, floor)]
                self._median = plane.median()
                touched = (lists.starts.diff() > 0).nonzero()[:, 0]
            members, sizes = _members(lists.starts, touched)
            others = plane.index_select(0, members)
            others = torch.where(others > floor, self._median, others)
            writes.append(Write(summary.lifts[-1], touched, unit * _lifts(others / unit, sizes)))
        if generator is not None and (trie := generator.trie).lifts.numel():
            positions, first = trie.positions[rows], 0
            for _ in trie.widest:
                first, end = level_below(trie, first)
                nodes = first + _ranges_of(positions, trie.starts[first:end])
                members, sizes = _members(trie.starts, nodes)
                in_logs = boost.beam_gain * plane.index_select(0, trie.rows.index_select(0, members))
                writes.append(Write(trie.lifts[-1], nodes, _lifts(in_logs, sizes)))
        return writes


def _hot_items(table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows [planes, count] that are boosted above all others, then -1; and the boost [planes, 1] of the next."""
    boosts, rows = table.topk(count + 1)
    return rows[:, :-1].masked_fill(boosts[:, :-1] <= boosts[:, -1:], -1), boosts[:, -1:]


def _ranges_of(positions: Tensor, starts: Tensor) -> Tensor:
    """The distinct ranges, each from one of `starts` to the next, that hold these positions."""
    return (torch.searchsorted(starts, positions.to(starts.dtype), right=True) - 1).unique()


def _members(starts: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The positions in each of the `ranges`, joined, and how many each has."""
    stops = starts[ranges + 1].long()
    sizes = stops - starts[ranges]
    shifts = torch.repeat_interleave(stops - sizes.cumsum(0), sizes)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device)), sizes


def _lifts(boosts: Tensor, sizes: Tensor) -> Tensor:
    """As `range_lifts`, on any device, for ranges of these `sizes` that follow one another."""
    powers = boosts.double().clamp_(-_MOST_LOG, _MOST_LOG).exp_()
    return (torch.segment_reduce(powers, "sum", lengths=sizes) / sizes).log_().float()
