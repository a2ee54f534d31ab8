"""The filter of bloom.py for torch.export, which cannot follow a Python loop over instructions."""

import torch
from torch import Tensor

from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.kernels.eligibility.admission import FilterArrays
from silvergrace.kernels.select.bitmap import bit_values, pack_bits

_NONE = 2**31  # no request is left


def filtered_items(programs: Tensor, index: FilterArrays, bitmap: Tensor) -> Tensor:
    """The bits of `bitmap` [B, NW] that pass `programs`. One loop takes every instruction of every request in turn."""
    programs = torch.nn.functional.pad(programs, [0, layout.HEADER]).long()
    requests = torch.arange(programs.size(0), device=bitmap.device)
    # The first takes a turn even without a filter: a compiled loop of no turns returns memory that is then used again.
    filtered = torch.where((programs[:, 0] > 1) | (requests == 0), requests, _NONE)

    def unfinished(request: Tensor, at: Tensor, stack: Tensor, bitmap: Tensor) -> Tensor:
        return request < _NONE

    def step(request: Tensor, at: Tensor, stack: Tensor, bitmap: Tensor) -> tuple[Tensor, ...]:
        program, within = programs[request[None]][0], bitmap[request[None]][0]
        header = program[at + torch.arange(layout.HEADER, device=at.device)]
        idle, join, top = program[0] <= 1, header[layout.JOIN], stack[0]
        pops = idle | (header[layout.OP] == layout.POP)
        care = within & torch.where(join == layout.AND, top, torch.where(join == layout.OR, ~top, -1))
        verdicts, end = _test(program, header * ~pops, at, index, care)
        verdicts, end = torch.where(pops, top, verdicts), torch.where(pops, at + layout.POP_SIZE, end)
        stack = torch.where(pops, stack.roll(-1, 0), torch.where(join == layout.PUSH, stack.roll(1, 0), stack))
        top = torch.where(join == layout.AND, stack[0] & verdicts, stack[0] | verdicts)
        top = torch.where(join == layout.PUSH, verdicts, top)
        ended = end >= program[0]
        following = torch.where(filtered > request, filtered, _NONE).amin()
        return (
            torch.where(ended, following, request),
            torch.where(ended, 1, end),
            torch.cat([top[None], stack[1:]]),
            bitmap.index_put([request[None]], torch.where(ended & ~idle, within & top, within)[None]),
        )

    first, stack = filtered.amin(), bitmap.new_zeros([layout.STACK, bitmap.size(1)])
    return torch.while_loop(unfinished, step, (first, torch.ones_like(first), stack, bitmap))[3]


def _test(program: Tensor, header: Tensor, at: Tensor, index: FilterArrays, care: Tensor) -> tuple[Tensor, Tensor]:
    """The verdicts of the test at `at`, right where `care` is set, and the place of the next instruction."""
    places = torch.arange(program.size(0), device=at.device)
    exact = at + layout.HEADER
    signatures = exact + header[layout.EXACT]
    codes = signatures + header[layout.SIGNATURES] * index.hashes
    end = codes + header[layout.CODES]

    hits = _any(index.planes[program[(places >= exact) & (places < signatures)]])
    starts = places[(places >= signatures) & (places < codes) & ((places - signatures) % index.hashes == 0)]
    signed = index.planes[program[starts]]
    for turn in range(1, index.hashes):
        signed = signed & index.planes[program[starts + turn]]
    by_planes = header[layout.OP] == layout.PLANES
    maybe, settled = torch.where(by_planes, _any(signed), -1) & care & ~hits, by_planes & (end == codes)
    wanted = torch.where(places < codes, -_NONE, torch.where(places < end, program, _NONE))
    if index.has_points:
        is_circle, operands = header[layout.OP] == layout.CIRCLE, codes + torch.arange(4, device=at.device)
        inside = _in_circle(maybe * is_circle, index, header, program[operands.clamp(max=program.size(0) - 1)])
        maybe, settled = torch.where(is_circle, inside, maybe), settled | is_circle
    hits = hits | torch.where(settled, maybe, _settle(maybe * ~settled, index, header, wanted))
    known = header[layout.KNOWN, None]
    return torch.where(known < 0, hits, index.planes[known.clamp(min=0)][0] & ~hits), end


def _any(words: Tensor) -> Tensor:
    """The OR of `words` [any, NW], for which torch has no reduction."""
    return pack_bits(((words[:, None] & bit_values(words.device)[:, None]) != 0).any(0))


def _in_circle(maybe: Tensor, index: FilterArrays, header: Tensor, circle: Tensor) -> Tensor:
    """The bits of `maybe` whose points are in the circle."""
    values, busy = bit_values(maybe.device), maybe.nonzero()[:, 0]
    places, bits = ((maybe[busy][:, None] & values) != 0).nonzero().unbind(1)
    axes = header[layout.COLUMN] + torch.arange(3, device=maybe.device)
    gaps = index.cells[axes[:, None], bits, busy[places]].long() - circle[:3, None]
    inside = (gaps * gaps).sum(0) < circle[3] * circle[3]
    return torch.zeros_like(maybe).index_add(0, busy[places], values[bits] * inside)


def _settle(maybe: Tensor, index: FilterArrays, header: Tensor, wanted: Tensor) -> Tensor:
    """The bits of `maybe` whose cells match. `wanted` is sorted, and its last entry is above every code."""

    def matches(codes: Tensor) -> Tensor:
        listed = (wanted[torch.searchsorted(wanted, codes)] == codes) | (header[layout.CODES] == 0)
        return listed & (codes >= header[layout.LOW]) & (codes <= header[layout.HIGH])

    if index.cells.size(0) == 0:
        return torch.zeros_like(maybe)
    values, busy = bit_values(maybe.device), maybe.nonzero()[:, 0]
    places, bits = ((maybe[busy][:, None] & values) != 0).nonzero().unbind(1)
    words = busy[places]
    cells = index.cells[header[layout.COLUMN, None], bits, words].long()
    found = matches(cells).int()
    if index.list_codes.size(0) > 0:
        listed = (cells < -1).nonzero()[:, 0]
        stops = index.list_offsets[-1 - cells[listed]]
        lengths = stops - index.list_offsets[-2 - cells[listed]]
        owners = torch.repeat_interleave(lengths)
        entries = torch.arange(owners.size(0), device=maybe.device) + (stops - lengths.cumsum(0))[owners]
        found = found.index_add(0, listed[owners], matches(index.list_codes[entries].long()).int())
    return torch.zeros_like(maybe).index_add(0, words, values[bits] * (found > 0))
