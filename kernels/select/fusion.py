"""Reciprocal rank fusion, which orders two retrievers' candidates where no ranker can compare their scores."""

import torch
from torch import Tensor


def fuse_ranks(rows: Tensor, lists: list[Tensor]) -> Tensor:
    """For each of `rows` [B, C], the sum of 1 / (60 + its rank from 1) over the `lists` [B, C] that have it."""
    scores = torch.zeros_like(rows, dtype=torch.float32)
    for found in lists:
        ordered, places = found.sort(dim=1)
        match = torch.searchsorted(ordered, rows.contiguous()).clamp(max=found.size(1) - 1)
        scores = scores + (ordered.gather(1, match) == rows) / (places.gather(1, match) + 61.0)
    return scores.masked_fill(rows < 0, -float("inf"))
