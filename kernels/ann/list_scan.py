"""The Triton kernels with which `int8_scan` reads the chosen lists: eligibility and Int8 dot products in one pass.

A program is one warp, so that the filter's reductions never wait at a barrier.
"""

from typing import NamedTuple

from torch import Tensor

from silvergrace.kernels.ann.list_choice import SPARSE_WORDS, ScanProgress
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.eligibility.bloom_triton import filter_tensors, filter_words, stack_for
from silvergrace.kernels.eligibility.eligible import eligible_items, targeted_candidates
from silvergrace.kernels.quant.int8 import Boosts, Int8, boost_arguments, dot_shape, score_items
from silvergrace.kernels.runtime.backend import INTERPRETED, launch, surely, tl, triton
from silvergrace.kernels.select.bitmap import TILE_WORDS, clip_words, list_items
from silvergrace.kernels.select.counting import popcount
from silvergrace.kernels.select.keys import APART

_PROGRAMS, _LEAST_PROGRAMS = (2, 2) if INTERPRETED else (4096, 64)  # in all, and for each request
_ROWS = 256 if INTERPRETED else 32
_MOST_EXCLUDED = 1024  # every tile searches the list, so a longer one is cheaper to clear from a whole bitmap


class AdmissionArguments(NamedTuple):
    """An `Admission` as the arguments and constants that `_admitted` reads."""

    values: tuple[Tensor | int, ...]
    constants: dict[str, int]


def arguments_of(admission: Admission) -> AdmissionArguments:
    """Decides targeting for all items, as one such pass serves 32 requests. The rest waits until a tile is read."""
    programs, arrays, exclude = admission.programs, admission.arrays, admission.exclude
    excluded, word_total = exclude.size(1), arrays.planes.size(1)
    if surely(excluded > _MOST_EXCLUDED):
        within, stride, excluded = eligible_items(admission), word_total, 0
    elif (targeted := targeted_candidates(admission)) is not None:
        within, stride = targeted, word_total
    else:
        within, stride = arrays.planes, 0
    sources = within, stride, exclude.contiguous(), excluded, programs.contiguous(), programs.size(1)
    constants = {"HASHES": arrays.hashes, "STACK": stack_for(programs.size(1))}
    return AdmissionArguments((*sources, word_total, *filter_tensors(arrays)), constants)


def scan_tiles(
    progress: ScanProgress,
    admission: AdmissionArguments,
    items: Int8,
    queries: Int8,
    keys: Tensor,
    boosts: Boosts | None,
    sparse: bool,
) -> None:
    """Adds a key to `keys` [B, capacity] for each eligible item in the tiles, of which some may be `sparse`."""
    batch, most_tiles = progress.tiles.shape
    programs, words = _programs(batch, most_tiles), (SPARSE_WORDS if sparse else TILE_WORDS).value
    found = progress.starts.new_empty((batch, programs, words * 32))
    launch(_scan_kernel, programs, batch)(
        *items, *queries, *boost_arguments(boosts), admission.values, progress.tiles, progress.tile_counts, found, keys,
        progress.key_counts, most_tiles, keys.size(1),
        WORDS=words, ROWS=_ROWS, num_warps=1, **admission.constants, **dot_shape(items),
    )  # fmt: skip


def count_unread(progress: ScanProgress, admission: AdmissionArguments, least_items: Tensor) -> None:
    """Counts the eligible items of the unread lists, for the requests that have read fewer than `least_items` [B]."""
    batch, lists = progress.unread.shape
    launch(_count_lists_kernel, _programs(batch, lists), batch)(
        admission.values, progress.starts, progress.unread, progress.key_counts, least_items, lists,
        WORDS=SPARSE_WORDS.value, num_warps=1, **admission.constants,
    )  # fmt: skip


