"""User attributes as ids for the encoder. This layer runs on the host."""

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.strings import StringTable, found_only
from silvergrace.layers.codec.user_keys import feature_key, numbers_in
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.rules.kinds import normal_forms


@dataclass_layer
class UserFeatures(nn.Module):
    """Finds the ids of a user's features.

    A quantity has one for each band between its `edges`, from its `first_band` on. A value that training chose has one
    of its own: row r of `keys` has id `ids[r]`. `kinds` has the attributes that it read in their normal forms.
    """

    keys: StringTable
    ids: Tensor
    edges: dict[str, list[float]]
    first_band: dict[str, int]
    count: int
    capacity: int
    kinds: dict[str, str] = {}  # noqa: RUF012

    @torch.jit.export
    def encode(self, user: dict[str, list[str]]) -> list[int]:
        """The distinct ids, ascending. Past `capacity` the lowest are kept: training gave them to what matters most."""
        found: dict[int, bool] = {}
        keys: list[str] = []
        if self.count > 0:
            normal = normal_forms(user, self.kinds)
            for attribute, values in user.items():
                keys += [feature_key(attribute, value) for value in normal.get(attribute, values)]
                if attribute in self.edges:
                    for number in numbers_in(values):
                        band = sum([int(edge <= number) for edge in self.edges[attribute]])
                        found[self.first_band[attribute] + band] = True
            for row in found_only(self.keys.find(keys)):
                found[int(self.ids[row])] = True
        return sorted(found.keys())[: self.capacity]
