"""Runs compiled filters over the Bloom index, exactly: a Bloom hit is a "maybe" until the item's cell settles it."""

import torch
from torch import Tensor

from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.kernels.eligibility import bloom_traced
from silvergrace.kernels.eligibility.admission import FilterArrays
from silvergrace.kernels.eligibility.bloom_triton import filter_tensors, filter_words, stack_for
from silvergrace.kernels.runtime.backend import blocks, exporting, launch, surely, tl, triton, use_triton
from silvergrace.kernels.select.bitmap import bit_values, pack_bits

_BLOCK = 256
_PROGRAMS = 8192  # about two waves of one-warp programs; more would only make requests without a filter cost


def filtered_items(programs: Tensor, index: FilterArrays, within: Tensor | None = None) -> Tensor:
    """The bitmap [B, NW] of the live items that pass each of `programs` (int32 [B, any], padded with -1).

    `within`, a contiguous bitmap of live items, may be overwritten. Only its items are settled. The reference also
    takes items that are not live, which is how a listing finds paused ones.
    """
    requests, word_total = programs.size(0), index.planes.size(1)
    if not torch.jit.is_scripting():
        if use_triton():
            bitmap = index.planes.new_empty(requests, word_total) if within is None else within
            if within is None or not surely(programs.size(1) <= 1):
                stripes = min(blocks(word_total, _BLOCK), blocks(_PROGRAMS, requests))
                launch(_filtered_items_kernel, requests, stripes)(
                    bitmap, programs.contiguous(), filter_tensors(index), word_total, programs.size(1),
                    NARROW=within is not None, HASHES=index.hashes, STACK=stack_for(programs.size(1)), BLOCK=_BLOCK,
                    num_warps=1,
                )  # fmt: skip
            return bitmap
    bitmap = index.planes[:1].repeat(requests, 1) if within is None else within
    if not torch.jit.is_scripting():
        if exporting():
            return bloom_traced.filtered_items(programs, index, bitmap)
    lengths: list[int] = programs[:, 0].long().tolist()
    for request, length in enumerate(lengths):
        if length > 1:
            bitmap[request].bitwise_and_(_run(programs[request, :length], index, bitmap[request]))
    return bitmap


def _matches(codes: Tensor, low: int, high: int, wanted: Tensor) -> Tensor:
    if wanted.size(0) == 0:
        return (codes >= low) & (codes <= high)
    return wanted[torch.searchsorted(wanted, codes).clamp(max=wanted.size(0) - 1)] == codes


def _settle(maybe: Tensor, index: FilterArrays, header: list[int], wanted: Tensor) -> Tensor:
    """The bits of `maybe` whose cells match."""
    low, high = header[layout.LOW], header[layout.HIGH]
    words = maybe.nonzero()[:, 0]
    asked = (maybe[words] & bit_values(maybe.device)[:, None]) != 0
    cells = index.cells[header[layout.COLUMN]].index_select(1, words)[asked]
    found = _matches(cells, low, high, wanted)
    listed = (cells < -1).nonzero()[:, 0]
    if listed.size(0) > 0:
        lists = -2 - cells[listed].long()
        stops = index.list_offsets[lists + 1]
        lengths = stops - index.list_offsets[lists]
        owners = torch.repeat_interleave(lengths)
        entries = torch.arange(owners.size(0), device=maybe.device) + (stops - lengths.cumsum(0))[owners]
        found.index_fill_(0, listed[owners[_matches(index.list_codes[entries], low, high, wanted)]], True)
    return torch.zeros_like(maybe).index_copy_(0, words, pack_bits(asked.masked_scatter(asked, found)))


def _plane(index: FilterArrays, plane: int, care: Tensor) -> Tensor:
    return care if plane == 0 else index.planes[plane]  # in a program, plane 0 stands for every item


def _test(program: Tensor, code: list[int], at: int, index: FilterArrays, care: Tensor) -> tuple[Tensor, int]:
    """The verdicts of the test at `at`, right where `care` is set, and the place of the next instruction."""
    header = code[at : at + layout.HEADER]
    exact = at + layout.HEADER
    signatures = exact + header[layout.EXACT]
    codes = signatures + header[layout.SIGNATURES] * index.hashes
    end = codes + header[layout.CODES]
    if header[layout.OP] == layout.INTERVAL or header[layout.OP] == layout.CIRCLE:
        column = header[layout.COLUMN]
        found = (index.cells[column] >= header[layout.LOW]) & (index.cells[column] <= header[layout.HIGH])
        if header[layout.OP] == layout.CIRCLE:
            gaps = (
                index.cells[column : column + 3].flatten(1)[:, found.flatten()].long() - program[codes : end - 1, None]
            )
            found = found.masked_scatter(found, (gaps * gaps).sum(0) < code[end - 1] * code[end - 1])
        hits = pack_bits(found)
    elif header[layout.OP] == layout.SEARCH:
        hits = _settle(care, index, header, program[codes:end])
    else:
        hits, maybe = torch.zeros_like(care), torch.zeros_like(care)
        for plane in code[exact:signatures]:
            hits |= _plane(index, plane, care)
        for start in range(signatures, codes, index.hashes):
            signed = index.planes[code[start]]
            for plane in code[start + 1 : start + index.hashes]:
                signed = signed & index.planes[plane]
            maybe |= signed
        hits |= _settle(maybe & care & ~hits, index, header, program[codes:end]) if end > codes else maybe
    return (hits if header[layout.KNOWN] < 0 else _plane(index, header[layout.KNOWN], care) & ~hits), end


def _run(program: Tensor, index: FilterArrays, within: Tensor) -> Tensor:
    code: list[int] = program.long().tolist()
    stack: list[Tensor] = []
    at = 1
    while at < len(code):
        join = code[at + layout.JOIN]
        if code[at + layout.OP] == layout.POP:
            verdicts, at = stack.pop(), at + layout.POP_SIZE
        else:
            care = within if join == layout.PUSH else within & (stack[-1] if join == layout.AND else ~stack[-1])
            verdicts, at = _test(program, code, at, index, care)
        if join == layout.AND:
            verdicts = stack.pop() & verdicts
        elif join == layout.OR:
            verdicts = stack.pop() | verdicts
        stack.append(verdicts)
    return stack.pop()


@triton.jit(do_not_specialize=["width"])
def _filtered_items_kernel(
    bitmap: tl.tensor,
    programs: tl.tensor,
    index: tl.tuple,
    word_total: tl.tensor,
    width: tl.tensor,
    NARROW: tl.constexpr,
    HASHES: tl.constexpr,
    STACK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Requests vary fastest in the grid, so those that read the same planes find them in the cache.
    request = tl.program_id(0).to(tl.int64)
    program = programs + request * width
    row = bitmap + request * word_total
    stop = word_total
    if NARROW:
        source = row
        stop = tl.where(tl.load(program) > 1, word_total, 0)
    else:
        source = index[0]
    for block in range(tl.program_id(1), (stop + BLOCK - 1) // BLOCK, tl.num_programs(1)):
        words = block * BLOCK + tl.arange(0, BLOCK)
        inside = words < word_total
        within = tl.load(source + words, inside, other=0)
        passed = filter_words(program, index, word_total, words, inside, within, HASHES, STACK)
        tl.store(row + words, passed, inside)
