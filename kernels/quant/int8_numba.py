"""`quantize` in numba, and the dot products that the search and the expansion share."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.runtime.numba_compiler import Arrays, array_of, compiled, inlined, prefetch

_AHEAD = 32  # rows on their way from memory while one is scored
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
def score_rows(
    items: Arrays, rows: np.ndarray, queries: Arrays, boosts: Arrays, request: int, scores: np.ndarray
) -> None:
    """Scores one request's `rows` of an `Int8`, as `dot_reference` does. They are scattered, so memory is the limit."""
    query, width = queries.codes[request], items.codes.shape[1]
    for at in range(-_AHEAD, len(rows)):
        if at + _AHEAD < len(rows):
            coming = rows[at + _AHEAD]
            prefetch(items.scales, coming)
            for offset in range(0, width, _CACHE_LINE):
                prefetch(items.codes, coming * width + offset)
        if at >= 0:
            row = np.uint32(rows[at])
            item, total = items.codes[row], np.int32(0)
            for column in range(width):
                total = np.int32(total + item[column] * query[column])  # narrowed at each step, for 32-bit lanes
            scores[at] = np.float32(total) * items.scales[row] * queries.scales[request]
    table, planes = boosts
    if len(planes):
        for at in range(len(rows)):
            scores[at] += table[planes[request], rows[at]]
