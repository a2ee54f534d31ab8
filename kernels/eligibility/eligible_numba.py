"""`eligible_items` in numba, and the same decision for any one block of items or any one item."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.eligibility.bloom_numba import BLOCK, SCRATCH, and_words, copy_words, filter_block, lower_bound
from silvergrace.kernels.eligibility.targeting_numba import and_literals
from silvergrace.kernels.runtime.numba_compiler import (
    Arrays,
    array_of,
    arrays_of,
    compiled,
    flag_is_up,
    inlined,
    prefetch,
    raise_flag,
)
from silvergrace.kernels.runtime.numba_threads import Team, in_parallel, team_for

BLOCK_ITEMS = 32 * BLOCK
WORKSPACE = max(SCRATCH, 32)  # blocks, for the filter or for a transpose
_TASK_BLOCKS = 32


class AdmissionBlocks(NamedTuple):
    """An `Admission` in blocks. The first request to read a block decides its targeting for all 32 of its group."""

    facts: np.ndarray
    literals: np.ndarray
    programs: np.ndarray
    filters: Arrays  # `FilterArrays`, with each NW split into [blocks, BLOCK]
    exclude: np.ndarray  # each row sorted
    allowed: np.ndarray  # int32 [B or 0, blocks, BLOCK]
    targeted: np.ndarray  # int32 [blocks, B, BLOCK], written only where read
    decided: np.ndarray  # uint8 [groups, blocks]: flags for `targeted`


def in_blocks(admission: Admission) -> AdmissionBlocks:
    facts, literals, programs, arrays, exclude, allowed = admission
    filters, blocks = arrays_of(arrays), arrays.planes.size(1) // BLOCK

    def split(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], blocks, BLOCK)

    return AdmissionBlocks(
        array_of(facts),
        split(array_of(literals)),
        array_of(programs),
        filters._replace(planes=split(filters.planes), cells=split(filters.cells)),
        np.sort(array_of(exclude)),
        np.empty((0, blocks, BLOCK), np.int32) if allowed is None else split(array_of(allowed)),
        np.empty((blocks if literals.size(0) else 0, programs.size(0), BLOCK), np.int32),
        np.zeros((facts.size(0), blocks), np.uint8),
    )


def eligible_items(admission: Admission) -> Tensor:
    bitmap = admission.programs.new_empty((admission.programs.size(0), admission.arrays.planes.size(1)))
    _eligible_items(team_for(bitmap.numel() * 8), in_blocks(admission), bitmap.numpy())
    return bitmap


@inlined
def _transpose(rows: np.ndarray) -> None:
    """Does what `transpose_bits` does, in place."""
    distance, mask = 16, 0xFFFF
    while distance > 0:
        for row in range(32):
            if row & distance == 0:
                low, high = rows[row], rows[row + distance]
                for at in range(len(low)):
                    moved = ((np.uint32(low[at]) >> distance) ^ high[at]) & mask
                    high[at] ^= moved
                    low[at] ^= moved << distance
        distance >>= 1
        mask ^= mask << distance


@inlined
def _decide_targeting(admission: AdmissionBlocks, group: int, block: int, workspace: np.ndarray) -> None:
    """Decides a block for 32 requests. Two threads may do so at once, so only final words leave the workspace."""
    stripes, blocks = 32 * len(admission.literals), admission.literals.shape[2]
    for stripe in range(stripes):  # they lie too far apart for the processor to foresee
        prefetch(admission.literals, (stripe * blocks + block) * BLOCK)
        prefetch(admission.literals, (stripe * blocks + block) * BLOCK + BLOCK // 2)
    workspace.fill(-1)
    for stripe in range(stripes):
        and_literals(
            workspace[stripe & 31], admission.facts[group], admission.literals[stripe >> 5, stripe & 31, block]
        )
    _transpose(workspace)
    for request in range(32 * group, min(32 * group + 32, len(admission.programs))):
        copy_words(admission.targeted[block, request], workspace[request & 31])
    raise_flag(admission.decided[group], block)


@inlined
def admit_block(admission: AdmissionBlocks, request: int, block: int, words: np.ndarray, workspace: np.ndarray) -> None:
    """Narrows one block's `words` to the eligible items. `workspace` is int32 [WORKSPACE, BLOCK]."""
    if len(admission.allowed) > 0:
        left = 0
        for at in range(len(words)):
            words[at] &= admission.allowed[request, block, at]
            left |= words[at]
        if left == 0:  # as in most blocks
            return
    and_words(words, admission.filters.planes[0, block])
    if len(admission.literals) > 0:
        if not flag_is_up(admission.decided[request >> 5], block):
            _decide_targeting(admission, request >> 5, block, workspace)
        and_words(words, admission.targeted[block, request])
    exclude, first = admission.exclude[request], block * BLOCK_ITEMS
    at = lower_bound(exclude, first)
    while at < len(exclude) and exclude[at] < first + BLOCK_ITEMS:
        words[(exclude[at] - first) >> 5] &= ~(1 << (exclude[at] & 31))
        at += 1
    filter_block(admission.filters, admission.programs[request], block, words, workspace)


@inlined
def admits_item(admission: AdmissionBlocks, by_word: Arrays, request: int, item: int, workspace: np.ndarray) -> bool:
    """Whether one item is eligible. `by_word` is the filters in blocks of one word, as is the `workspace`."""
    word, bit = item >> 5, item & 31
    verdict = by_word.planes[0, word, 0] >> bit
    if len(admission.allowed) > 0:
        verdict &= admission.allowed[request, word // BLOCK, word % BLOCK] >> bit
    for stream in range(len(admission.literals)):
        literal = admission.literals[stream, bit, word // BLOCK, word % BLOCK]
        verdict &= (admission.facts[request >> 5, literal >> 1] ^ -(literal & 1)) >> (request & 31)
    if verdict & 1 == 0:
        return False
    exclude, words = admission.exclude[request], workspace[SCRATCH]
    at = lower_bound(exclude, item)
    if at < len(exclude) and exclude[at] == item:
        return False
    words[0] = 1 << bit
    filter_block(by_word, admission.programs[request], word, words, workspace)
    return bool(words[0] != 0)


@in_parallel
@inlined
def _admit_blocks(task: int, admission: AdmissionBlocks, bitmap: np.ndarray, workspaces: np.ndarray) -> None:
    for block in range(task * _TASK_BLOCKS, min((task + 1) * _TASK_BLOCKS, bitmap.shape[1] // BLOCK)):
        for request in range(len(bitmap)):
            words = bitmap[request, block * BLOCK : (block + 1) * BLOCK]
            words.fill(-1)
            admit_block(admission, request, block, words, workspaces[task])


@compiled
def _eligible_items(team: Team, admission: AdmissionBlocks, bitmap: np.ndarray) -> None:
    tasks = -(-bitmap.shape[1] // (_TASK_BLOCKS * BLOCK))
    _admit_blocks(team, tasks, (admission, bitmap, np.empty((tasks, WORKSPACE, BLOCK), np.int32)))
