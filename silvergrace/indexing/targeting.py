"""Lays a circuit out for the Targeting layer, on the circuit's device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.indexing.circuit import Circuit
from silvergrace.kernels.eligibility.gate_layout import FAN_IN
from silvergrace.layers.eligibility.targeting import Targeting


class BuiltTargeting(NamedTuple):
    """The Targeting layer, and where each rule and flight lies among its facts."""

    layer: Targeting
    rules: Tensor  # int32: the literal of each of the circuit's rules, in the layer's facts
    flights: Tensor  # and of each flight


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _postings(circuit: Circuit) -> tuple[Tensor, Tensor]:
    """For each value, the facts of the set tests that list it. They ascend, so that a warp's atomics fall together."""
    offsets = _offsets(torch.bincount(circuit.set_values, minlength=len(circuit.attributes)))
    facts = torch.arange(1, len(circuit.set_offsets), dtype=torch.int32, device=offsets.device)
    return offsets, facts.repeat_interleave(circuit.set_offsets.diff())[circuit.set_values.argsort(stable=True)]


def build_targeting(circuit: Circuit, flights: Tensor) -> BuiltTargeting:
    """Builds the layer. Each of the distinct `flights`, float64 [flights, 2], becomes a range test on the time."""
    device = circuit.rules.device
    sets, gates = len(circuit.set_offsets) - 1, len(circuit.gate_levels)
    tests = 1 + sets + len(circuit.range_slots)
    first_gate = tests + len(flights)
    assert first_gate + gates < 2**30

    fan_in = circuit.gate_offsets.diff()
    order = (circuit.gate_levels.long() * (FAN_IN + 1) - fan_in).argsort(stable=True)
    facts = torch.arange(tests + gates, dtype=torch.int32, device=device)
    facts[tests + order] = torch.arange(first_gate, first_gate + gates, dtype=torch.int32, device=device)

    def translate(literals: Tensor) -> Tensor:
        return facts[literals >> 1] * 2 + (literals & 1)

    levels = [count for count in torch.bincount(circuit.gate_levels).tolist() if count]
    inputs = [
        translate(circuit.gate_literals[circuit.gate_offsets[level[fan_in[level] > place]] + place])
        for level in (order.split(levels) if levels else ())
        for place in range(FAN_IN)
    ]
    edges = _offsets(torch.tensor([len(part) for part in inputs], dtype=torch.int64, device=device))
    places = torch.arange(len(levels), device=device)[:, None] * FAN_IN + torch.arange(FAN_IN + 1, device=device)

    last_instants = flights[:, 1].nextafter(flights.new_tensor(-math.inf))
    bounds = torch.cat([circuit.range_bounds, torch.stack([flights[:, 0], last_instants], 1)])
    layer = Targeting(
        sets,
        levels,
        *_postings(circuit),
        range_slots=torch.cat([circuit.range_slots, circuit.range_slots.new_zeros(len(flights))]),
        range_bounds=bounds.T.contiguous(),
        gate_starts=edges[places],
        gate_literals=torch.cat([circuit.gate_literals[:0], *inputs]),
        circles=circuit.circles.to(device),
    )
    flight_literals = 2 * torch.arange(tests, first_gate, dtype=torch.int32, device=device)
    return BuiltTargeting(layer, translate(circuit.rules), flight_literals)
