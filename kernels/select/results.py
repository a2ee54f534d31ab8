"""Picks each request's results from its scored candidates."""

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, launch, tl, triton, use_numba, use_triton
from silvergrace.kernels.select import results_numba
from silvergrace.kernels.select.top_k import picked, top_k


def pick_results(
    rows: Tensor, scores: Tensor, sources: Tensor, wanted: Tensor, k: int, ordered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, scores and sources [B, k] of the best `wanted` [B] <= k candidates [B, C], and then -1, -inf and 0.

    A row of -1 is no candidate. `ordered` promises that those come last, and that the others' scores descend.
    """
    if not torch.jit.is_scripting():
        if use_numba():
            return results_numba.pick_results(rows, scores, sources, wanted, k, ordered)
        if use_triton():
            rows, scores, sources = rows.contiguous(), scores.contiguous(), sources.contiguous()
            (batch, size), chosen = rows.shape, None
            if not ordered:
                chosen = top_k(torch.where(rows < 0, -float("inf"), scores), wanted.clamp(min=0), k).indices
            results = rows.new_empty((batch, k)), scores.new_empty((batch, k)), sources.new_empty((batch, k))
            launch(_pick_kernel, blocks(k, 256), batch)(
                (rows, scores, sources), wanted, chosen, results, size, k, BLOCK=256
            )
            return results
    top = top_k(scores.masked_fill(rows < 0, -float("inf")), wanted, k)
    return picked(rows, top, -1), top.scores, picked(sources, top, 0)


def of_results(values: Tensor, candidates: Tensor, results: Tensor) -> Tensor:
    """The `values` [B, C, any] of the rows `candidates` [B, C], for those that are the `results` [B, k]."""
    ordered, places = candidates.sort(dim=1)
    places = places.gather(1, torch.searchsorted(ordered, results).clamp(max=candidates.size(1) - 1))
    return values.gather(1, places.unsqueeze(2).expand(-1, -1, values.size(2)))


@triton.jit(do_not_specialize=["size", "k"])
def _pick_kernel(
    candidates: tl.tuple,
    wanted: tl.tensor,
    chosen: tl.tensor,
    results: tl.tuple,
    size: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows, scores, sources = candidates
    best_rows, best_scores, best_sources = results
    b = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = at if chosen is None else tl.load(chosen + b * k + at, at < k, -1)
    row = tl.load(rows + b * size + index, (index >= 0) & (index < size) & (at < tl.load(wanted + b)), -1)
    tl.store(best_rows + b * k + at, row, at < k)
    tl.store(best_scores + b * k + at, tl.load(scores + b * size + index, row >= 0, -float("inf")), at < k)
    tl.store(best_sources + b * k + at, tl.load(sources + b * size + index, row >= 0, 0), at < k)
