"""The best k of each row, sorted, for any k. Ties go to the lower index.

The Triton kernels deal a row's keys into 4k groups. The k-th greatest of the groups' maxima is a bound that about 1.2k
keys reach, however the scores are spread, and only those are sorted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton, use_numba, use_triton
from silvergrace.kernels.select import top_k_numba
from silvergrace.kernels.select.keys import APART, LOWEST, cut_off, new_counts, pack, sort_keys


class Top(NamedTuple):
    """Each row's best scores, and where they were."""

    scores: Tensor  # float32 [B, k], descending, then -inf
    indices: Tensor  # int64 [B, k], then -1


def top_k(scores: Tensor, wanted: Tensor, k: int) -> Top:
    """The best `wanted` [B] <= k of `scores` [B, any], where -inf marks an empty place."""
    if not torch.jit.is_scripting():
        if use_numba():
            return Top(*top_k_numba.top_k(scores, wanted, k))
        if use_triton():
            scores, (batch, size) = scores.contiguous(), scores.shape
            keys, counts = scores.new_empty((batch, size), dtype=torch.int64), new_counts(scores, batch)
            launch(_pack_kernel, max(blocks(size, 1024), 1), batch)(scores, keys, counts, size, BLOCK=1024)
            return top_keys(keys, counts, wanted, k)
    padded = torch.nn.functional.pad(scores, [0, max(k - scores.size(1), 0)], value=-float("inf"))
    best, indices = padded.sort(stable=True, dim=1, descending=True)
    best, indices = best.narrow(1, 0, k), indices.narrow(1, 0, k)  # an export cannot tell that a slice has k
    empty = (best == -float("inf")) | (torch.arange(k, device=scores.device) >= wanted[:, None])
    return Top(best.masked_fill(empty, -float("inf")), indices.masked_fill(empty, -1))


def picked(values: Tensor, top: Top, empty: int) -> Tensor:
    """The integers `values` [B, any] at the places that `top` chose, and `empty` where it chose none."""
    return values.gather(1, top.indices.clamp(min=0)).masked_fill(top.indices < 0, empty)


def picked_scores(scores: Tensor, top: Top) -> Tensor:
    """As `picked` for other `scores` than those that `top` chose by, with -inf where it chose none."""
    return scores.gather(1, top.indices.clamp(min=0)).masked_fill(top.indices < 0, -float("inf"))


def top_keys(keys: Tensor, counts: Tensor, wanted: Tensor | None, k: int) -> Top:
    """`top_k` for Triton kernels that write keys, in any order, and count them in `new_counts`. The keys are reordered.

    Without `wanted`, every request wants k.
    """
    batch, size = keys.shape
    if size > max(2 * k, 512):
        groups = power_of_two(max(4 * k, min(size // 64, 8192)), 1024)
        maxima, bounds, kept_counts = keys.new_empty((batch, groups)), keys.new_empty(batch), torch.empty_like(counts)
        launch(_group_maxima_kernel, groups // 256, batch)(keys, counts, maxima, size, groups, BLOCK=256, DEPTH=8)
        block = min(groups, 8192)
        launch(_bound_kernel, batch)(
            maxima, counts, wanted, bounds, kept_counts, groups, k, BLOCK=block, num_warps=block // 512
        )
        kept, programs = torch.empty_like(keys), min(blocks(size, 1024), max(1024 // batch, 8))
        launch(_keep_kernel, programs, batch)(keys, counts, bounds, kept, kept_counts, size, BLOCK=1024)
        keys, counts = kept, kept_counts
    return Top(*sort_keys(keys, counts, wanted, k))


@triton.jit(do_not_specialize=["size"])
def _pack_kernel(scores: tl.tensor, keys: tl.tensor, counts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    b = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keys + b * size + at, pack(tl.load(scores + b * size + at, at < size), at), at < size)
    tl.store(counts + b * APART, size)


@triton.jit(do_not_specialize=["size"])
def _group_maxima_kernel(
    keys: tl.tensor,
    counts: tl.tensor,
    maxima: tl.tensor,
    size: tl.tensor,
    groups: tl.tensor,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + b * APART)
    best = tl.full((BLOCK,), LOWEST, tl.int64)
    for first in range(0, count, DEPTH * groups):
        for step in tl.static_range(DEPTH):
            at = first + step * groups + group
            best = tl.maximum(best, tl.load(keys + b * size + at, at < count, LOWEST))
    tl.store(maxima + b * groups + group, best)


@triton.jit(do_not_specialize=["k"])
def _bound_kernel(
    maxima: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    bounds: tl.tensor,
    kept_counts: tl.tensor,
    groups: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    want = k if wanted is None else tl.load(wanted + b).to(tl.int32)
    filled = tl.minimum(tl.load(counts + b * APART), groups)
    tl.store(bounds + b, cut_off(maxima + b * groups, filled, want, want // 32 + 8, BLOCK))
    tl.store(kept_counts + b * APART, 0)


@triton.jit(do_not_specialize=["size"])
def _keep_kernel(
    keys: tl.tensor,
    counts: tl.tensor,
    bounds: tl.tensor,
    kept: tl.tensor,
    kept_counts: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    count = tl.load(counts + b * APART)
    bound = tl.load(bounds + b)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        key = tl.load(keys + b * size + at, at < count)
        keep = ((at < count) & (key >= bound)).to(tl.int32)
        base = tl.atomic_add(kept_counts + b * APART, tl.sum(keep), sem="relaxed")
        tl.store(kept + b * size + base + tl.cumsum(keep) - 1, key, keep != 0)
