"""Holds each group of a request's candidates to its best few."""

import torch
from torch import Tensor


def over_cap(groups: Tensor, scores: Tensor, limits: Tensor) -> Tensor:
    """Flags the candidates [B, C] that have `limits` [B] or more of their group ahead of them.

    Of equal scores the earlier is ahead, as in `top_k`. The group -1 has no cap, nor has a limit below 1. One below -1
    stands for several values, which cannot be counted at once, so it is always over.
    """
    size = groups.size(1)
    by_score = scores.sort(stable=True, dim=1, descending=True)[1]
    grouped, by_group = groups.gather(1, by_score).sort(stable=True, dim=1)
    # Each group now lies together, best first. So a candidate is over if the one `limit` places back is of its group.
    back = torch.arange(size, device=groups.device) - limits[:, None]
    over = (grouped.gather(1, back.clamp(0, size - 1)) == grouped) & (back >= 0) & (grouped >= 0) | (grouped < -1)
    return torch.zeros_like(over).scatter(1, by_score.gather(1, by_group), over & (limits[:, None] > 0))
