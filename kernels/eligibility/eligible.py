"""Exact eligibility: in flight, live, targeted, a candidate, passing the filter and not excluded."""

import torch
from torch import Tensor

from silvergrace.kernels.eligibility import eligible_numba
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.eligibility.bloom import filtered_items
from silvergrace.kernels.eligibility.targeting_words import targeted_items
from silvergrace.kernels.runtime.backend import use_numba
from silvergrace.kernels.select.bitmap import clear_bits


def eligible_items(admission: Admission) -> Tensor:
    """The bitmap [B, NW] of each request's eligible items."""
    if not torch.jit.is_scripting():
        if use_numba():
            return eligible_numba.eligible_items(admission)
    bitmap = filtered_items(admission.programs, admission.arrays, targeted_candidates(admission))
    if admission.exclude.size(1) > 0:
        clear_bits(bitmap, admission.exclude)
    return bitmap


def targeted_candidates(admission: Admission) -> Tensor | None:
    """A new bitmap [B, NW] of the live items that are targeted, in flight and allowed, or None if all live ones are."""
    live, allowed = admission.arrays.planes[0], admission.allowed
    if admission.literals.size(0) == 0:
        return None if allowed is None else allowed & live
    targeted = targeted_items(admission.facts, admission.literals, live, admission.programs.size(0))
    return targeted if allowed is None else targeted.bitwise_and_(allowed)


def allowed_items(named: Tensor, positions: Tensor, words: int) -> Tensor:
    """The bitmap [B, words] of `positions` [B, any] for each request that has `named` [B] above 0, and else of all."""
    barred = (named > 0).int().neg().unsqueeze(1).repeat(1, words)
    clear_bits(barred, positions)
    return barred.bitwise_not_()
