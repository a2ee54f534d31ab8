"""Products in FP8 (E4M3), with a scale for each input row and for each output.

A language model's activations have outliers that no scale fixed at publish would suit, so each row finds its own.
Where the card has FP8, the kernel that makes a product's input rounds it as it stores it. Elsewhere `scaled_product`
rounds its input itself and multiplies in the input's type, which gives the same numbers more slowly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import blocks, has_tensor_cores, launch, power_of_two, tl, triton, use_triton


class Rows(NamedTuple):
    """The input of a product."""

    values: Tensor  # [rows, E]
    scales: Tensor | None  # float32 [rows, 1], if the values are FP8


def to_fp8(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` in the FP8 type of `like`, which TorchScript cannot name, and their scales [rows, 1]."""
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) * (1 / 448)
    return (x.float() * scales.reciprocal()).clamp(-448, 448).to(like.dtype), scales


def widened_product(x: Tensor, weights: Tensor) -> Tensor:
    """The product of `x` and the `weights` [outputs, inputs], in the type of `x`."""
    if x.dtype == weights.dtype or not x.is_cpu:
        return torch.mm(x, weights.to(x.dtype).t())
    # By small parts: the C allocator reuses few copies of a whole layer, and would come to hold the model twice.
    parts = weights.split(max(524_288 // weights.size(1), 1))
    return torch.cat([torch.mm(x, part.to(x.dtype).t()) for part in parts], 1)


def scaled_product(x: Rows, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """The product of `x` and the weights `codes` [outputs, inputs], whose `scales` are [1, outputs]."""
    if not torch.jit.is_scripting():
        if use_triton() and has_tensor_cores("fp8", codes.device):
            x = narrow_rows(x.values) if x.scales is None else x
            assert x.scales is not None
            return torch._scaled_mm(
                x.values, codes.t(), x.scales, scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
            )
    dtype = x.values.dtype
    values, row_scales = to_fp8(x.values, codes)
    product = widened_product(values.to(dtype), codes) * row_scales * scales
    return (product if bias is None else product + bias).to(dtype)


def empty_rows(like: Tensor, width: int, fp8: bool) -> Rows:
    """A kernel's result, for `store_rows`. `fp8` says that it feeds a `scaled_product`."""
    rows = like.size(0)
    if fp8 and has_tensor_cores("fp8", like.device):
        scales = like.new_empty((rows, 1), dtype=torch.float32)
        return Rows(like.new_empty((rows, width), dtype=torch.float8_e4m3fn), scales)
    return Rows(like.new_empty((rows, width)), None)


def row_tiles(block: int) -> dict[str, int]:
    """The launch options of a kernel that reads `block` columns of a few rows."""
    return {"BLOCK": block, "ROWS": max(2048 // block, 1), "num_warps": min(max(block // 1024, 4), 16)}


def narrow_rows(x: Tensor) -> Rows:
    """`to_fp8` in Triton, for a card that has FP8."""
    (rows, width), tiles = x.shape, row_tiles(power_of_two(x.size(1)))
    out = empty_rows(x, width, True)
    launch(_narrow_kernel, blocks(rows, tiles["ROWS"]))(x.contiguous(), *out, rows, WIDTH=width, **tiles)
    return out


@triton.jit
def store_rows(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Stores float32 `values`. With `scales` they must be whole rows, with 0 past the width."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12)[:, None] * (1 / 448)
        tl.store(scales + row, scale, row < rows)
        values *= tl.div_rn(1.0, scale)  # as `to_fp8` has it: `/` is approximate, and would round some ties otherwise
    tl.store(out + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _narrow_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0).to(tl.float32)
    store_rows(values, out, scales, row, column, rows, WIDTH)
