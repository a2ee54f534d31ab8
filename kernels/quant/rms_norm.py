"""RMS normalisation without a gain."""

import torch
from torch import Tensor

from silvergrace.kernels.quant.fp8 import narrowed, output_for
from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton, use_triton


def rms_norm(x: Tensor, epsilon: float, scale: float = 0.0, added: Tensor | None = None) -> Tensor:
    """Normalises each row of `x` [rows, E], in float32, for a product whose inputs have this FP8 `scale`, or 0.

    First `added` is added to `x`, in place.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            assert x.is_contiguous()
            out, factor = output_for(x, x.shape, scale)
            rows, width = x.shape
            block = power_of_two(width)
            together = max(4096 // block, 1)
            launch(_norm_kernel, blocks(rows, together))(
                x, added, out, rows, epsilon, factor, WIDTH=width, BLOCK=block, ROWS=together
            )
            return out
    if added is not None:
        x.add_(added)
    wide = x.float()
    return (wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt()).to(x.dtype)


@triton.jit
def from_the_end() -> tl.tensor:
    """The program's number, counted backwards. Between two products, the cache then holds what each reads first."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def normalized_rows(
    x: tl.tensor,
    added: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whole rows of `x`, normalised in float32 once any `added` has been added to them in place."""
    values = tl.load(x + row * WIDTH + column, mask, 0).to(tl.float32)
    if added is not None:
        stored = (values + tl.load(added + row * WIDTH + column, mask, 0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(x + row * WIDTH + column, stored, mask)
        values = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)
    return values * scale[:, None]


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = from_the_end().to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    values = normalized_rows(x, added, row, column, mask, epsilon, WIDTH)
    tl.store(out + row * WIDTH + column, narrowed(values, factor), mask)
