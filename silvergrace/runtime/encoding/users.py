"""Encodes a user as `UserFeatures` and `ConstraintEncoder` do, with faster look-ups."""

from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from silvergrace.layers.codec.packed_text import read_rows
from silvergrace.layers.codec.typed_values import typed_values
from silvergrace.layers.codec.user_keys import constrain_user, feature_key, key_prefixes, numbers_in, value_keys
from silvergrace.rules.kinds import normal_forms
from silvergrace.runtime.encoding.parts import Cache, Part
from silvergrace.runtime.encoding.text_index import TextIndex

if TYPE_CHECKING:
    from silvergrace.layers.codec.constraints import ConstraintEncoder
    from silvergrace.layers.codec.features import UserFeatures

CACHED_NAMES = 1024

_prefixes = lru_cache(CACHED_NAMES)(key_prefixes)


def user_keys(user: dict[str, list[str]]) -> list[str]:
    """The keys for `UserValues.constrain`, which are the same for every segment."""
    return value_keys(user, list(map(_prefixes, user)))


class UserValues(Part):
    """Finds the ids of a user's values that one segment's rules name."""

    def __init__(self, layer: "ConstraintEncoder") -> None:
        self._values = TextIndex(layer.values)
        self._typed = layer.typed_tests() if layer.kinds or layer.levels else None
        self._slots = Cache[str, int](CACHED_NAMES)

    def constrain(
        self, user: dict[str, list[str]], keys: list[str], time: float
    ) -> tuple[list[int], list[int], list[float]]:
        try:
            slots = list(map(self._slots.__getitem__, user))
        except KeyError:
            found = self._values.find([key_prefixes(name).numeric for name in user]).tolist()
            slots = list(map(self._slots.keep, user, found))
        if self._typed is None:
            return constrain_user(user, slots, self._values.known(keys).tolist(), [0], [time])
        typed = typed_values(user, self._typed)
        ids = self._values.known(keys + typed.keys).tolist()
        return constrain_user(user, slots, ids, [0, *typed.number_slots], [time, *typed.numbers])


class FeatureIds(Part):
    """Finds the ids of a user's features."""

    def __init__(self, features: "UserFeatures") -> None:
        self._vocabulary = _vocabulary(features)
        self._bands = {name: (features.first_band[name], edges) for name, edges in features.edges.items()}
        self._capacity, self._kinds = features.capacity, features.kinds

    def find(self, user: dict[str, list[str]]) -> list[int]:
        features: set[int | None] = set()
        for name, values in (user | normal_forms(user, self._kinds) if self._kinds else user).items():
            if bands := self._bands.get(name):
                features.update([bands[0] + bisect_right(bands[1], one) for one in numbers_in(values)])
            if ids := self._vocabulary.get(name):
                features.update(map(ids.get, values))
        return sorted([one for one in features if one is not None])[: self._capacity]


def _vocabulary(features: "UserFeatures") -> dict[str, dict[str, int]]:
    """The id of each value of each attribute."""
    ids: dict[str, dict[str, int]] = defaultdict(dict)
    separator, table = feature_key("", ""), features.keys
    keys = read_rows(table.packed.cpu().numpy(), table.offsets.cpu().numpy(), np.arange(table.size()))
    for key, feature in zip(keys, features.ids.tolist()):
        parts = key.split(separator)
        for cut in range(1, len(parts)):  # the layer cannot tell whether a separator is in the name or the value
            ids[separator.join(parts[:cut])].setdefault(separator.join(parts[cut:]), feature)
    return dict(ids)
