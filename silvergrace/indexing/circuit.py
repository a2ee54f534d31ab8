"""A catalog's rules as a circuit of shared tests and AND gates."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Circuit:
    """Rules as plain arrays, on any one device.

    Fact 0 is false; the set tests, the range tests and the gates follow in that order. A literal is a fact times 2,
    plus 1 if it is negated. Value id 0 is taken: it is the time's slot. The last set tests are the circles, whose
    values are the cells that cover them.
    """

    attributes: Tensor  # int32 [value ids]: a number for each one's attribute, or -1 for a pseudo-value
    set_offsets: Tensor  # int64 [set tests + 1] into `set_values`
    set_values: Tensor  # int32: a test is true if the user has any of its values
    range_slots: Tensor  # int32 [range tests]
    range_bounds: Tensor  # float64 [range tests, 2], closed
    gate_offsets: Tensor  # int64 [gates + 1] into `gate_literals`, at most FAN_IN for a gate
    gate_literals: Tensor  # int32
    gate_levels: Tensor  # int32 [gates]: from 1, and above that of every gate that it reads
    rules: Tensor  # int32 [rules], literals
    circles: Tensor = field(default_factory=lambda: torch.zeros(5, 0, dtype=torch.int32))  # as for `settle_circles`

    def to(self, device: torch.device) -> "Circuit":
        return Circuit(*(tensor.to(device) for tensor in vars(self).values()))