def _programs(batch: int, jobs: int) -> int:
    return min(jobs, max(_PROGRAMS // batch, _LEAST_PROGRAMS))


@triton.jit
def _admitted(
    admission: tl.tuple,
    b: tl.tensor,
    word: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
) -> tl.tensor:
    """The eligible items from `start` up to `end`, as the words of a bitmap."""
    within, stride, exclude, excluded, programs, width = admission[:6]
    index, word_total = admission[7:], admission[6]
    inside = word * 32 < end
    words = clip_words(tl.load(within + b * stride + word, inside, 0), word, start, end)
    limit = end
    while limit > start:  # each turn clears the greatest excluded position under the last
        greatest = tl.full((256,), -1, tl.int32)
        for first in range(0, excluded, 256):
            at = first + tl.arange(0, 256)
            position = tl.load(exclude + b * excluded + at, at < excluded, -1)
            greatest = tl.maximum(greatest, tl.where(position < limit, position, -1))
        limit = tl.max(greatest)
        words = tl.where(word == limit >> 5, words & ~(1 << (limit & 31)), words)
    return filter_words(programs + b * width, index, word_total, word, inside, words, HASHES, STACK)


@triton.jit
def _list_few(words: tl.tensor, word: tl.tensor, found: tl.tensor) -> None:
    """Does what `list_items` does, in as many turns as the fullest word has bits."""
    ones = popcount(words)
    place = found + (tl.cumsum(ones) - ones)
    for turn in range(tl.max(ones)):
        tl.store(place + turn, word * 32 + popcount(~words & (words - 1)), turn < ones)
        words &= words - 1


@triton.jit(do_not_specialize=["capacity"])
def _scan_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    query_codes: tl.tensor,
    query_scales: tl.tensor,
    boosts: tl.tensor,
    planes: tl.tensor,
    plane_stride: tl.tensor,
    admission: tl.tuple,
    tiles: tl.tensor,
    tile_counts: tl.tensor,
    found: tl.tensor,
    keys: tl.tensor,
    key_counts: tl.tensor,
    most_tiles: tl.tensor,
    capacity: tl.tensor,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    if boosts is not None:
        boosts += tl.load(planes + b).to(tl.int64) * plane_stride
    found += (b * tl.num_programs(0) + tl.program_id(0)) * WORDS * 32
    for tile in range(tl.program_id(0), tl.load(tile_counts + b), tl.num_programs(0)):
        bounds = tl.load(tiles + b * most_tiles + tile)
        start, end = bounds.to(tl.int32), (bounds >> 32).to(tl.int32)
        word = (start >> 5) + tl.arange(0, WORDS)
        words = _admitted(admission, b, word, start, end, HASHES, STACK)
        count = tl.sum(popcount(words))
        if count > 0:
            out = keys + b * capacity + tl.atomic_add(key_counts + b * APART, count, sem="relaxed")
            if WORDS > TILE_WORDS or count <= 4 * WORDS:
                _list_few(words, word, found)
            else:
                list_items(words, word, found)
            query, query_scale = query_codes + b * WIDTH * 4, tl.load(query_scales + b)
            tl.debug_barrier()
            coming = tl.load(found + tl.arange(0, ROWS), tl.arange(0, ROWS) < count, 0)
            for first in range(0, count, ROWS):
                at = first + tl.arange(0, ROWS)
                row, coming = coming, tl.load(found + at + ROWS, at + ROWS < count, 0)
                key = score_items(row, row, at < count, codes, scales, query, query_scale, boosts, WIDTH, CHUNK)
                tl.store(out + at, key, at < count)
            tl.debug_barrier()


@triton.jit
def _count_lists_kernel(
    admission: tl.tuple,
    starts: tl.tensor,
    unread: tl.tensor,
    key_counts: tl.tensor,
    least_items: tl.tensor,
    lists: tl.tensor,
    WORDS: tl.constexpr,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    if tl.load(key_counts + b * APART) < tl.load(least_items + b):
        for index in range(tl.program_id(0), lists, tl.num_programs(0)):
            if tl.load(unread + b * lists + index) > 0:
                start, end = tl.load(starts + index), tl.load(starts + index + 1)
                ones = tl.zeros((WORDS,), tl.int32)
                for first in range(start & -32, end, WORDS * 32):
                    word = (first >> 5) + tl.arange(0, WORDS)
                    piece_start, piece_end = tl.maximum(first, start), tl.minimum(first + WORDS * 32, end)
                    ones += popcount(_admitted(admission, b, word, piece_start, piece_end, HASHES, STACK))
                tl.store(unread + b * lists + index, tl.sum(ones))
