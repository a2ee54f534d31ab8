"""Builds GRACE's matchers from the compiled rules.

In each field, a literal gets a mask such that a user for whom the literal is true has one of the mask's bits. Where
that cannot be said, as for the negation of a hashed value, the mask is full. So no eligible ad is ever pruned.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.indexing.circuit import Circuit
from silvergrace.indexing.trie import BuiltTrie
from silvergrace.kernels.eligibility.gate_layout import FALSE, FAN_IN
from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.kernels.select.counting import count_ones
from silvergrace.layers.generative.matcher import PrefixMatcher

MASK_WORDS, BLOOM_WORDS = 2, 8
MOST_VALUE_FIELDS, MOST_BAND_FIELDS = 12, 4  # the attributes with the most tests; the others do not steer
_EDGES = 32 * MASK_WORDS - 2


class _Field(NamedTuple):
    facts: Tensor  # the tests on this attribute
    masks: Tensor  # int32 [tests, words]
    exact: bool  # whether the complement of a mask will do for the test's negation


def build_matcher(circuit: Circuit, rule_of: Tensor, built: BuiltTrie) -> PrefixMatcher:
    """The matchers of a trie's nodes. `rule_of` [N] gives the rule of the item at each of its positions."""
    device = circuit.rules.device
    literals = circuit.rules[rule_of.to(device)]
    columns = [literals.new_ones(sum(built.nodes) + len(built.nodes) + 2, 1)]  # so that there is always a field
    value_bits = torch.full_like(circuit.attributes, -1, dtype=torch.int16)

    def add(field: _Field) -> int:
        first_bit = 32 * sum(column.size(1) for column in columns)
        columns.append(_of_nodes(_of_literals(circuit, field)[literals], built))
        return first_bit

    tested = circuit.attributes[circuit.set_values[circuit.set_offsets[:-1]]]
    for attribute in _commonest(tested, MOST_VALUE_FIELDS):
        values = (circuit.attributes == attribute).nonzero()[:, 0]
        exact = len(values) < 32 * MASK_WORDS
        # One hash: the OR over a node's ads fills these filters, and more hashes would fill them sooner.
        bits = 1 + (torch.arange(len(values), device=device) if exact else (values * 0x9E3779B1 >> 16) % 255)
        value_bits[values] = (bits + add(_value_field(circuit, values, bits, exact))).short()

    slots = _commonest(circuit.range_slots, MOST_BAND_FIELDS)
    edges = circuit.range_bounds.new_empty(len(slots), _EDGES)
    band_bits = [1 + add(_band_field(circuit, slot, row)) for slot, row in zip(slots, edges)]

    words = torch.tensor([column.size(1) for column in columns], device=device)
    fields = bit_values(device)[: len(columns)].repeat_interleave(words)
    return PrefixMatcher(
        *_distinct(torch.cat(columns, 1)),
        fields,
        32 * (words.cumsum(0) - words),
        value_bits,
        fields.new_tensor(slots),
        edges,
        fields.new_tensor(band_bits),
    )


def _commonest(values: Tensor, most: int) -> list[int]:
    """The commonest of the values that are not negative."""
    distinct, counts = values[values >= 0].unique(return_counts=True)
    return distinct[counts.argsort(descending=True, stable=True)[:most]].tolist()


def _value_field(circuit: Circuit, values: Tensor, bits: Tensor, exact: bool) -> _Field:
    bit_of = torch.zeros_like(circuit.attributes).index_copy_(0, values, bits.int())[circuit.set_values]
    tests = torch.repeat_interleave(circuit.set_offsets.diff())
    pairs = (tests * 256 + bit_of)[bit_of > 0].unique()  # once each, so that adding is OR
    distinct, rows = (pairs >> 8).unique_consecutive(return_inverse=True)
    masks = bit_of.new_zeros(len(distinct), MASK_WORDS if exact else BLOOM_WORDS)
    masks.view(-1).index_add_(0, rows * masks.size(1) + (pairs >> 5 & 7), bit_values(masks.device)[pairs & 31])
    return _Field(1 + distinct, masks, exact)


