"""Decides each distinct targeting rule and flight once for a whole batch."""

from typing import NamedTuple

from torch import Tensor, nn

from silvergrace.kernels.eligibility.targeting_circles import settle_circles
from silvergrace.kernels.eligibility.targeting_gates import mark_gates
from silvergrace.kernels.eligibility.targeting_ranges import mark_ranges
from silvergrace.kernels.eligibility.targeting_sets import mark_sets
from silvergrace.kernels.runtime.backend import greatest
from silvergrace.layers.dataclass_layer import dataclass_layer


class Constraints(NamedTuple):
    """A batch of `Constraint`, each field padded to any width of 1 or more."""

    values: Tensor  # int32, padded with -1
    number_slots: Tensor  # int32, padded with -1
    numbers: Tensor  # float64, as wide as `number_slots`
    filter: Tensor  # int32, padded with -1


@dataclass_layer
class Targeting(nn.Module):
    """A circuit of facts: constant false, then `sets` set tests, the range tests, and the gates level by level.

    The last set tests are the circles. The arrays are described by `mark_sets`, `settle_circles`, `mark_ranges` and
    `mark_gates`. `gate_starts` has a row for each level, and `levels` says how many gates it has.
    """

    sets: int
    levels: list[int]
    posting_offsets: Tensor
    postings: Tensor
    range_slots: Tensor
    range_bounds: Tensor
    gate_starts: Tensor
    gate_literals: Tensor
    circles: Tensor

    def forward(self, constraints: Constraints) -> Tensor:
        """The verdict of every fact, int32 [ceil(B / 32), facts], with one bit for each request."""
        ranges = 1 + self.sets
        first = ranges + self.range_slots.size(0)
        requests = constraints.values.size(0)
        facts = self.postings.new_empty([(greatest(requests) + 31) // 32, first + sum(self.levels)])
        facts[:, :ranges].zero_()
        mark_sets(facts, constraints.values, self.posting_offsets, self.postings)
        settle_circles(facts, ranges - self.circles.size(1), constraints.numbers, self.circles)
        mark_ranges(facts, ranges, constraints.number_slots, constraints.numbers, self.range_slots, self.range_bounds)
        for level, count in enumerate(self.levels):
            mark_gates(facts, requests, first, count, self.gate_starts[level], self.gate_literals)
            first += count
        return facts
