"""`pick_results` in numba."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.runtime.numba_compiler import array_of, compiled, inlined
from silvergrace.kernels.runtime.numba_threads import Team, in_parallel, team_for
from silvergrace.kernels.select.top_k_numba import key_of, offer, unpack

Results = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows, scores and sources


def pick_results(
    rows: Tensor, scores: Tensor, sources: Tensor, wanted: Tensor, k: int, ordered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    candidates, team = (
        (array_of(rows), array_of(scores), array_of(sources)),
        team_for(0 if ordered else 8 * rows.numel()),
    )
    best = _pick_results(team, candidates, array_of(wanted), k, ordered)
    return torch.from_numpy(best[0]), torch.from_numpy(best[1]), torch.from_numpy(best[2])


@in_parallel
@inlined
def _pick(request: int, candidates: Results, wanted: np.ndarray, ordered: bool, best: Results) -> None:
    rows, scores, sources = candidates[0][request], candidates[1][request], candidates[2][request]
    places, best_scores, best_sources = best[0][request], best[1][request], best[2][request]
    heap, held = places[: max(wanted[request], 0)], 0
    if ordered:
        for at in range(len(places)):
            is_kept = at < min(len(heap), len(rows)) and rows[at] >= 0 and scores[at] != -np.inf
            places[at], best_scores[at] = at if is_kept else -1, scores[at] if is_kept else -np.inf
    else:
        for at in range(len(rows) if len(heap) else 0):
            if rows[at] >= 0:
                held = offer(heap, held, key_of(scores[at], at))
        unpack(best_scores, places, held)
    for at in range(len(places)):
        place = places[at]
        places[at], best_sources[at] = rows[place] if place >= 0 else -1, sources[place] if place >= 0 else 0


@compiled
def _pick_results(team: Team, candidates: Results, wanted: np.ndarray, k: int, ordered: bool) -> Results:
    shape = len(wanted), k
    best = np.empty(shape, np.int64), np.empty(shape, np.float32), np.empty(shape, np.int8)
    _pick(team, len(wanted), (candidates, wanted, ordered, best))
    return best
