"""FP8 products on Hopper that also do what follows them, which would otherwise be one more pass over memory.

`torch._scaled_mm` can neither add to the residual nor apply a ReLU. The results are those of the separate steps.
"""

from torch import Tensor

from silvergrace.kernels.quant.fp8 import narrowed, output_for
from silvergrace.kernels.runtime.backend import blocks, exporting, is_hopper, launch, tl, triton, use_triton

_ROWS, _COLUMNS, _DEPTH = 128, 256, 128  # of a tile
_PROGRAMS = 132  # one on each multiprocessor of an H100 or H200
FUSED_TILES = 3 * _PROGRAMS  # under which cuBLAS fills the card better


def takes_fused(x: Tensor, codes: Tensor) -> bool:
    """Whether the product of `x` and the weights `codes` [outputs, inputs] is faster here."""
    if not use_triton() or exporting() or x.dtype != codes.dtype or not is_hopper(x.device):
        return False
    return codes.size(0) % 16 == codes.size(1) % 16 == 0 and _tiles(x, codes) >= FUSED_TILES


def add_product(residual: Tensor, x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Adds `fp8_product` without a bias to `residual` in place."""
    _launch(x, codes, scales, None, residual, None)


def activated_product(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor, scale: float) -> Tensor:
    """The `relu` of `fp8_product`, for a product with this `scale`, which is above 0."""
    out, factor = output_for(x, (x.size(0), codes.size(0)), scale)
    _launch(x, codes, scales, bias, out, factor)
    return out


def _tiles(x: Tensor, codes: Tensor) -> int:
    return blocks(x.size(0), _ROWS) * blocks(codes.size(0), _COLUMNS)


def _launch(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, factor: float | None) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor

    # Shared memory has room for 32 kB of results beside the four stages.
    shapes = (x, [_ROWS, _DEPTH]), (codes, [_COLUMNS, _DEPTH]), (out, [_ROWS, _COLUMNS // out.itemsize])
    launch(_product_kernel, _PROGRAMS)(
        *(TensorDescriptor.from_tensor(*one) for one in shapes), scales, bias, factor, _tiles(x, codes),
        OUTPUTS=codes.size(0), INPUTS=codes.size(1), ROWS=_ROWS, COLUMNS=_COLUMNS, DEPTH=_DEPTH,
        num_warps=8, num_stages=4 if bias is None else 3,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tiles"])
def _product_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    tiles: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program takes tiles in turn. The copy engine loads the next one's inputs while it stores a result."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    scale = tl.load(scales) * tl.load(scales + 4)
    stored = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the loads run ahead of the store
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range((INPUTS + DEPTH - 1) // DEPTH):
            inputs = x.load([tile // ACROSS * ROWS, step * DEPTH])
            sums = tl.dot(inputs, codes.load([tile % ACROSS * COLUMNS, step * DEPTH]).T, sums)
        stored += tl.num_programs(0)
        row, column = stored // ACROSS * ROWS, stored % ACROSS * COLUMNS
        if bias is None:
            halves = tl.reshape((sums * scale).to(tl.bfloat16), (ROWS, 2, COLUMNS // 2))
            low, high = tl.split(tl.permute(halves, (0, 2, 1)))
            out.atomic_add([row, column], low)
            out.atomic_add([row, column + COLUMNS // 2], high)
        else:
            at = column + tl.arange(0, COLUMNS)
            values = sums * scale + tl.load(bias + at, at < OUTPUTS, 0).to(tl.float32)[None, :]
            out.store([row, column], narrowed(tl.maximum(values, 0), factor).to(tl.float8e4nv))
