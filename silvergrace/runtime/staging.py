"""Packed requests as one block of memory, which reaches the device in one copy."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from silvergrace.kernels.runtime.numba_compiler import compiled
from silvergrace.layers.codec.batch import Batch
from silvergrace.runtime.encoding.packed import LISTS, SCALARS, PackedRequest


class Widths(NamedTuple):
    """The padded length of each field of a `Batch` that holds a list for each request."""

    history: int
    features: int
    tokens: int
    exclude: int
    candidates: int
    values: int
    number_slots: int
    numbers: int
    filter: int

    @classmethod
    def of(cls, requests: Sequence[PackedRequest]) -> "Widths":
        return cls(*(max(1, *lengths) for lengths in zip(*(one.lengths() for one in requests))))

    def hold(self, request: PackedRequest) -> bool:
        return all(map(operator.le, request.lengths(), self))


assert ("vector", *Widths._fields) == tuple(LISTS)
_TYPES = {"i": torch.int32, "f": torch.float32, "d": torch.float64}


@partial(compiled, nogil=False)  # the GIL takes longer to win back than this takes to run
def _unpack(block: np.ndarray, data: bytes, layout: np.ndarray, scalars: int, has_vector: int) -> None:
    """Writes packed requests into a batch. Each field has a row of `layout`: start, width and element, in words."""
    words, at, row = np.frombuffer(data, np.int32), 0, 0
    while at < len(words):
        header, at = at, at + len(layout)
        for field in range(scalars):
            block[layout[field, 0] + row] = words[header + field]
        if words[header + scalars]:
            block[has_vector + row] = 1
        for field in range(scalars, len(layout)):
            first, count = layout[field, 0] + row * layout[field, 1], words[header + field] * layout[field, 2]
            assert count <= layout[field, 1]
            for word in range(count):
                block[first + word] = words[at + word]
            at += count
        row += 1


class Staging:
    """A batch on the device, which keeps its addresses from one `upload` to the next."""

    def __init__(self, size: int, vector_width: int, widths: Widths, device: torch.device) -> None:
        shapes = {name: (size,) for name in Batch._fields} | {"vector": (size, vector_width)}
        shapes |= {name: (size, width) for name, width in widths._asdict().items()}
        types = {name: _TYPES[LISTS.get(name, "i")] for name in Batch._fields}
        layout, spans, end = {}, {}, 0
        for name in Batch._fields:
            element = types[name].itemsize // 4
            length = math.prod(shapes[name]) * element
            layout[name], spans[name] = (end, length // size, element), slice(end, end + length)
            end += length + -length % 4
        self._size, self._has_vector = size, layout["has_vector"][0]
        self._layout = np.array([layout[name] for name in (*SCALARS, *LISTS)], np.int64)
        self._floats = [spans[name] for name in Batch._fields if types[name].is_floating_point]
        self._device = torch.empty(end, dtype=torch.int32, device=device)
        self._batch = Batch(*(self._device[at].view(types[name]).view(shapes[name]) for name, at in spans.items()))

    def upload(self, requests: Sequence[PackedRequest]) -> Batch:
        """Queues the requests' copy to the device, and does not wait for it. Rows past them are padding."""
        assert len(requests) <= self._size
        # The last block may not have been copied yet. Torch lends a pinned block again only once it has.
        host = torch.empty(self._device.shape, dtype=torch.int32, pin_memory=self._device.is_cuda)
        block = host.numpy()
        block.view(np.uint8).fill(255)  # -1, by the fastest way
        for span in self._floats:
            block[span] = 0
        _unpack(block, b"".join([one.data for one in requests]), self._layout, len(SCALARS), self._has_vector)
        self._device.copy_(host, non_blocking=True)
        return self._batch
