"""The index of eligibility, for one order of the items."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.eligibility.eligible import allowed_items, eligible_items
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.layers.eligibility.targeting import Constraints


class Candidates(NamedTuple):
    """The only items that some requests of a batch may be shown."""

    named: Tensor  # int32 [B]: above 0 for those requests
    positions: Tensor  # int32 [B, any], and then -1


class Eligibility(nn.Module):
    """Combines targeting, flights, the filter and a request's lists for each item. `Admission` describes `literals`."""

    def __init__(self, literals: Tensor, bloom: BloomIndex) -> None:
        super().__init__()
        self.literals: Tensor = nn.Buffer(literals)
        self.bloom = bloom
        self.words = literals.size(2)

    def forward(
        self, facts: Tensor, constraints: Constraints, exclude: Tensor, only: Candidates | None = None
    ) -> Tensor:
        """The eligible items, int32 [B, NW], from Targeting's `facts`. `exclude` has positions in this order, or -1."""
        return eligible_items(self.admission(facts, constraints, exclude, only))

    def groups(self, columns: Tensor, positions: Tensor) -> Tensor:
        """The cells [B, C] of each request's column [B] at `positions` [B, C]; -1 for null, and at a position of -1."""
        safe = positions.clamp(min=0)
        cells = self.bloom.cells[columns.long().clamp(min=0).unsqueeze(1), safe % 32, safe // 32]
        return cells.masked_fill(positions < 0, -1)

    def cells_at(self, columns: list[int], positions: Tensor) -> Tensor:
        """The cells [columns, ...] at `positions` [...]. They mean nothing where there is no item of this index."""
        safe = positions.clamp(0, 32 * self.words - 1)
        places = (safe & 31) * self.words + (safe >> 5)
        return torch.stack([self.bloom.cells[column].take(places) for column in columns])

    def admission(
        self, facts: Tensor, constraints: Constraints, exclude: Tensor, only: Candidates | None = None
    ) -> Admission:
        """The arguments of a kernel that decides only the items that it reads."""
        allowed = None if only is None else allowed_items(only.named, only.positions, self.words)
        return Admission(facts, self.literals, constraints.filter, self.bloom.arrays(), exclude, allowed)
