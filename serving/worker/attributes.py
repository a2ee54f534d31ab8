"""Finds the names of the user attributes that a model reads."""

import numpy as np
import torch

from silvergrace.kernels.runtime.numba_compiler import compiled
from silvergrace.layers.codec.packed_text import compiled_hash
from silvergrace.layers.codec.requests import Codec
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.codec.user_keys import feature_key
from silvergrace.runtime.index import IndexSnapshot
from silvergrace.serving.worker.shared_codec import AttributeNames

_END_OF_NAME = ord("`")  # in the keys of `key_prefixes`


@compiled
def _name_hashes(packed: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The hash of the attribute's name in each key. A file lists no names, only values, and may have millions."""
    hashes = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(hashes)):
        end = offsets[row]
        while end < offsets[row + 1] and packed[end] != _END_OF_NAME:
            end += 1
        hashes[row] = compiled_hash(packed[offsets[row] : end])
    return hashes


def _names_in(values: ValueTable) -> set[int]:
    return set(np.unique(_name_hashes(values.table.packed.numpy(), values.table.offsets.numpy())).tolist())


class KnownAttributes:
    """The user attributes that a targeting rule or one of the encoder's features names."""

    def __init__(self, codec: Codec) -> None:
        self.in_rules = _names_in(codec.constraints.values)
        self._names = {codec.constraints.values: self.in_rules}
        self._in_features: set[str] = set()
        if (features := codec.features) is not None:
            keys = features.keys.read(torch.arange(features.keys.size()))
            self._in_features = {key.partition(feature_key("", ""))[0] for key in keys} | set(features.edges)
        self.take(self.in_rules)

    def follow(self, snapshot: IndexSnapshot) -> None:
        """Takes the names from the rules of all its segments. Each segment is read once."""
        tables = [segment.constraints.values for segment in snapshot.segments]
        self._names = {table: self._names.get(table) or _names_in(table) for table in tables}
        self.take(set().union(*self._names.values()))

    def take(self, in_rules: set[int]) -> None:
        """Takes the hashes of all the names that rules use."""
        self.in_rules, self.names = in_rules, AttributeNames(self._in_features, in_rules)
