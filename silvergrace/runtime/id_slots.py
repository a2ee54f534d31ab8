"""Id slots: the items' ids on the device as rows of bytes, all one width. That spares the host cache misses."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.runtime.numba_compiler import compiled, store_word
from silvergrace.layers.codec.strings import StringTable

WIDEST_SLOT = 64  # bytes
_KEPT_STRINGS, _IN_ARENA = 2**19, 2**13  # results' worth of memory to keep; and fewer than fill one of Python's arenas


def id_slots(ids: StringTable, device: torch.device, rows: int) -> Tensor | None:
    """Each id's bytes, and in the last byte their number, as int64 [rows, words]. None if some id is too long.

    Rows after the ids' are empty.
    """
    packed, offsets = ids.packed.cpu().numpy(), ids.offsets.cpu().numpy()
    longest = int(np.diff(offsets).max(initial=0))
    if longest >= WIDEST_SLOT:
        return None
    slots = np.zeros((rows, (longest // 8 + 1) * 8), np.uint8)
    _fill(slots[: ids.size()], packed, offsets)
    if device.type == "cuda":
        _pin_arenas()
    return torch.from_numpy(slots.view(np.int64)).to(device)


def concat_slots(tables: Sequence[Tensor | None]) -> Tensor | None:
    """Several tables of `id_slots` as one, which is as wide as the widest."""
    parts = [table.view(torch.uint8) for table in tables if table is not None]
    if len(parts) < len(tables):
        return None
    if len({part.size(1) for part in parts}) == 1:
        return torch.cat(parts).view(torch.int64)
    slots = parts[0].new_zeros(sum(map(len, parts)), max(part.size(1) for part in parts))
    for rows, part in zip(slots.split(list(map(len, parts))), parts):
        rows[:, : part.size(1) - 1], rows[:, -1] = part[:, :-1], part[:, -1]
    return slots.view(torch.int64)


def read_slots(slots: np.ndarray) -> list[str]:
    """The ids in some contiguous rows of `id_slots`. This is the largest part of the host's work for a request."""
    text = np.empty(slots.nbytes, np.uint8)
    ids = str(text.data[: _join(slots.view(np.int64), text)], "utf-8").split(
        "\0"
    )  # which makes strings faster than NumPy or Arrow
    if len(ids) == len(slots) + 1:
        ids.pop()
        return ids
    return [slot[: slot[-1]].tobytes().decode() for slot in slots.view(np.uint8)]  # as some id holds a NUL


@functools.partial(compiled, nogil=False)  # the GIL takes longer to win back than this takes to run
def _join(slots: np.ndarray, text: np.ndarray) -> int:
    """Writes each id and a NUL, and counts the bytes."""
    at, words = 0, slots.shape[1]
    for row in range(len(slots)):
        last = slots[row, words - 1]
        for word in range(words - 1):
            store_word(text, at + 8 * word, slots[row, word])
        store_word(text, at + 8 * (words - 1), last & (2**56 - 1))  # a slot's padding gives the NUL
        at += (last >> 56) + 1
    return at


@functools.cache
def _pin_arenas() -> list[str]:
    """Keeps a string in each of 32 MB of Python's arenas.

    Python hands an empty arena back to the system at once, and each large call would then fault the pages in again,
    which can double the cost of its strings.
    """
    return [str(number) for number in range(_KEPT_STRINGS)][::_IN_ARENA]


@compiled
def _fill(slots: np.ndarray, packed: np.ndarray, offsets: np.ndarray) -> None:
    for row in range(len(slots)):
        slots[row, -1] = length = offsets[row + 1] - offsets[row]
        for at in range(length):
            slots[row, at] = packed[offsets[row] + at]
