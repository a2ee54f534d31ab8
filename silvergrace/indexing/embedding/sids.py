"""Semantic IDs from a model's codebooks, or the catalog's own."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import MAX_CODES, MAX_LEVELS
from silvergrace.errors import InputError
from silvergrace.text.messages import shown

NOISE = 1e-3  # a shorter residual counts as zero, as normalising it would turn rounding into codes
CHUNK = 65_536


def assign_sids(content: Tensor, codebooks: list[Tensor], device: torch.device) -> Tensor:
    """Each vector's SID, int64 [N, L] on the CPU. It works in float64, so that any device gives the same codes."""
    sids = torch.empty(len(content), len(codebooks), dtype=torch.int64)
    for start in range(0, len(content), CHUNK):
        residuals = content[start : start + CHUNK].to(device).double()
        for level, codebook in enumerate(codebooks):
            sids[start : start + CHUNK, level], residuals = quantise(residuals, codebook)
    return sids


def given_sids(items: Items, codes: list[int] | None = None) -> Tensor:
    """The `sid` column, checked against a trained model's vocabularies, or else against the limits."""
    if items.sid is None:
        raise InputError(f"{items.name}: there is no sid column, but the model was trained on one. Add it.")
    if items.sid.min() < 0:
        row, level = divmod(int((items.sid < 0).argmax()), items.sid.shape[1])
        raise InputError(
            f"{items.locate(row, 'sid')}: tokens such as {shown(items.sid_tokens[~items.sid[row, level]])} are for a "
            "pretrained decoder. Give it as --decoder, or give integer codes, as in [3, 17]."
        )
    levels = items.sid.shape[1]
    if codes is None and not 1 <= levels <= MAX_LEVELS:
        raise InputError(f"{items.locate(0, 'sid')}: {levels} levels. Give from 1 to {MAX_LEVELS}.")
    if codes is not None and levels != len(codes):
        raise InputError(
            f"{items.locate(0, 'sid')}: {levels} levels, but the model was trained on {len(codes)}. "
            "Give SIDs from the same source as before, or train again."
        )
    limits = codes or [MAX_CODES] * levels
    beyond = items.sid >= np.array(limits)
    if beyond.any():
        row, level = divmod(int(beyond.argmax()), levels)
        advice = "The model knows no others: use those, or train again." if codes else "Number each level's from 0."
        raise InputError(
            f"{items.locate(row, 'sid')}: code {items.sid[row, level]} at level {level + 1}, "
            f"where codes run from 0 to {limits[level] - 1}. {advice}"
        )
    return torch.tensor(items.sid, dtype=torch.int64)


def quantise(residuals: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes, and what is left over, normalised."""
    centroids = codebook.to(residuals)
    codes = nearest(residuals, centroids)
    left = residuals - centroids[codes]
    norms = left.norm(dim=1, keepdim=True)
    return codes, torch.where(norms > NOISE, left / norms, 0.0)


def nearest(vectors: Tensor, centroids: Tensor) -> Tensor:
    """Each vector's nearest centroid by L2, in the centroids' precision: [N, D], [any, D] -> int64 [N]."""
    centroids = centroids.to(vectors.device)
    halves = centroids.square().sum(1) / 2
    cells = 1 << (28 if vectors.is_cuda else 22)
    chunks = vectors.split(max(1, cells // len(centroids)))
    return torch.cat(
        [torch.addmm(halves, rows.to(centroids.dtype), centroids.T, alpha=-1).argmin(1) for rows in chunks]
    )
