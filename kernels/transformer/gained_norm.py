"""RMS normalisation with a gain. Folded into the next weights, the gain would round them a second time."""

import torch
from torch import Tensor

from silvergrace.kernels.quant.rms_norm import from_the_end, normalized_rows
from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.transformer.scaled_rows import Rows, empty_rows, row_tiles, store_rows


def gained_norm(x: Tensor, added: Tensor | None, gain: Tensor, epsilon: float, fp8: bool) -> Rows:
    """Adds `added` to `x` [rows, E] in place, and normalises each row in float32. `fp8` is as for `empty_rows`."""
    if not torch.jit.is_scripting():
        if use_triton():
            return _gained_norm_triton(x, added, gain, epsilon, fp8)
    if added is not None:
        x.add_(added)
    wide = x.float()
    return Rows((wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt() * gain).to(x.dtype), None)


def _gained_norm_triton(x: Tensor, added: Tensor | None, gain: Tensor, epsilon: float, fp8: bool) -> Rows:
    assert x.is_contiguous()
    (rows, width), tiles = x.shape, row_tiles(power_of_two(x.size(1)))
    out = empty_rows(x, width, fp8)
    launch(_gained_norm_kernel, blocks(rows, tiles["ROWS"]))(x, added, gain, *out, rows, epsilon, WIDTH=width, **tiles)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gained_norm_kernel(
    x: tl.tensor,
    added: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = from_the_end().to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + column, column < WIDTH, 0)
    values = normalized_rows(x, added, row, column, (row < rows) & (column < WIDTH), epsilon, WIDTH)
    store_rows(values * gains, out, scales, row, column, rows, WIDTH)
