"""`expand` in numba."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.decode.beams import Leaves
from silvergrace.kernels.quant.int8 import Boosts, Int8
from silvergrace.kernels.quant.int8_numba import boost_arrays, score_rows
from silvergrace.kernels.runtime.numba_compiler import Arrays, array_of, arrays_of, compiled, inlined
from silvergrace.kernels.runtime.numba_threads import Team, in_parallel, team_for
from silvergrace.kernels.select.counting_numba import count_range, list_word, range_word
from silvergrace.kernels.select.top_k import Top
from silvergrace.kernels.select.top_k_numba import index_of, key_of, offer, sort_held


class _Given(NamedTuple):
    """The arguments of `expand` as arrays."""

    items: Arrays
    queries: Arrays
    words: np.ndarray
    leaves: Arrays
    budgets: np.ndarray
    boosts: Arrays


class _Scratch(NamedTuple):
    """Working memory, with a row for every request. The last three are for the items of one word."""

    counts: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    scores: np.ndarray


def expand(
    items: Int8, queries: Int8, words: Tensor, leaves: Leaves, budgets: Tensor, size: int, boosts: Boosts | None
) -> Top:
    arrays = arrays_of(items), arrays_of(queries), array_of(words), arrays_of(leaves), array_of(budgets.int())
    given = _Given(*arrays, boost_arrays(boosts))
    return Top(*map(torch.from_numpy, _expand(team_for(leaves.nodes.numel() * 100), given, size)))


@inlined
def _share(counts: np.ndarray, budget: int, per_sid: int) -> int:
    """The least share, from `per_sid` up, that fills the budget if any does."""
    low, high = per_sid, budget
    while low < high:
        middle, filled = (low + high) >> 1, 0
        for count in counts:
            filled += min(count, middle)
        low, high = (low, middle) if filled >= budget else (middle + 1, high)
    return low


@inlined
def _take(request: int, node: int, given: _Given, scratch: _Scratch, taken: np.ndarray) -> None:
    """Fills `taken` with the rows of the node's best eligible items, of which it has enough."""
    positions, rows, scores = scratch.positions[request], scratch.rows[request], scratch.scores[request]
    start, end, held = given.leaves.starts[node], given.leaves.starts[node + 1], 0
    for word in range(start >> 5, (end + 31) >> 5):
        count = list_word(given.words[request, word] & range_word(word, start, end), word, positions, 0)
        for at in range(count):
            rows[at] = given.leaves.rows[positions[at]]
        score_rows(given.items, rows[:count], given.queries, given.boosts, request, scores)
        for at in range(count):
            held = offer(taken, held, key_of(scores[at], positions[at]))
    sort_held(taken, held)
    for at in range(held):
        taken[at] = given.leaves.rows[index_of(taken[at])]


@in_parallel
@inlined
def _give(request: int, given: _Given, scratch: _Scratch, scores: np.ndarray, rows: np.ndarray) -> None:
    leaves, counts, budget = given.leaves, scratch.counts[request], given.budgets[request]
    nodes = leaves.nodes[request]
    for beam, node in enumerate(nodes):
        counts[beam] = count_range(given.words[request], leaves.starts[max(node, 0)], leaves.starts[node + 1], budget)
    share, filled = _share(counts, budget, leaves.per_sid), 0
    for beam, node in enumerate(nodes):
        take = min(counts[beam], share, budget - filled)
        if take > 0:
            _take(request, node, given, scratch, rows[request, filled : filled + take])
            scores[request, filled : filled + take] = leaves.scores[request, beam]
            filled += take
    scores[request, filled:], rows[request, filled:] = -np.inf, -1


@compiled
def _expand(team: Team, given: _Given, size: int) -> tuple[np.ndarray, np.ndarray]:
    batch = len(given.leaves.nodes)
    scratch = _Scratch(
        np.empty(given.leaves.nodes.shape, np.int32),
        np.empty((batch, 32), np.int32),
        np.empty((batch, 32), np.int32),
        np.empty((batch, 32), np.float32),
    )
    scores, rows = np.empty((batch, size), np.float32), np.empty((batch, size), np.int64)
    _give(team, batch, (given, scratch, scores, rows))
    return scores, rows
