"""Products on the 2:4 tensor cores, by cuSPARSELt. The weights hold their zeros, so the reference is dense."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from silvergrace.kernels.backend import has_tensor_cores, use_triton

_compressed = WeakTensorKeyDictionary()  # cuSPARSELt's form of each weight, which is its own and so not in the file


def takes_sparse(x: Tensor, weight: Tensor, least_rows: int) -> bool:
    """`least_rows` is 0 for weights that are not sparse."""
    if not torch.jit.is_scripting():
        if use_triton() and 0 < least_rows <= len(x) and x.dtype == weight.dtype:
            return has_tensor_cores("2:4", x.device) and all(size % 32 == 0 for size in (len(x), *weight.shape))
    return False


@torch.jit.unused
def sparse_product(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """bfloat16 [rows, N]: `scale` times the product of x [rows, K] and `weight` [N, K], both bfloat16 or both FP8."""
    if weight not in _compressed:
        # A scale for each output, as torch would wait for the device to read a single one.
        scales = None if x.dtype == torch.bfloat16 else weight.new_full([len(weight)], scale, dtype=torch.float32)
        _compressed[weight] = torch._cslt_compress(weight), scales
    packed, scales = _compressed[weight]
    kind = None if scales is None else torch.bfloat16
    return torch._cslt_sparse_mm(packed, x.t(), bias, scales, kind, transpose_result=True)
