"""Lists of strings as one run of bytes, which compiled code can read.

The bytes are MessagePack, as msgspec writes that in under half the time that Python takes to join and encode strings.
"""

from typing import Any

import msgspec
import numpy as np

from silvergrace.kernels.runtime.numba_compiler import inlined, load_word, store_word

SLACK = 16  # bytes after the last string, as strings are read by whole words

_PADDING = " " * SLACK
_SHORT_LIST, _SHORT_TEXT, _TEXT_8, _TEXT_32, _LIST_16 = 0x90, 0xA0, 0xD9, 0xDB, 0xDC  # MessagePack's first bytes


def _plain(text: Any) -> str:
    """A subclass of str, such as NumPy's, as the one that msgspec knows."""
    return str.__str__(text)


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


class Keys(msgspec.Struct, gc=False):
    """Strings that several tables can be asked for."""

    text: bytes
    size: int


_NO_KEYS = Keys(b"", 0)


def joined(keys: list[str], prefix: str = "") -> Keys:
    """Joins keys, which must be valid Unicode, for a look-up. Each gains the `prefix`."""
    return Keys(_encode((prefix, keys, _PADDING)), len(keys)) if keys else _NO_KEYS


@inlined
def _text_at(text: np.ndarray, at: int) -> tuple[int, int]:
    """Where a string's bytes begin, and their number."""
    first = int(np.int64(text[np.uint64(at)]))
    if _SHORT_TEXT <= first < _SHORT_TEXT + 32:
        return at + 1, first - _SHORT_TEXT
    assert _TEXT_8 <= first <= _TEXT_32, "a key is not text"
    start, length = at + 1 + (1 << (first - _TEXT_8)), 0
    for place in range(at + 1, start):
        length = length << 8 | text[place]
    return start, length


@inlined
def copy_text(target: np.ndarray, to: int, source: np.ndarray, start: int, length: int) -> None:
    """Copies whole words, so it may read and write eight bytes more."""
    store_word(target, to, load_word(source, start))
    while length > 8:  # not a `range`, which would be made into a long vector loop
        to, start, length = to + 8, start + 8, length - 8
        store_word(target, to, load_word(source, start))


@inlined
def unpacked_size(given: np.ndarray, count: int) -> int:
    """Enough bytes for `unpack_keys`, given a `Keys.text` and its size."""
    return len(given) + count * _text_at(given, 1)[1]


@inlined
def unpack_keys(given: np.ndarray, text: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
    """Writes each key after its prefix into `text`, and where the two lie there."""
    prefix, before = _text_at(given, 1)
    at, end = prefix + before, 0
    assert _SHORT_LIST <= given[at] < _SHORT_TEXT or _LIST_16 <= given[at] <= _LIST_16 + 1, "the keys are not a list"
    at += 1 if given[at] < _LIST_16 else 3 if given[at] == _LIST_16 else 5
    for key in range(len(starts)):
        start, length = _text_at(given, at)
        copy_text(text, end, given, prefix, before)
        copy_text(text, end + before, given, start, length)
        starts[key], lengths[key] = end, before + length
        at, end = start + length, end + before + length
