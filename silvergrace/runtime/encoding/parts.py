"""What lets other processes use the fast codec."""

from typing import Any, TypeVar

import numpy as np

Key = TypeVar("Key")
Value = TypeVar("Value")


class Part:
    """An object that can be pickled and never changes, but for its caches. A host shares each one only once."""


class Cache(dict[Key, Value]):
    """A dict that starts afresh when it is full, and in each process. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size

    def keep(self, key: Key, value: Value) -> Value:
        if len(self) >= self._size:
            self.clear()
        self[key] = value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._size,)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view as shared memory gives one, since numba compiles a loop anew for an array that can be written."""
    view = array.view()
    view.flags.writeable = False
    return view
