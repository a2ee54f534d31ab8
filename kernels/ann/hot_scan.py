"""The Triton kernel with which `int8_scan` scores the hot items that lie in lists which it did not read."""

from torch import Tensor

from silvergrace.kernels.ann.list_choice import ScanProgress
from silvergrace.kernels.ann.list_scan import AdmissionArguments
from silvergrace.kernels.eligibility.bloom_triton import filter_words
from silvergrace.kernels.quant.int8 import Boosts, Int8, boost_arguments, dot_shape, score_items
from silvergrace.kernels.runtime.backend import INTERPRETED, blocks, launch, tl, triton
from silvergrace.kernels.select.keys import APART

_ROWS = 512 if INTERPRETED else 32


def scan_hot(
    progress: ScanProgress,
    admission: AdmissionArguments,
    items: Int8,
    queries: Int8,
    keys: Tensor,
    boosts: Boosts,
    hot: Tensor,
    least_items: Tensor,
) -> None:
    """Adds a key to `keys` for each eligible row of `hot` in an unread list, where `least_items` [B] is above 0."""
    batch, lists = progress.unread.shape
    launch(_hot_kernel, blocks(hot.size(1), _ROWS), batch)(
        *items, *queries, *boost_arguments(boosts), admission.values, hot.contiguous(), least_items, progress.starts,
        progress.unread, keys, progress.key_counts, hot.size(1), lists, keys.size(1),
        HALVINGS=lists.bit_length(), ROWS=_ROWS, num_warps=1, **admission.constants, **dot_shape(items),
    )  # fmt: skip


@triton.jit
def _admitted_rows(
    admission: tl.tuple, b: tl.tensor, row: tl.tensor, real: tl.tensor, HASHES: tl.constexpr, STACK: tl.constexpr
) -> tl.tensor:
    """Which of some scattered rows are eligible. Each is tested as a word of which only its own bit is set."""
    within, stride, exclude, excluded, programs, width = admission[:6]
    index, word_total, word = admission[7:], admission[6], row >> 5
    words = tl.load(within + b * stride + word, real, 0) & (1 << (row & 31))
    for first in range(0, excluded, 32):
        at = first + tl.arange(0, 32)
        position = tl.load(exclude + b * excluded + at, at < excluded, -1)
        words = tl.where(tl.max((position[None, :] == row[:, None]).to(tl.int32), 1) > 0, 0, words)
    return filter_words(programs + b * width, index, word_total, word, words != 0, words, HASHES, STACK) != 0


@triton.jit(do_not_specialize=["size", "capacity"])
def _hot_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    query_codes: tl.tensor,
    query_scales: tl.tensor,
    boosts: tl.tensor,
    planes: tl.tensor,
    plane_stride: tl.tensor,
    admission: tl.tuple,
    hot: tl.tensor,
    least_items: tl.tensor,
    starts: tl.tensor,
    unread: tl.tensor,
    keys: tl.tensor,
    key_counts: tl.tensor,
    size: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    HALVINGS: tl.constexpr,
    ROWS: tl.constexpr,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    if tl.load(least_items + b) > 0:
        plane, at = tl.load(planes + b).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        row = tl.load(hot + plane * size + at, at < size, -1).to(tl.int32)
        real, row = row >= 0, tl.maximum(row, 0)
        home = tl.zeros((ROWS,), tl.int32)  # the last list that starts at or before the row
        for turn in range(HALVINGS):
            further = tl.minimum(home + (1 << (HALVINGS - 1 - turn)), lists - 1)
            home = tl.where(tl.load(starts + further) <= row, further, home)
        real = _admitted_rows(admission, b, row, real & (tl.load(unread + b * lists + home) > 0), HASHES, STACK)
        query, query_scale = query_codes + b * WIDTH * 4, tl.load(query_scales + b)
        added = boosts + plane * plane_stride
        key = score_items(row, row, real, codes, scales, query, query_scale, added, WIDTH, CHUNK)
        keep = real.to(tl.int32)
        base = tl.atomic_add(key_counts + b * APART, tl.sum(keep), sem="relaxed")
        tl.store(keys + b * capacity + base + tl.cumsum(keep) - 1, key, real)
