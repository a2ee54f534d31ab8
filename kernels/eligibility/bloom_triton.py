"""The filter of bloom.py in Triton, as device functions that any kernel can call on the words it reads."""

from torch import Tensor

from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.kernels.eligibility.admission import FilterArrays
from silvergrace.kernels.runtime.backend import surely, tl, triton

_PLANES, _INTERVAL, _POP = tl.constexpr(layout.PLANES), tl.constexpr(layout.INTERVAL), tl.constexpr(layout.POP)
_PUSH, _AND, _OR = tl.constexpr(layout.PUSH), tl.constexpr(layout.AND), tl.constexpr(layout.OR)
_OP, _JOIN, _KNOWN = tl.constexpr(layout.OP), tl.constexpr(layout.JOIN), tl.constexpr(layout.KNOWN)
_COLUMN, _LOW, _HIGH = tl.constexpr(layout.COLUMN), tl.constexpr(layout.LOW), tl.constexpr(layout.HIGH)
_EXACT, _SIGNATURES, _CODES = tl.constexpr(layout.EXACT), tl.constexpr(layout.SIGNATURES), tl.constexpr(layout.CODES)
_HEADER, _POP_SIZE = tl.constexpr(layout.HEADER), tl.constexpr(layout.POP_SIZE)
_CIRCLE = tl.constexpr(layout.CIRCLE)
_SHALLOW = 4


def filter_tensors(index: FilterArrays) -> tuple[Tensor, ...]:
    """The `index` of `filter_words`. With points it has the cells twice, as a kernel knows a tuple's length."""
    return (*index[:4], index.cells) if index.has_points else index[:4]


def stack_for(width: int) -> int:
    """The STACK for programs of this width. It takes most of the registers, and a short program cannot fill it."""
    return _SHALLOW if surely(width <= layout.HEADER * 2 ** (_SHALLOW + 1)) else layout.STACK


