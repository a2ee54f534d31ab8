"""Bitmaps over items: item i is bit i & 31 of int32 word i >> 5, and spare bits are 0.

An array with one entry for each item is *striped* as [32, NW], item i at [i & 31, i >> 5], so that neighbouring threads
build neighbouring words from neighbouring addresses.
"""

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, launch, tl, triton, use_triton
from silvergrace.kernels.select.counting import popcount

TILE_WORDS = tl.constexpr(32)  # of a bitmap, read at once
_BLOCK = 128
_GATHERED_WORDS = 32


def word_count(items: int) -> int:
    """The words NW of a bitmap. They leave a spare bit for position N, and make rows start on cache lines."""
    return (items // 1024 + 1) * 32


def bit_values(device: torch.device) -> Tensor:
    """The 32 bits of an int32: 1, 2, 4, ... and the sign bit."""
    shifts = torch.arange(32, dtype=torch.int32, device=device)
    return torch.bitwise_left_shift(torch.ones_like(shifts), shifts)


def pack_bits(flags: Tensor) -> Tensor:
    """Packs bool [at most 32, n] into int32 [n], with row j in bit j."""
    return (flags * bit_values(flags.device)[: flags.size(0), None]).sum(0, dtype=torch.int32)


def transpose_bits(words: Tensor) -> Tensor:
    """Transposes the bits of int32 [32, n]: bit j of row b of the result is bit b of row j."""
    mask = 0xFFFF
    for distance in [16, 8, 4, 2, 1]:
        pairs = words.reshape(16 // distance, 2, -1)
        low, high = pairs[:, 0], pairs[:, 1]
        moved = (low >> distance).bitwise_xor_(high).bitwise_and_(mask)
        # Not in place, as an export's compiler would then work every earlier stage out again for each later one.
        words = torch.stack([(moved << distance).bitwise_xor_(low), moved.bitwise_xor_(high)], 1).view(words.shape)
        mask = (mask ^ (mask << (distance // 2))) & 0x7FFFFFFF
    return words


def clear_bits(bitmap: Tensor, positions: Tensor) -> None:
    """Clears `positions` (int32 [B, any], -1 for none, repeats allowed) in `bitmap` (contiguous [B, NW])."""
    if not torch.jit.is_scripting():
        if use_triton():
            requests, width = positions.shape
            launch(_clear_bits_kernel, requests, blocks(width, _BLOCK))(
                bitmap, positions.contiguous(), bitmap.size(1), width, BLOCK=_BLOCK
            )
            return
    ordered = positions.long().sort(1)[0]
    once = (ordered >= 0) & (ordered != torch.nn.functional.pad(ordered, [1, 0], value=-1.0)[:, :-1])
    words = ordered.clamp(min=0) >> 5
    held = bitmap.gather(1, words) & bit_values(bitmap.device)[ordered & 31]
    bitmap.scatter_add_(1, words, -held * once)


def gather_bits(bitmap: Tensor, items: Tensor) -> Tensor:
    """The bitmap [B, words] whose bit p is bit `items[p]` of `bitmap`. `items` is int32 [32 * words]."""
    batch, words = bitmap.size(0), items.size(0) // 32
    if not torch.jit.is_scripting():
        if use_triton():
            gathered = bitmap.new_empty((batch, words))
            launch(_gather_bits_kernel, blocks(words, _GATHERED_WORDS), batch)(
                bitmap, items, gathered, bitmap.stride(0), words, BLOCK=_GATHERED_WORDS
            )
            return gathered
    flags = bitmap.index_select(1, items >> 5).bitwise_right_shift_(items & 31).bitwise_and_(1)
    return flags.view(batch, words, 32).mul_(bit_values(bitmap.device)).sum(2, dtype=torch.int32)


@triton.jit
def clip_words(words: tl.tensor, word: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Clears the bits of items outside [start, end). `word` gives each word's index."""
    words = tl.where(word == start >> 5, words & (-1 << (start & 31)), words)
    words = tl.where(word == end >> 5, words & ~(-1 << (end & 31)), words)
    return tl.where(word > end >> 5, 0, words)


@triton.jit
def list_items(words: tl.tensor, word: tl.tensor, found: tl.tensor) -> None:
    """Writes the positions of the set bits to `found`, in order."""
    ones = popcount(words)
    bit = tl.arange(0, 32)[None, :]
    place = (tl.cumsum(ones) - ones)[:, None] + popcount(words[:, None] & ~(-1 << bit))
    tl.store(found + place, word[:, None] * 32 + bit, ((words[:, None] >> bit) & 1) != 0)


@triton.jit(do_not_specialize=["width"])
def _clear_bits_kernel(
    bitmap: tl.tensor, positions: tl.tensor, word_total: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    request = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + request * width + columns, columns < width, other=-1)
    word = bitmap + request * word_total + (position >> 5)
    tl.atomic_and(word, ~(1 << (position & 31)), position >= 0, sem="relaxed")


@triton.jit
def _gather_bits_kernel(
    bitmap: tl.tensor, items: tl.tensor, gathered: tl.tensor, stride: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    request = tl.program_id(1).to(tl.int64)
    word, bit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)[None, :]
    item = tl.load(items + word[:, None] * 32 + bit, word[:, None] < words, other=0)
    flags = (tl.load(bitmap + request * stride + (item >> 5)) >> (item & 31)) & 1
    tl.store(gathered + request * words + word, tl.sum(flags << bit, 1), word < words)
