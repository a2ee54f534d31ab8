"""Finds strings in a StringTable with few cache misses, and waits for those of all its keys at once.

An entry is two words: a head, and a tag above the string's row. A short string lies in its entry, so that finding it
takes one miss: the head is its first eight bytes, and the tag the rest and its length. A long string takes two. Its
head says where it lies, and its tag has bits of its hash.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from silvergrace.kernels.runtime.numba_compiler import compiled, inlined, load_word, prefetch
from silvergrace.runtime.encoding.keys import SLACK, Keys, copy_text, joined, unpack_keys, unpacked_size
from silvergrace.runtime.encoding.parts import Part, read_only

if TYPE_CHECKING:
    from silvergrace.layers.codec.strings import StringTable, ValueTable

_EMPTY = -1  # an entry's second word, as no row is all ones
_HALF = 0xFFFFFFFF
_SHORT, _LONG = 11, 0xFF  # the most bytes that lie in an entry; and in place of a long string's length
_LENGTH_BITS = 28  # of a long string's head, below its offset
_BLOCK = 256  # strings whose entries are fetched together while the index is built
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mix(state: int, word: int) -> int:
    product = np.uint64(state ^ word) * _SCATTER
    return int(np.int64(product ^ (product >> np.uint64(32))))


@inlined
def _bytes_at(text: np.ndarray, start: int, count: int) -> int:
    """From 0 to 8 bytes as a word."""
    return load_word(text, start) & ~(-1 << 4 * count << 4 * count)


@inlined
def _describe(entries: np.ndarray, text: np.ndarray, start: int, length: int) -> tuple[int, int, int]:
    """A string's head if it is short, its tag, and its first place among the entries, whose memory is asked for."""
    if length <= _SHORT:
        head = _bytes_at(text, start, min(length, 8))
        tag = _bytes_at(text, start + 8, max(length - 8, 0)) << 8 | length
    else:
        head = length
        for at in range(start, start + length - 8, 8):
            head = _mix(head, load_word(text, at))
        head = _mix(head, load_word(text, start + length - 8))
        tag = head & _HALF | _LONG
    place = ((_mix(_mix(0, head), tag) >> 33 & _HALF >> 1) * len(entries)) >> 31
    prefetch(entries, 2 * place)
    prefetch(entries, 2 * place + 5)  # as a search may go on into the next line
    return head, tag, place


@inlined
def _next(entries: np.ndarray, place: int) -> int:
    return place + 1 if place + 1 < len(entries) else 0


@inlined
def _match(entries: np.ndarray, place: int, head: int, tag: int) -> int:
    """The first place from `place` on that is empty, or has this short string, or a long one with this tag."""
    while entries[np.uint64(place), 1] != _EMPTY:
        entry = entries[np.uint64(place)]
        if entry[1] >> 32 & _HALF == tag and (entry[0] == head or tag & _LONG == _LONG):
            break
        place = _next(entries, place)
    return place


@inlined
def _is_at(packed: np.ndarray, head: int, text: np.ndarray, start: int, length: int) -> bool:
    """Whether a long key is the string of the entry that has this head."""
    offset = head >> _LENGTH_BITS
    if head - (offset << _LENGTH_BITS) != length:
        return False
    unlike = load_word(packed, offset + length - 8) ^ load_word(text, start + length - 8)
    for at in range(0, length - 8, 8):
        unlike |= load_word(packed, offset + at) ^ load_word(text, start + at)
    return bool(unlike == 0)


@compiled
def _insert_all(entries: np.ndarray, packed: np.ndarray, offsets: np.ndarray, aliases: np.ndarray) -> None:
    count = len(offsets) - 1
    heads, seconds, places = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    for first in range(0, count, _BLOCK):
        for at in range(min(_BLOCK, count - first)):
            row = first + at
            start, end = offsets[row], offsets[row + 1]
            length = end - start
            assert length >> _LENGTH_BITS == 0
            head, tag, places[at] = _describe(entries, packed, start, length)
            heads[at] = head if length <= _SHORT else np.int64(start) << _LENGTH_BITS | length
            seconds[at] = tag << 32 | (row if row < count - len(aliases) else aliases[row - count])
        for at in range(min(_BLOCK, count - first)):
            place = places[at]
            while entries[place, 1] != _EMPTY:
                place = _next(entries, place)
            entries[place, 0], entries[place, 1] = heads[at], seconds[at]


