"""The logits of one level's codes, and the log-sum-exp of the rest of a vocabulary, whose logits are never stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, fits_shared_memory, launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.transformer.scaled_rows import widened_product


class Tiles(NamedTuple):
    """How the Triton kernel divides its work."""

    rows: int
    tokens: int
    depth: int
    stages: int


def code_logits(x: Tensor, weights: Tensor, tokens: Tensor, codes: Tensor) -> Tensor:
    """The float32 logits [rows, V + 1] of `x` [rows, E] by the head `weights` [vocabulary, E].

    Column c is that of `tokens[c]`, and the last stands for all the others. `codes` [vocabulary] is each token's
    column, or -1.
    """
    if not torch.jit.is_scripting():
        if use_triton() and x.dtype == weights.dtype:
            return _code_logits_triton(x.contiguous(), weights, tokens.size(0), codes)
    sums: list[Tensor] = []
    for first in range(0, weights.size(0), 8192):
        logits = widened_product(x, weights[first : first + 8192]).float()
        sums.append(logits.masked_fill(codes[first : first + 8192] >= 0, -1e30).logsumexp(1))
    chosen = widened_product(x, weights[tokens]).float()
    return torch.cat([chosen, torch.stack(sums, 1).logsumexp(1, keepdim=True)], 1)


def choose_tiles(x: Tensor) -> Tiles:
    """The fastest tiles that fit the card. With few rows, the time is that of reading the weights."""
    if x.dtype == torch.float32:
        return Tiles(16 if x.size(0) <= 16 else 64, 64, 32, 2)
    if x.size(0) <= 64:
        return Tiles(16 if x.size(0) <= 16 else 64, 128, 64, 4)
    large = x.size(1) >= 512 and fits_shared_memory(4 * 2 * 64 * (128 + 256), x.device)
    return Tiles(128, 256, 64, 4) if large else Tiles(64, 128, 64, 3)


def _code_logits_triton(x: Tensor, weights: Tensor, count: int, codes: Tensor) -> Tensor:
    (rows, width), size, tiles = x.shape, weights.size(0), choose_tiles(x)
    across = blocks(size, tiles.tokens)
    out, sums = x.new_empty((rows, count + 1), dtype=torch.float32), x.new_empty((rows, across), dtype=torch.float32)
    # Programs that run together read the same weights, which so come from memory once.
    launch(_code_logits_kernel, blocks(rows, tiles.rows), across)(
        x, weights, codes, out, sums, rows, size, count + 1, WIDTH=width, ROWS=tiles.rows, TOKENS=tiles.tokens,
        DEPTH=tiles.depth, num_warps=8 if tiles.rows == 128 else 4, num_stages=tiles.stages,
    )  # fmt: skip
    launch(_rest_kernel, rows)(sums, out, across, count + 1, BLOCK=power_of_two(across, 32))
    return out


@triton.jit(do_not_specialize=["rows", "size", "columns"])
def _code_logits_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    codes: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiplies one tile, and stores its codes' logits and the log-sum-exp of its others."""
    PRECISION: tl.constexpr = "tf32x3" if x.dtype.element_ty == tl.float32 else "tf32"
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    depth = tl.arange(0, DEPTH)[None, :]
    left = x + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * WIDTH + depth
    right = weights + tl.minimum(token, size - 1).to(tl.int64)[:, None] * WIDTH + depth
    logits = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            inputs, part = tl.load(left + first), tl.load(right + first)
        else:
            inside = depth < WIDTH - first
            inputs, part = tl.load(left + first, inside, 0), tl.load(right + first, inside, 0)
        logits = tl.dot(inputs, tl.trans(part), logits, input_precision=PRECISION)
    code = tl.load(codes + token, token < size, -2)
    others = tl.where((code == -1)[None, :], logits, -1e30)
    peak = tl.max(others, 1)
    total = tl.sum(tl.exp(others - peak[:, None]), 1)
    tl.store(sums + row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1), peak + tl.log(total), row < rows)
    if tl.max(code) >= 0:  # in few tiles, as a model's added tokens lie together
        out += tl.program_id(0).to(tl.int64) * ROWS * columns
        # Transposed, as Triton gives a warp the first dimension where it sees no order, and codes mostly follow on.
        at = code[:, None] + tl.arange(0, ROWS)[None, :] * columns
        tl.store(out + at, tl.trans(logits), (code >= 0)[:, None] & (row < rows)[None, :])


@triton.jit(do_not_specialize=["across", "columns"])
def _rest_kernel(sums: tl.tensor, out: tl.tensor, across: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    parts = tl.load(sums + row * across + at, at < across, -1e30)
    peak = tl.max(parts)
    tl.store(out + row * columns + columns - 1, peak + tl.log(tl.sum(tl.exp(parts - peak))))
