"""`quantize` in numba, and the dot products that the search and the expansion share."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.runtime.numba_compiler import Arrays, array_of, compiled, inlined, prefetch

_AHEAD = 48  # rows on their way from memory while four are scored
_CACHE_LINE = 64  # bytes
NO_BOOSTS = np.empty((0, 0), np.float32), np.empty(0, np.int32)  # in the form of a `Boosts`, so that one compile serves


def boost_arrays(boosts: tuple[Tensor, Tensor] | None) -> tuple[np.ndarray, ...]:
    """A `Boosts` as compiled code takes it."""
    return NO_BOOSTS if boosts is None else tuple(map(array_of, boosts))


def quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _quantize(array_of(vectors))
    return torch.from_numpy(codes), torch.from_numpy(scales)


@compiled
def _quantize(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, width = vectors.shape
    codes, scales = np.zeros((rows, width + -width % 16), np.int8), np.empty(rows, np.float32)
    for row in range(rows):
        longest = np.float32(0)
        for at in range(width):
            longest = max(longest, abs(vectors[row, at]))
        scales[row] = max(longest * np.float32(1 / 127), np.float32(1e-30))
        for at in range(width):
            codes[row, at] = np.floor(vectors[row, at] / scales[row] + np.float32(0.5))
    return codes, scales


@inlined
def _four_products(codes: np.ndarray, rows: tuple[np.uint32, ...], query: np.ndarray) -> tuple[np.int32, ...]:
    """Four rows share the loads of the query. Each sum is narrowed at each step, for 32-bit lanes."""
    first, second, third, fourth = codes[rows[0]], codes[rows[1]], codes[rows[2]], codes[rows[3]]
    a = b = c = d = np.int32(0)
    for column in range(codes.shape[1]):
        a, b = np.int32(a + first[column] * query[column]), np.int32(b + second[column] * query[column])
        c, d = np.int32(c + third[column] * query[column]), np.int32(d + fourth[column] * query[column])
    return a, b, c, d


@inlined
def _row_at(rows: np.ndarray, at: int) -> np.uint32:
    """The last row stands in for those past the end. Unsigned, an index skips the test for -1."""
    return np.uint32(rows[np.uint32(min(at, len(rows) - 1))])


@inlined
def score_rows(
    items: Arrays, rows: np.ndarray, queries: Arrays, boosts: Arrays, request: int, scores: np.ndarray
) -> None:
    """Scores one request's `rows` of an `Int8`, as `dot_reference` does."""
    query, width = queries.codes[request], items.codes.shape[1]
    for at in range(-_AHEAD, len(rows), 4):
        for coming in rows[at + _AHEAD : at + _AHEAD + 4]:
            prefetch(items.scales, coming)
            for offset in range(0, width, _CACHE_LINE):
                prefetch(items.codes, coming * width + offset)
        if at >= 0:
            four = _row_at(rows, at), _row_at(rows, at + 1), _row_at(rows, at + 2), _row_at(rows, at + 3)
            totals = _four_products(items.codes, four, query)
            for one in range(4):
                score = np.float32(totals[one]) * items.scales[four[one]] * queries.scales[request]
                scores[np.uint32(min(at + one, len(rows) - 1))] = score
    table, planes = boosts
    if len(planes):
        for at in range(len(rows)):
            scores[at] += table[planes[request], rows[at]]
