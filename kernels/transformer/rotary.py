"""Rotary positions, and the norm that some models give each head's query and key before them."""

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import INTERPRETED, blocks, launch, power_of_two, tl, triton, use_triton


def turns_at(positions: Tensor, frequencies: Tensor, length: float) -> Tensor:
    """For `positions` [B, any], the cosines and then the sines [B, any, head], times `length`, for all layers."""
    angles = positions[:, :, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], 2) * length


def rotate(qkv: Tensor, heads: int, turns: Tensor, gains: Tensor | None, epsilon: float) -> None:
    """Turns the queries and keys of `qkv` [B, M, H + 2 groups, head] in place, by `turns` [B, M or 1, head].

    With `gains` [2, head], for the queries and the keys, each head is first normalised.
    """
    batch, count, all_heads, head = qkv.shape
    turned, half = (all_heads + heads) // 2, head // 2
    if not torch.jit.is_scripting():
        if use_triton():
            assert qkv.is_contiguous()
            block, pairs = power_of_two(half), batch * count * turned
            together = max((16384 if INTERPRETED else 1024) // block, 1)
            launch(_rotate_kernel, blocks(pairs, together))(
                qkv, turns, gains, pairs, count // turns.size(1), epsilon,
                HEADS=heads, TURNED=turned, STRIDE=all_heads * head, HALF=half, BLOCK=block, PAIRS=together,
            )  # fmt: skip
            return
    x = qkv[:, :, :turned].float()
    if gains is not None:
        by_head = torch.cat([gains[:1].expand(heads, -1), gains[1:].expand(turned - heads, -1)])
        x = x * (x.square().mean(3, keepdim=True) + epsilon).rsqrt() * by_head
    low, high, cosines, sines = x[..., :half], x[..., half:], turns[:, :, None, :half], turns[:, :, None, half:]
    qkv[:, :, :turned] = torch.cat([low * cosines - high * sines, high * cosines + low * sines], 3).to(qkv.dtype)


@triton.jit(do_not_specialize=["pairs", "sharing"])
def _rotate_kernel(
    qkv: tl.tensor,
    turns: tl.tensor,
    gains: tl.tensor,
    pairs: tl.tensor,
    sharing: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    TURNED: tl.constexpr,
    STRIDE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Turns some (row, head) pairs. `sharing` rows in a run have one position."""
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[:, None]
    row, head, column = pair // TURNED, pair % TURNED, tl.arange(0, BLOCK)[None, :]
    mask = (pair < pairs) & (column < HALF)
    at, turn = qkv + row.to(tl.int64) * STRIDE + head * 2 * HALF + column, turns + row // sharing * 2 * HALF + column
    low, high = tl.load(at, mask, 0).to(tl.float32), tl.load(at + HALF, mask, 0).to(tl.float32)
    cosines, sines = tl.load(turn, mask, 0), tl.load(turn + HALF, mask, 0)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        gain = gains + tl.where(head < HEADS, 0, 2 * HALF) + column
        low, high = low * scale * tl.load(gain, mask, 0), high * scale * tl.load(gain + HALF, mask, 0)
    tl.store(at, low * cosines - high * sines, mask)
    tl.store(at + HALF, high * cosines + low * sines, mask)
