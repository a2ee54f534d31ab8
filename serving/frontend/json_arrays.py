"""Writes the elements of JSON arrays straight from NumPy's, without a Python object for each."""

from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np

from silvergrace.kernels.runtime.numba_compiler import compiled, prefetch, store_word

Table = tuple[int, np.ndarray, np.ndarray]  # the row of its first string, and a StringTable's `packed` and `offsets`

_short = partial(compiled, nogil=False)  # the GIL takes longer to win back than these take to run
_AHEAD = 16  # elements, whose memory is asked for before it is needed
_QUOTE, _COMMA, _BACKSLASH, _MINUS, _POINT, _ZERO = b'",\\-.0'
_FRACTION_BITS = 56  # so that a fraction times 100 fits an int64
_DIGITS = 18  # which, even cut short and not rounded, are nearer to their float64 than to any other
_WIDEST_NUMBER = 36
_PAIRS = np.frombuffer("".join(f"{pair:02}" for pair in range(100)).encode(), np.uint8)


@_short
def _locate(rows: np.ndarray, first: int, offsets: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> int:
    """Writes where a table's strings lie in it, and counts their bytes."""
    total = 0
    for at in range(len(rows)):
        if at + _AHEAD < len(rows):
            prefetch(offsets, rows[at + _AHEAD] - first)
        position = rows[at] - first
        if 0 <= position < len(offsets) - 1:
            starts[at], lengths[at] = offsets[position], offsets[position + 1] - offsets[position]
            total += lengths[at]
    return total


@_short
def _quote(
    rows: np.ndarray,
    first: int,
    count: int,
    packed: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Writes a table's strings where they belong, each in quotes and with a comma. True if some need an escape."""
    end, special = 0, False
    for at in range(len(rows)):
        if at + _AHEAD < len(rows):
            prefetch(packed, starts[at + _AHEAD])
        begin, end = end, end + lengths[at] + 3
        if 0 <= rows[at] - first < count:
            source, target = np.uint64(starts[at]), np.uint64(begin + 1)  # unsigned, so numba tests no sign
            for place in range(np.uint64(lengths[at])):
                byte = out[target + place] = packed[source + place]
                special |= (byte < 0x20) | (byte == _QUOTE) | (byte == _BACKSLASH)
            out[begin], out[end - 2], out[end - 1] = _QUOTE, _QUOTE, _COMMA
    return special


def strings(tables: Sequence[Table], rows: np.ndarray) -> bytes | memoryview:
    """The strings at these rows (int32, read-only), as the inside of a JSON array."""
    starts, lengths = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    size = sum([_locate(rows, first, offsets, starts, lengths) for first, _, offsets in tables])
    out = np.empty(size + 3 * len(rows), np.uint8)
    special = [_quote(rows, first, len(offsets) - 1, packed, starts, lengths, out) for first, packed, offsets in tables]
    if not any(special):
        return out.data[:-1]
    text, ends = out.tobytes(), (lengths + 3).cumsum() - 2
    return inside([text[end - length : end].decode() for end, length in zip(ends.tolist(), lengths.tolist())])


@_short
def _quote_slots(words: np.ndarray, out: np.ndarray) -> int:
    """Writes the ids, each in quotes and with a comma, and counts the bytes. -1 if some need an escape."""
    end, width = 0, words.shape[1]
    for row in range(len(words)):
        out[np.uint64(end)] = _QUOTE
        for word in range(width):
            store_word(out, end + 1 + 8 * word, words[row, word])
        end += (words[row, width - 1] >> 56) + 3
        out[np.uint64(end - 2)], out[np.uint64(end - 1)] = _QUOTE, _COMMA
    marks = 0
    for at in range(np.uint64(end)):
        marks += (out[at] < 0x20) | (out[at] == _QUOTE) | (out[at] == _BACKSLASH)
    return end if marks == 2 * len(words) else -1


def slots(words: np.ndarray) -> bytes | memoryview:
    """The ids in some rows of `id_slots` (int64, read-only), as the inside of a JSON array."""
    out = np.empty(words.nbytes + 2 * len(words), np.uint8)
    if (size := _quote_slots(words, out)) < 0:
        return inside([slot[: slot[-1]].tobytes().decode() for slot in words.view(np.uint8)])
    return out.data[:size][:-1]


@_short
def _decimals(words: np.ndarray, out: np.ndarray) -> int:
    """Writes float32s, each with a comma, and counts the bytes. -1 if one is under 2**-33, or from 2**24 up."""
    at = np.uint64(0)  # unsigned, so numba tests no sign
    one, two = np.uint64(1), np.uint64(2)
    for word in words:
        shift, mantissa = 150 - ((word >> 23) & 0xFF), (word & 0x7FFFFF) | 0x800000
        if word & 0x7FFFFFFF == 0:
            shift, mantissa = 0, 0
        if not 0 <= shift <= _FRACTION_BITS:
            return -1
        out[at] = _MINUS
        at += np.uint64(word < 0)
        whole = mantissa >> shift
        fraction, digits, power = (mantissa - (whole << shift)) << (_FRACTION_BITS - shift), int(whole > 0), 10
        while power <= whole:
            digits, power = digits + 1, power * 10
        at += np.uint64(max(digits, 1))
        out[at] = _POINT
        for back in range(max(digits, 1)):
            out[at - one - np.uint64(back)], whole = _ZERO + whole % 10, whole // 10
        at += one
        while True:
            fraction *= 100
            pair, fraction = fraction >> _FRACTION_BITS, fraction & ((1 << _FRACTION_BITS) - 1)
            out[at], out[at + one] = _PAIRS[np.uint64(2 * pair)], _PAIRS[np.uint64(2 * pair + 1)]
            at += two
            digits += 2 if digits or pair >= 10 else int(pair > 0)
            if fraction == 0 or digits >= _DIGITS:
                break
        at -= np.uint64(digits > _DIGITS or out[at - one] == _ZERO)
        out[at] = _COMMA
        at += one
    return int(np.int64(at))


def numbers(data: bytes) -> bytes | memoryview:
    """Some float32s as the inside of a JSON array. Read as float64s, they have exactly their values."""
    out = np.empty(len(data) // 4 * _WIDEST_NUMBER, np.uint8)
    if (size := _decimals(np.frombuffer(data, np.int32), out)) < 0:
        return inside(np.frombuffer(data, np.float32).tolist())
    return out.data[:size][:-1]


def inside(values: list[str] | list[float]) -> bytes:
    return msgspec.json.encode(values)[1:-1]
