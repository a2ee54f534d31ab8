"""The filter of bloom.py in numba, for one block of words at a time.

An `index` is a `FilterArrays` with each NW split into [blocks, BLOCK], or into [NW, 1] to test single words.
"""

import numpy as np

from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.kernels.runtime.numba_compiler import Arrays, inlined, trailing_zeros

BLOCK = 32  # words; a bitmap is a whole number of blocks
SCRATCH = layout.STACK + 4  # blocks: the stack, one test's verdicts, and the three below
_CARE, _MAYBE, _SIGNED = SCRATCH - 3, SCRATCH - 2, SCRATCH - 1


@inlined
def lower_bound(values: np.ndarray, value: int) -> int:
    """How many of the sorted `values` are less."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@inlined
def copy_words(target: np.ndarray, source: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] = source[at]


@inlined
def and_words(target: np.ndarray, source: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] &= source[at]


@inlined
def _or_words(target: np.ndarray, source: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] |= source[at]


@inlined
def _matches(code: int, header: np.ndarray, wanted: np.ndarray) -> bool:
    if code < header[layout.LOW] or code > header[layout.HIGH]:
        return False
    return len(wanted) == 0 or wanted[min(lower_bound(wanted, code), len(wanted) - 1)] == code


@inlined
def _cell_matches(index: Arrays, cell: int, header: np.ndarray, wanted: np.ndarray) -> bool:
    if cell >= -1:
        return _matches(cell, header, wanted)
    at, end = index.list_offsets[-2 - cell], index.list_offsets[-1 - cell]
    while at < end and not _matches(index.list_codes[at], header, wanted):
        at += 1
    return at < end


@inlined
def _keep_in_circle(index: Arrays, column: int, block: int, circle: np.ndarray, hits: np.ndarray) -> None:
    for at in range(len(hits)):
        unsettled = hits[at] & 0xFFFFFFFF
        while unsettled:
            bit, room = trailing_zeros(unsettled), np.int64(circle[3]) * circle[3]
            for axis in range(3):
                gap = np.int64(index.cells[column + axis, bit, block, at]) - circle[axis]
                room -= gap * gap
            hits[at] &= ~((room <= 0) << bit)
            unsettled &= unsettled - 1


@inlined
def _test(index: Arrays, header: np.ndarray, block: int, hits: np.ndarray, scratch: np.ndarray) -> int:
    """Writes the verdicts of the test that `header` starts with, right where the care is set. Returns its size."""
    care, maybe, signed = scratch[_CARE], scratch[_MAYBE], scratch[_SIGNED]
    op, column = header[layout.OP], header[layout.COLUMN]
    signatures = layout.HEADER + header[layout.EXACT]
    codes = signatures + header[layout.SIGNATURES] * index.hashes
    wanted = header[codes : codes + header[layout.CODES]]
    for at in range(len(hits)):
        hits[at] = 0
        maybe[at] = care[at] if op == layout.SEARCH else 0
    if op == layout.INTERVAL or op == layout.CIRCLE:
        low, high = header[layout.LOW], header[layout.HIGH]
        for bit in range(32):
            if len(hits) > 1 or (care[0] >> bit) & 1:  # each stripe would cost a lone word a cache miss
                cells = index.cells[column, bit, block]
                for at in range(len(hits)):
                    hits[at] |= ((low <= cells[at]) & (cells[at] <= high)) << bit
    for operand in range(layout.HEADER, signatures):
        _or_words(hits, index.planes[header[operand], block])
    for signature in range(signatures, codes, index.hashes):
        copy_words(signed, care)
        for operand in range(signature, signature + index.hashes):
            and_words(signed, index.planes[header[operand], block])
        _or_words(maybe if len(wanted) > 0 else hits, signed)
    if op == layout.CIRCLE:
        _keep_in_circle(index, column, block, wanted, hits)
    elif op == layout.SEARCH or len(wanted) > 0:
        for at in range(len(hits)):
            unsettled = maybe[at] & ~hits[at] & 0xFFFFFFFF
            while unsettled:
                bit = trailing_zeros(unsettled)
                hits[at] |= _cell_matches(index, index.cells[column, bit, block, at], header, wanted) << bit
                unsettled &= unsettled - 1
    if header[layout.KNOWN] >= 0:
        known = index.planes[header[layout.KNOWN], block]
        for at in range(len(hits)):
            hits[at] = known[at] & ~hits[at]
    return codes + len(wanted)


@inlined
def filter_block(index: Arrays, program: np.ndarray, block: int, words: np.ndarray, scratch: np.ndarray) -> None:
    """Narrows one block's `words` to the items that pass. `scratch` is int32 [SCRATCH, BLOCK]."""
    care, depth, place = scratch[_CARE], 0, 1
    while place < program[0]:
        join = program[place + layout.JOIN]
        if program[place + layout.OP] == layout.POP:
            depth -= 1
            place += layout.POP_SIZE
        else:
            top = words if join == layout.PUSH else scratch[depth - 1]
            flip = -1 if join == layout.OR else 0
            for at in range(len(words)):
                care[at] = words[at] & (top[at] ^ flip)
            place += _test(index, program[place:], block, scratch[depth], scratch)
        if join == layout.PUSH:
            depth += 1
        elif join == layout.AND:
            and_words(scratch[depth - 1], scratch[depth])
        else:
            _or_words(scratch[depth - 1], scratch[depth])
    if depth > 0:
        and_words(words, scratch[0])
