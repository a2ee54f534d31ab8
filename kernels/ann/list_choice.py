"""Which lists a search reads, and the Triton kernel that cuts them into tiles of about equal work."""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton
from silvergrace.kernels.select.bitmap import TILE_WORDS
from silvergrace.kernels.select.keys import APART, HIGHEST, LOWEST, midpoint, new_counts, pack

SPARSE_WORDS = tl.constexpr(128)  # in a tile of a list that has few eligible items


class Probes(NamedTuple):
    """How far each request reads: its nearest lists, until it has read `lists` of them and `items` eligible items.

    Some lists it must read even if every item is eligible. If they hold less than `items / scarce`, then whatever is
    eligible lies far from the query, where centroids are a poor guide, and it reads `further` times as many items.
    """

    nearness: Tensor  # float32 [B, lists]
    starts: Tensor  # int32 [lists + 1]: each list is a range of rows
    lists: int
    items: Tensor  # [B]; a request with 0 reads nothing
    capacity: int  # no request can read more eligible items than this
    scarce: int
    further: int


class ScanProgress(NamedTuple):
    """How far a batch's search has come."""

    starts: Tensor  # [lists + 1]
    unread: Tensor  # [B, lists]: 0 for a list that was read, else its items, or its eligible items once counted
    tiles: Tensor  # int64 [B, most tiles]: the ranges of rows to read next, each end << 32 | start
    tile_counts: Tensor  # [B]
    key_counts: Tensor  # the eligible items read


def new_progress(starts: Tensor, items: int, batch: int) -> ScanProgress:
    lists = starts.size(0) - 1
    tiles = starts.new_empty((batch, 2 * lists + blocks(items, TILE_WORDS.value * 32)), dtype=torch.int64)
    return ScanProgress(
        starts, starts.new_empty((batch, lists)), tiles, starts.new_empty(batch), new_counts(starts, batch)
    )


def choose_lists(progress: ScanProgress, probes: Probes, first: bool) -> None:
    """Lays out the tiles to read: `first` those that must be read in any case, and else the rest."""
    batch, lists = probes.nearness.shape
    block = power_of_two(lists, 32)
    launch(_choose_kernel, batch)(
        probes.nearness, probes.items, tuple(progress), lists, probes.lists if first else 1, progress.tiles.size(1),
        FIRST=first, SCARCE=probes.scarce, FURTHER=probes.further, BLOCK=block,
        num_warps=min(max(block // 256, 1), 32),
    )  # fmt: skip


@triton.jit
def _farthest(key: tl.tensor, count: tl.tensor, lists: tl.tensor, least_lists: tl.tensor, want: tl.tensor) -> tl.tensor:
    """A bound that the keys of just enough lists reach, found by bisection."""
    low, high = tl.min(tl.where(key == LOWEST, HIGHEST, key)), tl.max(key) + 1
    weight = (count.to(tl.int64) << 32) + 1  # one sum counts both items and lists
    enough_lists, too_few = tl.full((), lists, tl.int32), tl.full((), least_lists - 1, tl.int32)
    while enough_lists > too_few + 1:
        middle = midpoint(low, high)
        sums = tl.sum(tl.where(key >= middle, weight, 0))
        read = sums.to(tl.int32)
        enough = (read >= least_lists) & (sums >> 32 >= want)
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
        enough_lists = tl.where(enough, read, enough_lists)
        too_few = tl.where(enough, too_few, tl.maximum(read, too_few))
    return low


@triton.jit(do_not_specialize=["least_lists"])
def _choose_kernel(
    nearness: tl.tensor,
    least_items: tl.tensor,
    progress: tl.tuple,
    lists: tl.tensor,
    least_lists: tl.tensor,
    most_tiles: tl.tensor,
    FIRST: tl.constexpr,
    SCARCE: tl.constexpr,
    FURTHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    starts, unread, tiles, tile_counts, key_counts = progress
    b = tl.program_id(0).to(tl.int64)
    want = tl.load(least_items + b).to(tl.int32)
    if FIRST:
        tl.store(key_counts + b * APART, 0)
    else:
        near = tl.load(key_counts + b * APART)
        want = tl.where(near < tl.cdiv(want, SCARCE), want * FURTHER, want) - near
    tile_count = tl.zeros((), tl.int32)
    if want > 0:
        at = tl.arange(0, BLOCK)
        real = at < lists
        key = tl.where(real, pack(tl.load(nearness + b * lists + at, real, 0), at), LOWEST)
        start, end = tl.load(starts + at, real, 0), tl.load(starts + at + 1, real, 0)
        count = end - start if FIRST else tl.load(unread + b * lists + at, real, 0)
        chosen = (key >= _farthest(key, count, lists, least_lists, want)) & (count > 0)
        tl.store(unread + b * lists + at, tl.where(chosen, 0, count), real if FIRST else chosen)
        tile = tl.where(count * 8 < end - start, SPARSE_WORDS * 32, TILE_WORDS * 32)
        pieces = tl.where(chosen, tl.cdiv(end - (start & -32), tile), 0)
        out = tiles + b * most_tiles + (tl.cumsum(pieces) - pieces)
        for piece in range(tl.max(pieces)):
            edge = (start & -32) + piece * tile
            bounds = (tl.minimum(edge + tile, end).to(tl.int64) << 32) | tl.maximum(edge, start)
            tl.store(out + piece, bounds, piece < pieces)
        tile_count = tl.sum(pieces)
    tl.store(tile_counts + b, tile_count)
