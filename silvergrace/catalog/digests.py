"""Digests of items' content, by which a model can tell whether a later table has changed it.

Models and states store these, so the function never changes.
"""

import zlib

import numpy as np
import pyarrow as pa

from silvergrace.machine.parallel import in_threads

_LEAST_DIGEST = 2  # the numbers below it are free for other meanings

_CHUNK = 2**14  # rows


def content_digests(
    count: int,
    text: pa.Array | None,
    embedding: np.ndarray | None,
    sid: np.ndarray | None,
    tokens: tuple[str, ...] = (),
) -> np.ndarray:
    """Each row's digest, int64 [count]. Empty text counts as none. `tokens` are as `Items.sid_tokens`."""
    if sid is not None and tokens:  # by their text, as their numbers depend on the other rows
        checksums = np.array([zlib.crc32(token.encode()) | 2**31 for token in tokens], np.uint32).view(np.int32)
        sid = np.where(sid < 0, checksums.take(~sid, mode="clip"), sid)

    def digest(first: int) -> np.ndarray:
        rows = slice(first, min(first + _CHUNK, count))
        sums = np.zeros(rows.stop - first, np.uint64)
        if text is not None:
            texts = text[rows].cast(pa.large_binary()).to_pylist()
            sums += np.fromiter(map(zlib.crc32, texts), np.uint64, len(texts)) * _multipliers(0, 1)
        for part, (numbers, kind) in enumerate([(embedding, np.float32), (sid, np.int32)], 1):
            if numbers is not None and numbers.size:
                words = np.ascontiguousarray(numbers[rows], kind).view(np.uint32)
                multipliers = _multipliers(part, words.shape[1] + 1)
                sums += np.einsum("ij,j->i", words, multipliers[:-1]) + multipliers[-1]
        return (sums >> np.uint64(2)).astype(np.int64) + _LEAST_DIGEST

    starts = range(0, count, _CHUNK)
    return np.concatenate([np.zeros(0, np.int64), *(in_threads if count > _CHUNK else map)(digest, starts)])


def _multipliers(part: int, count: int) -> np.ndarray:
    """Odd numbers that are as good as random, uint64 [count], by SplitMix64."""
    state = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(part << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(31) | np.uint64(1)