def _band_field(circuit: Circuit, slot: int, edges: Tensor) -> _Field:
    """The field of one slot's range tests. It also fills `edges`, with bounds that the tests use."""
    tests = (circuit.range_slots == slot).nonzero()[:, 0]
    bounds = circuit.range_bounds[tests]
    cuts = torch.cat([bounds[:, 0], bounds[:, 1].nextafter(bounds.new_tensor(torch.inf))]).unique()
    edges.copy_(cuts[torch.arange(_EDGES, device=cuts.device) * len(cuts) // _EDGES])
    low, high = (1 + torch.searchsorted(edges, bounds, right=True))[:, :, None, None].unbind(1)
    bit = torch.arange(32 * MASK_WORDS, device=cuts.device).view(MASK_WORDS, 32)
    masks = (((low <= bit) & (bit <= high)) * bit_values(cuts.device)).sum(2, dtype=torch.int32)
    return _Field(len(circuit.set_offsets) + tests, masks, False)


def _of_literals(circuit: Circuit, field: _Field) -> Tensor:
    """Each literal's mask in the field, as int32 [literals, words]."""
    first_gate = len(circuit.set_offsets) + len(circuit.range_slots)
    masks = field.masks.new_full((2 * (first_gate + len(circuit.gate_levels)), field.masks.size(1)), -1)
    masks[FALSE] = 0
    masks[2 * field.facts] = field.masks
    if field.exact:
        masks[2 * field.facts + 1] = ~field.masks
    for level in circuit.gate_levels.unique():
        gates = (circuit.gate_levels == level).nonzero()[:, 0]
        first, last = circuit.gate_offsets[gates], circuit.gate_offsets[gates + 1] - 1
        true, false = masks[2 * (first_gate + gates)], masks.new_zeros(len(gates), masks.size(1))
        for place in range(FAN_IN):
            literals = circuit.gate_literals[torch.minimum(first + place, last)]
            # Not the intersection: a user with two values may pass each input with another one.
            tighter = count_ones(masks[literals]).sum(1) < count_ones(true).sum(1)
            true = torch.where(tighter[:, None], masks[literals], true)
            false |= masks[literals ^ 1]
        masks[2 * (first_gate + gates)], masks[2 * (first_gate + gates) + 1] = true, false
    return masks


def _of_nodes(masks: Tensor, built: BuiltTrie) -> Tensor:
    """Each node's mask [nodes, words], which is the OR of its items' `masks` [N, words]."""
    firsts = [0, *accumulate([2, *(count + 1 for count in built.nodes)])]
    levels = [_or_runs(masks, built.trie.starts[firsts[-2] :])]
    for first, end in reversed(list(pairwise(firsts[:-1]))):
        levels.insert(0, _or_runs(levels[0][:-1], built.trie.eldest[first:end] - end))
    return torch.cat(levels)


def _or_runs(masks: Tensor, edges: Tensor) -> Tensor:
    """The OR of the rows between each two `edges`, by doubling, and a spare row."""
    edges = edges.to(masks.device)
    run = torch.repeat_interleave(edges.diff())
    masks = masks.clone()
    for power in range(int(edges.diff().max() - 1).bit_length()):
        step = 1 << power
        masks[:-step] |= masks[step:] * (run[step:] == run[:-step])[:, None]
    return torch.cat([masks[edges[:-1]], masks.new_zeros(1, masks.size(1))])


def _distinct(matchers: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows, and each row's place among them. A collision of hashes can only leave one stored twice."""
    hashes = torch.zeros_like(matchers[:, 0], dtype=torch.int64)
    for word in matchers.unbind(1):
        hashes = (hashes ^ (hashes >> 29)) * 0x2545F4914F6CDD1D + word
    order = hashes.argsort(stable=True)
    ordered = matchers[order]
    new = torch.nn.functional.pad((ordered[1:] != ordered[:-1]).any(1), [1, 0], value=True)
    return ordered[new], torch.empty_like(order).scatter_(0, order, new.cumsum(0) - 1).int()