@triton.jit
def _matches(codes: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether each code is from `low` to `high` and, if there are any, among the `count` sorted codes at `wanted`."""
    found = (low <= codes) & (codes <= high)
    if count > 1:  # a single code is both bounds
        at = codes * 0
        span = count
        while span > 1:
            half = span >> 1
            at = tl.where(tl.load(wanted + at + half) <= codes, at + half, at)
            span -= half
        found &= tl.load(wanted + at) == codes
    return found


@triton.jit
def _settle(
    maybe: tl.tensor,
    column: tl.tensor,
    list_offsets: tl.tensor,
    list_codes: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """The bits of `maybe` whose cells match. Each turn reads one cell for each word that still has a bit."""
    hits = maybe * 0
    busy = tl.max((maybe != 0).to(tl.int32))
    while busy > 0:
        bit = maybe & -maybe
        # A power of two has its place in the exponent of its float.
        place = ((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
        cell = tl.load(column + place * stride + words, bit != 0, other=-1)
        hits |= tl.where(_matches(cell, low, high, wanted, count), bit, 0)
        maybe ^= bit
        state = tl.max(tl.where(cell < -1, 2, (maybe != 0).to(tl.int32)))  # one reduction answers both questions
        if state == 2:
            start = tl.load(list_offsets - 2 - cell, cell < -1, other=0)
            length = (tl.load(list_offsets - 1 - cell, cell < -1, other=0) - start).to(tl.int32)
            for entry in range(tl.max(length)):
                code = tl.load(list_codes + start + entry, entry < length, other=-1)
                hits |= tl.where(_matches(code, low, high, wanted, count), bit, 0)
        busy = state
    return hits


@triton.jit
def _between(
    care: tl.tensor,
    column: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    inside: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> tl.tensor:
    """Which cells are from `low` to `high`: coalesced reads, four in flight."""
    hits = care * 0
    for first in range(0, 32, 4):
        for step in tl.static_range(4):
            cell = tl.load(column + (first + step) * stride + words, inside, other=-1)
            hits |= ((low <= cell) & (cell <= high)).to(tl.int32) << (first + step)
    return hits


@triton.jit
def _in_circle(
    maybe: tl.tensor, column: tl.tensor, stride: tl.tensor, words: tl.tensor, circle: tl.tensor
) -> tl.tensor:
    """The bits of `maybe` whose points are in the circle. Each turn reads one for each word that still has a bit."""
    hits = maybe * 0
    radius = tl.load(circle + 3).to(tl.int64)
    while tl.max((maybe != 0).to(tl.int32)) > 0:
        bit = maybe & -maybe
        place = ((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
        room = tl.zeros_like(maybe).to(tl.int64) + radius * radius
        for axis in tl.static_range(3):
            cell = tl.load(column + (32 * axis + place) * stride + words, bit != 0, other=0)
            gap = (cell - tl.load(circle + axis)).to(tl.int64)
            room -= gap * gap
        hits |= tl.where(room > 0, bit, 0)
        maybe ^= bit
    return hits


@triton.jit
def _test(
    header: tl.tensor,
    index: tl.tuple,
    stride: tl.tensor,
    words: tl.tensor,
    inside: tl.tensor,
    care: tl.tensor,
    HASHES: tl.constexpr,
) -> tl.tuple:
    """The verdicts of one test, right where `care` is set, and its size."""
    planes, cells, list_offsets, list_codes = index[:4]
    op, known = tl.load(header + _OP), tl.load(header + _KNOWN)
    exact, signatures, count = tl.load(header + _EXACT), tl.load(header + _SIGNATURES), tl.load(header + _CODES)
    low, high = tl.load(header + _LOW), tl.load(header + _HIGH)
    column = cells + tl.load(header + _COLUMN) * 32 * stride
    operands = header + _HEADER
    hits = care * 0
    spans = op == _INTERVAL
    if len(index) > 4:
        spans |= op == _CIRCLE
    if spans:
        hits = _between(care, column, stride, words, inside, low, high)
        if len(index) > 4:
            if op == _CIRCLE:
                hits = _in_circle(hits & care, column, stride, words, operands)
    else:
        for i in range(exact):
            hits |= tl.load(planes + tl.load(operands + i) * stride + words, inside, other=0)
        maybe = tl.where(op == _PLANES, care * 0, care)
        for i in range(signatures):
            signed = care
            for j in tl.static_range(HASHES):
                plane = tl.load(operands + exact + i * HASHES + j)
                signed &= tl.load(planes + plane * stride + words, inside, other=0)
            maybe |= signed
        if (op != _PLANES) | (count > 0):
            wanted = operands + exact + signatures * HASHES
            maybe = _settle(maybe & ~hits, column, list_offsets, list_codes, stride, words, low, high, wanted, count)
        hits |= maybe
    if known >= 0:
        hits = tl.load(planes + known * stride + words, inside, other=0) & ~hits
    return hits, _HEADER + exact + signatures * HASHES + count


@triton.jit
def filter_words(
    program: tl.tensor,
    index: tl.tuple,
    word_total: tl.tensor,
    words: tl.tensor,
    inside: tl.tensor,
    within: tl.tensor,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
) -> tl.tensor:
    """The bits of `within` that pass `program`, at any vector of word indices. `within` is 0 where not `inside`.

    `index` is from `filter_tensors`. Settling reduces over the vector, so it is fastest in one warp.
    """
    stride = tl.cast(word_total, tl.int64)
    top = within
    below: tl.tuple = ()
    for _ in tl.static_range(STACK - 1):
        # Each slot needs a value of its own: Triton carries round a loop only what one turn is seen to replace.
        below = below + (tl.zeros_like(within),)
    length = tl.load(program)
    at = 1
    while at < length:
        join = tl.load(program + at + _JOIN)
        if tl.load(program + at + _OP) == _POP:
            verdicts = top
            top = below[0]
            below = below[1:] + (within,)
            at += _POP_SIZE
        else:
            if join == _PUSH:
                below = (top,) + below[: STACK - 2]
            care = within & tl.where(join == _AND, top, tl.where(join == _OR, ~top, -1))
            verdicts, size = _test(program + at, index, stride, words, inside, care, HASHES)
            at += size
        top = tl.where(join == _AND, top & verdicts, tl.where(join == _OR, top | verdicts, verdicts))
    return top & within
