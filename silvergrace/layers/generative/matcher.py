"""GRACE's matchers: for each trie node, the OR of what its ads' rules ask of a user.

They cover the 12 attributes with the most tests of values and the 4 with the most ranges, and ignore flights, filters
and exclusions. The OR forgets which values belong to the same ad, so it wastes beams.
"""

import torch
from torch import Tensor, nn

from silvergrace.kernels.decode.beams import Matchers
from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.eligibility.targeting import Constraints


@dataclass_layer
class PrefixMatcher(nn.Module):
    """Turns each user into bits that the matchers of the trie's nodes can be tested against.

    A matcher has a field for each attribute: a bitmask, a Bloom filter, or bands of numbers.
    A user has the bit `value_bits[v]` for each value id v, where that is not -1. For a number of the slot
    `band_slots[f]`, it has the bit `band_bits[f]` plus the count of `band_edges[f]` that the number reaches. In a field
    where it has no bit otherwise, it has the first, which `first_bits` gives. `Matchers` describes the rest.
    """

    distinct: Tensor
    of_node: Tensor
    fields: Tensor
    first_bits: Tensor
    value_bits: Tensor
    band_slots: Tensor
    band_edges: Tensor
    band_bits: Tensor

    def forward(self, constraints: Constraints) -> Matchers:
        values, spare = constraints.values, 32 * self.fields.size(0)
        bands = self.band_bits + (constraints.numbers[:, :, None, None] >= self.band_edges).sum(3)
        bands = bands.masked_fill(constraints.number_slots[:, :, None] != self.band_slots, -1)
        places = torch.cat([self.value_bits[values].long().masked_fill(values < 0, -1), bands.flatten(1)], 1)
        bits = values.new_zeros([values.size(0), spare + 1]).scatter_(1, places.masked_fill(places < 0, spare), 1)
        bits = bits[:, :spare]
        in_field = self.fields == self.fields[self.first_bits >> 5][:, None]
        used = (bits.unflatten(1, [-1, 32]).amax(2)[:, None, :] * in_field).amax(2)
        bits = bits.index_copy(1, self.first_bits, 1 - used)
        users = (bits.unflatten(1, [-1, 32]) * bit_values(bits.device)).sum(2, dtype=torch.int32)
        return Matchers(self.distinct, self.of_node, self.fields, users, (1 << self.first_bits.size(0)) - 1)
