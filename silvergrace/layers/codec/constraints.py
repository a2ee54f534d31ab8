"""What a request says about eligibility, as integers. This layer runs on the host."""

from typing import NamedTuple

import torch
from torch import nn

from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.strings import ValueTable, found_only
from silvergrace.layers.codec.typed_values import TypedTests, typed_values
from silvergrace.layers.codec.user_keys import constrain_user, key_prefixes, value_keys
from silvergrace.layers.dataclass_layer import dataclass_layer


class Constraint(NamedTuple):
    """What decides one request's eligibility: the last fields of `Encoded`."""

    values: list[int]  # the ids of the user's values that some rule names
    number_slots: list[int]  # the attribute of each of `numbers`; slot 0 is the time
    numbers: list[float]
    filter: list[int]


@dataclass_layer
class ConstraintEncoder(nn.Module):
    """Encodes a request's user, time and filter. `TypedTests` describes the last four fields."""

    values: ValueTable
    compiler: FilterCompiler
    kinds: dict[str, str]
    slots: dict[str, int]
    bounds: list[str]
    levels: dict[str, list[int]]

    def typed_tests(self) -> TypedTests:
        return TypedTests(self.kinds, self.slots, self.bounds, self.levels)

    @torch.jit.export
    def encode(self, user: dict[str, list[str]], time: float, filter: str) -> Constraint:
        """Encodes a `user` of folded names, canonical keys and no nulls. Raises InputError for a bad filter."""
        prefixes, typed = [key_prefixes(name) for name in user], typed_values(user, self.typed_tests())
        found = self.values.find([one.numeric for one in prefixes] + value_keys(user, prefixes) + typed.keys)
        slots, ids = found[: len(user)], found_only(found[len(user) :])
        held = constrain_user(user, slots, ids, [0] + typed.number_slots, [time] + typed.numbers)
        return Constraint(*held, self.compiler.forward(filter))
