"""`int8_scan` in numba. A request walks its lists nearest first, and decides eligibility only in those."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.ann.list_choice import Probes
from silvergrace.kernels.eligibility.admission import Admission, FilterArrays
from silvergrace.kernels.eligibility.bloom_numba import BLOCK, lower_bound
from silvergrace.kernels.eligibility.eligible_numba import (
    BLOCK_ITEMS,
    WORKSPACE,
    AdmissionBlocks,
    admit_block,
    admits_item,
    in_blocks,
)
from silvergrace.kernels.quant.int8 import Boosts, Int8
from silvergrace.kernels.quant.int8_numba import boost_arrays, score_rows
from silvergrace.kernels.runtime.numba_compiler import Arrays, array_of, arrays_of, compiled, inlined
from silvergrace.kernels.runtime.numba_threads import Team, in_parallel, team_for
from silvergrace.kernels.select.counting_numba import list_word, range_word
from silvergrace.kernels.select.top_k import Top
from silvergrace.kernels.select.top_k_numba import heapify, index_of, key_of, offer, pop, unpack

_PENDING = 2 * BLOCK_ITEMS  # rows wait to be scored together, so that their loads overlap
_NO_HOT = np.empty((0, 0), np.int64)


class _Search(NamedTuple):
    """The arguments of `int8_scan` as arrays."""

    items: Arrays
    queries: Arrays
    admission: AdmissionBlocks
    probes: Arrays
    wanted: np.ndarray
    boosts: Arrays
    hot: np.ndarray


class _Scratch(NamedTuple):
    """Working memory, with a row for every request."""

    lists: np.ndarray  # a heap of those not yet read
    words: np.ndarray
    workspace: np.ndarray
    rows: np.ndarray
    scores: np.ndarray
    by_word: Arrays  # the filters, and
    word_workspace: np.ndarray  # `workspace`, in blocks of one word


def int8_scan(
    items: Int8,
    queries: Int8,
    admission: Admission,
    probes: Probes,
    wanted: Tensor,
    k: int,
    boosts: Boosts | None,
    hot: Tensor | None,
) -> Top:
    arrays = arrays_of(items), arrays_of(queries), in_blocks(admission), arrays_of(probes), array_of(wanted)
    search = _Search(*arrays, boost_arrays(boosts), _NO_HOT if boosts is None or hot is None else array_of(hot))
    scores, rows = _int8_scan(team_for(len(search.wanted) * probes.capacity * 4), search, k)
    return Top(torch.from_numpy(scores), torch.from_numpy(rows))


@inlined
def _keep_best(search: _Search, request: int, rows: np.ndarray, scores: np.ndarray, heap: np.ndarray, held: int) -> int:
    score_rows(search.items, rows, search.queries, search.boosts, request, scores)
    for at in range(len(rows)):
        held = offer(heap, held, key_of(scores[at], rows[at]))
    return held


@inlined
def _add_hot(request: int, search: _Search, scratch: _Scratch, farthest: int, pending: int) -> int:
    """Adds to the `pending` rows the eligible hot ones in lists beyond the key `farthest`, and returns their count."""
    probes, workspace = search.probes, scratch.word_workspace[request]
    for row in search.hot[search.boosts[1][request]]:
        if row >= 0 and admits_item(search.admission, scratch.by_word, request, row, workspace):
            home = lower_bound(probes.starts, row + 1) - 1
            if key_of(probes.nearness[request, home], home) < farthest:
                scratch.rows[request, pending] = row
                pending += 1
    return pending


@inlined
def _walk(request: int, search: _Search, scratch: _Scratch, heap: np.ndarray) -> int:
    """Gathers the best keys in `heap`, and returns how many it holds."""
    probes = search.probes
    lists, words, rows = scratch.lists[request], scratch.words[request], scratch.rows[request]
    for at in range(len(lists)):
        lists[at] = ~key_of(probes.nearness[request, at], at)  # inverted, so that the nearest is the least
    heapify(lists)
    held, scored, pending, farthest = 0, 0, 0, 0
    least, seen, extended = int(probes.items[request]), 0, False
    for turn in range(len(lists)):
        if turn >= probes.lists and seen >= least and not extended:
            least, extended = least * probes.further if (scored + pending) * probes.scarce < least else least, True
        if turn >= probes.lists and scored + pending >= least:
            break
        farthest = ~pop(lists, len(lists) - turn)
        nearest = index_of(farthest)
        start, end = probes.starts[nearest], probes.starts[nearest + 1]
        seen += end - start
        for block in range(start // BLOCK_ITEMS, (end + BLOCK_ITEMS - 1) // BLOCK_ITEMS):
            for at in range(len(words)):
                words[at] = range_word(block * BLOCK + at, start, end)
            admit_block(search.admission, request, block, words, scratch.workspace[request])
            for at in range(len(words)):
                pending = list_word(words[at], block * BLOCK + at, rows, pending)
            if pending > _PENDING - BLOCK_ITEMS:
                held = _keep_best(search, request, rows[:pending], scratch.scores[request], heap, held)
                scored, pending = scored + pending, 0
    if len(search.hot):
        pending = _add_hot(request, search, scratch, farthest, pending)
    return _keep_best(search, request, rows[:pending], scratch.scores[request], heap, held)


@in_parallel
@inlined
def _scan(request: int, search: _Search, scratch: _Scratch, scores: np.ndarray, rows: np.ndarray) -> None:
    heap = rows[request, : max(search.wanted[request], 0)]
    reads = len(heap) > 0 and search.probes.items[request] > 0
    unpack(scores[request], rows[request], _walk(request, search, scratch, heap) if reads else 0)


@compiled
def _int8_scan(team: Team, search: _Search, k: int) -> tuple[np.ndarray, np.ndarray]:
    batch, lists = search.probes.nearness.shape
    planes, cells, list_offsets, list_codes, hashes, has_points = search.admission.filters
    words, most_rows = planes.shape[1] * BLOCK, _PENDING + search.hot.shape[1]
    planes, cells = planes.reshape(len(planes), words, 1), cells.reshape(len(cells), 32, words, 1)
    workspace = np.empty((batch, WORKSPACE, BLOCK), np.int32)
    scratch = _Scratch(
        np.empty((batch, lists), np.int64),
        np.empty((batch, BLOCK), np.int32),
        workspace,
        np.empty((batch, most_rows), np.int32),
        np.empty((batch, most_rows), np.float32),
        FilterArrays(planes, cells, list_offsets, list_codes, hashes, has_points),
        workspace.reshape(batch, WORKSPACE * BLOCK, 1),
    )
    scores, rows = np.empty((batch, k), np.float32), np.empty((batch, k), np.int64)
    _scan(team, batch, (search, scratch, scores, rows))
    return scores, rows
