"""Finds strings in a StringTable with few cache misses, and waits for those of all its keys at once."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from silvergrace.kernels.runtime.numba_compiler import compiled, inlined, prefetch
from silvergrace.layers.codec.packed_text import compiled_hash, equal
from silvergrace.runtime.encoding.parts import Part, read_only

if TYPE_CHECKING:
    from silvergrace.layers.codec.strings import StringTable, ValueTable

_EMPTY = -1
_ROW = 0xFFFFFFFF  # an entry is its string's hash above its row, which is never all ones
_BLOCK = 256  # strings whose entries are fetched together while the index is built


@inlined
def _first_place(entries: np.ndarray, hashed: int) -> int:
    return ((hashed >> 1) * len(entries)) >> 31


@inlined
def _next(entries: np.ndarray, place: int) -> int:
    return place + 1 if place + 1 < len(entries) else 0


@inlined
def _match(entries: np.ndarray, place: int, hashed: int) -> int:
    """The first place from `place` on that has this hash or is empty."""
    while entries[place] != _EMPTY and (entries[place] >> 32) & _ROW != hashed:
        place = _next(entries, place)
    return place


@compiled
def _insert_all(entries: np.ndarray, packed: np.ndarray, offsets: np.ndarray) -> None:
    hashes = np.empty(_BLOCK, np.int64)
    for first in range(0, len(offsets) - 1, _BLOCK):
        rows = range(first, min(first + _BLOCK, len(offsets) - 1))
        for row in rows:
            hashes[row - first] = compiled_hash(packed[offsets[row] : offsets[row + 1]])
            prefetch(entries, _first_place(entries, hashes[row - first]))
        for row in rows:
            place = _first_place(entries, hashes[row - first])
            while entries[place] != _EMPTY:
                place = _next(entries, place)
            entries[place] = hashes[row - first] << 32 | row


@partial(compiled, nogil=False)  # the GIL takes longer to win back than this takes to run
def _find(
    entries: np.ndarray,
    packed: np.ndarray,
    offsets: np.ndarray,
    aliases: np.ndarray,
    keys: bytes,
    separator: int,
    found: np.ndarray,
    gaps: bool,
    shift: int,
) -> int:
    """Writes what is known of `len(found)` keys, with `gaps` for the others, and returns how many are known.

    Unless `shift` is 0, it is added to each row, and for a key that the table lacks `found` holds the row already.
    """
    text, count = np.frombuffer(keys, np.uint8), len(found)
    work = np.empty((3, count + 1), np.int64)
    starts, hashes, places = work[0], work[1], work[2]
    starts[0], seen = 0, 1
    for at in range(len(text)):
        starts[seen] = at + 1  # kept only after a separator: a branch here would mispredict for every key
        seen += text[at] == separator
    starts[count] = len(text) + 1

    # Each loop asks for the memory that the next one reads.
    for key in range(count):
        hashes[key] = compiled_hash(text[starts[key] : starts[key + 1] - 1])
        prefetch(entries, _first_place(entries, hashes[key]))
    for key in range(count):
        places[key] = _match(entries, _first_place(entries, hashes[key]), hashes[key])
        if entries[places[key]] != _EMPTY:
            prefetch(offsets, entries[places[key]] & _ROW)
    for key in range(count):
        if entries[places[key]] != _EMPTY:
            prefetch(packed, offsets[entries[places[key]] & _ROW])
    known, first_alias = 0, len(offsets) - 1 - len(aliases)
    for key in range(count):
        place, result = places[key], found[key] if shift else -1
        while entries[place] != _EMPTY:
            row = entries[place] & _ROW
            if equal(text[starts[key] : starts[key + 1] - 1], packed[offsets[row] : offsets[row + 1]]):
                result = shift + (row if row < first_alias else aliases[row - first_alias])
                break
            place = _match(entries, _next(entries, place), hashes[key])
        found[key if gaps else known] = result
        known += result >= 0
    return known


class Keys(NamedTuple):
    """Strings as one run of bytes, which several tables can be asked for."""

    text: bytes
    separator: int
    size: int


_NO_KEYS = Keys(b"", 0, 0)


def joined(keys: list[str], prefix: str = "") -> Keys:
    """Joins keys, which must be valid Unicode, for a look-up. Each gains the `prefix`."""
    if not keys:
        return _NO_KEYS
    text = (prefix + ("\0" + prefix).join(keys)).encode()
    if text.count(0) < len(keys):
        return Keys(text, 0, len(keys))
    # Some key holds NUL, but no UTF-8 holds 0xFF.
    return Keys(b"\xff".join([(prefix + key).encode() for key in keys]), 0xFF, len(keys))


class TextIndex(Part):
    """An open-addressed table over a layer's strings, at 12 bytes each and a copy. A match is a match of every byte."""

    def __init__(self, layer: "StringTable | ValueTable") -> None:
        table: Any = getattr(layer, "table", layer)
        aliases = np.empty(0, np.int32) if table is layer else cast("ValueTable", layer).aliases.cpu().numpy()
        # Copies, as numpy asks for huge pages and torch does not: a look-up's time goes to address translation.
        packed, offsets = table.packed.cpu().numpy().copy(), table.offsets.cpu().numpy().copy()
        entries = np.full(table.size() * 3 // 2 + 1, _EMPTY, np.int64)
        _insert_all(entries, packed, offsets)
        self._arrays = read_only(entries), read_only(packed), read_only(offsets), read_only(aliases)

    def strings(self) -> tuple[np.ndarray, np.ndarray]:
        """The table's `packed` and `offsets`."""
        return self._arrays[1:3]

    def known(self, keys: list[str] | Keys) -> np.ndarray:
        """The rows of the keys that the table has."""
        keys = keys if isinstance(keys, Keys) else joined(keys)
        found = np.empty(keys.size, np.int32)
        return found[: self.fill(found, keys, 0, False)]

    def find(self, keys: list[str]) -> np.ndarray:
        """Each key's row (int32), or -1, as the layer's `find` gives it."""
        found = np.empty(len(keys), np.int32)
        self.fill(found, joined(keys), 0, True)
        return found

    def fill(self, found: np.ndarray, keys: Keys, shift: int, gaps: bool) -> int:
        """Writes each key's row plus `shift` into `found`, and counts the known keys. Without `gaps`, they come first.

        With a `shift` >= 1, `found` has the rows from an earlier table, which stay where this one lacks the key.
        """
        return _find(*self._arrays, keys.text, keys.separator, found, gaps, shift) if keys.size else 0