@partial(compiled, nogil=False)  # the GIL takes longer to win back than this takes to run
def _find(entries: np.ndarray, packed: np.ndarray, keys: bytes, found: np.ndarray, gaps: bool, shift: int) -> int:
    """Writes what is known of `len(found)` keys, with `gaps` for the others, and returns how many are known.

    Unless `shift` is 0, it is added to each row, and for a key that the table lacks `found` holds the row already.
    """
    given, work = np.frombuffer(keys, np.uint8), np.empty((5, len(found)), np.int64)
    starts, lengths, heads, tags, places = work[0], work[1], work[2], work[3], work[4]
    text = np.empty(unpacked_size(given, len(found)), np.uint8)
    unpack_keys(given, text, starts, lengths)

    # Each loop asks for the memory that the next one reads.
    for key in range(len(found)):
        heads[key], tags[key], places[key] = _describe(entries, text, starts[key], lengths[key])
    for key in range(len(found)):
        place = places[key] = _match(entries, places[key], heads[key], tags[key])
        if lengths[key] > _SHORT and entries[place, 1] != _EMPTY:
            prefetch(packed, entries[place, 0] >> _LENGTH_BITS)
            prefetch(packed, (entries[place, 0] >> _LENGTH_BITS) + lengths[key] - 1)
    known = 0
    for key in range(len(found)):
        place = places[key]
        while lengths[key] > _SHORT and entries[place, 1] != _EMPTY:
            if _is_at(packed, entries[place, 0], text, starts[key], lengths[key]):
                break
            place = _match(entries, _next(entries, place), heads[key], tags[key])
        second = entries[np.uint64(place), 1]
        result = shift + (second & _HALF) if second != _EMPTY else found[key] if shift else -1
        found[key if gaps else known] = result
        known += result >= 0
    return known


@partial(compiled, nogil=False)
def _join(packed: np.ndarray, offsets: np.ndarray, rows: np.ndarray, skipped: int) -> np.ndarray:
    """The strings at some rows, each without its first bytes and with a NUL after it."""
    spans, size, end = np.empty((len(rows), 2), np.int64), SLACK, 0
    for row in rows:
        prefetch(offsets, row)
    for at in range(len(rows)):
        start = offsets[np.uint32(rows[at])] + skipped
        prefetch(packed, start)
        spans[at, 0], spans[at, 1] = start, offsets[np.uint32(rows[at] + 1)] - start
        size += spans[at, 1] + 1
    text = np.empty(size, np.uint8)
    for at in range(len(rows)):
        copy_text(text, end, packed, spans[at, 0], spans[at, 1])
        end += spans[at, 1] + 1
        text[np.uint64(end - 1)] = 0
    return text[:end]


class TextIndex(Part):
    """An open-addressed table over a layer's strings, at 24 bytes each and a copy. A match is a match of every byte."""

    def __init__(self, layer: "StringTable | ValueTable") -> None:
        table: Any = getattr(layer, "table", layer)
        aliases = np.empty(0, np.int32) if table is layer else cast("ValueTable", layer).aliases.cpu().numpy()
        # Copies, as numpy asks for huge pages and torch does not: a look-up's time goes to address translation.
        packed, offsets = np.pad(table.packed.cpu().numpy(), (0, SLACK)), table.offsets.cpu().numpy().copy()
        entries = np.full((table.size() * 3 // 2 + 1, 2), _EMPTY, np.int64)
        _insert_all(entries, packed, offsets, aliases)
        self._entries, self._packed, self._offsets = read_only(entries), read_only(packed), read_only(offsets)

    def strings(self) -> tuple[np.ndarray, np.ndarray]:
        """The table's `packed`, with `SLACK` after it, and its `offsets`."""
        return self._packed, self._offsets

    def read(self, rows: np.ndarray, skipped: int) -> list[str]:
        """The strings at some of the table's rows (int32), without a prefix of so many bytes, which all must have."""
        packed, offsets = self._packed, self._offsets
        texts = str(_join(packed, offsets, rows, skipped).data, "utf-8").split("\0")
        if len(texts) == len(rows) + 1:
            texts.pop()
            return texts
        return [packed[offsets[row] + skipped : offsets[row + 1]].tobytes().decode() for row in rows]  # one holds NUL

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
        return _find(self._entries, self._packed, keys.text, found, gaps, shift) if keys.size else 0
