"""The activation of a feed-forward layer, and its gate."""

import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.kernels.quant.rms_norm import from_the_end
from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.transformer.scaled_rows import Rows, empty_rows, row_tiles, store_rows


def activate(x: Tensor, kind: str, gated: bool, fp8: bool) -> Rows:
    """The "relu", "silu", "gelu" or "gelu_tanh" of `x` [rows, any]. If `gated`, of its first half, times its second.

    `fp8` is as for `empty_rows`.
    """
    width = x.size(1) // 2 if gated else x.size(1)
    if not torch.jit.is_scripting():
        if use_triton():
            return _activate_triton(x.contiguous(), width, kind, gated, fp8)
    first = x[:, :width]
    if kind == "relu":
        active = first.relu()
    elif kind == "silu":
        active = F.silu(first)
    else:
        active = F.gelu(first, approximate="none" if kind == "gelu" else "tanh")
    return Rows(active * x[:, width:] if gated else active, None)


def _activate_triton(x: Tensor, width: int, kind: str, gated: bool, fp8: bool) -> Rows:
    out = empty_rows(x, width, fp8)
    tiles = row_tiles(min(power_of_two(width), 2048) if out.scales is None else power_of_two(width))
    launch(_activation_kernel, blocks(x.size(0), tiles["ROWS"]) * blocks(width, tiles["BLOCK"]))(
        x, *out, x.size(0), KIND=kind, GATED=gated, WIDTH=width, **tiles
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _activation_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (from_the_end() // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = from_the_end() % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, at = (row < rows) & (column < WIDTH), x + row * (2 * WIDTH if GATED else WIDTH) + column
    values = tl.load(at, mask, 0).to(tl.float32)
    if KIND == "relu":
        values = tl.maximum(values, 0)
    elif KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    if GATED:
        values *= tl.load(at + WIDTH, mask, 0).to(tl.float32)
    store_rows(values, out, scales, row, column, rows, WIDTH)
