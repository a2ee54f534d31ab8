"""The decoder's linear layers as they are served: plain, FP8 or INT4.

A threshold on the rows chooses among kernels that give the same result, up to rounding.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.kernels.quant.fp8 import fp8_product, relu
from silvergrace.kernels.quant.fp8_fused import activated_product, add_product, takes_fused
from silvergrace.kernels.quant.int4 import Int4, unpack_int4
from silvergrace.kernels.quant.int4_gemv import int4_gemv
from silvergrace.kernels.quant.sparse_product import sparse_product, takes_sparse


class Projection(nn.Module):
    """A linear layer over rows. The kernel that makes them is told `input_scale`: 0 unless they may be FP8."""

    input_scale: float
    if TYPE_CHECKING:  # TorchScript would take an annotated buffer for a plain attribute
        bias: Tensor | None

    def matrix(self, x: Tensor) -> Tensor | None:
        """The weights, if this input takes the plain product, which can fuse what follows it."""
        raise NotImplementedError

    def product(self, x: Tensor, out: Tensor | None) -> Tensor:
        """The product for an input that has no `matrix`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix(x)
        return self.product(x, None) if weight is None else F.linear(x, weight, self.bias)

    def into(self, x: Tensor, out: Tensor) -> None:
        weight = self.matrix(x)
        if weight is None:
            self.product(x, out)
        else:
            torch.mm(x, weight.t(), out=out)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor | None:
        """Adds the product to `residual` in place, or else returns what the next norm is to add."""
        weight = self.matrix(x)
        if weight is None:
            return self.product(x, None)
        residual.addmm_(x, weight.t())
        return None

    def activated(self, x: Tensor, scale: float) -> Tensor:
        """The product with its bias and a ReLU, for a layer whose `input_scale` is `scale`."""
        weight, bias = self.matrix(x), self.bias
        if weight is None:
            return relu(self.product(x, None), scale)
        assert bias is not None
        return torch._addmm_activation(bias, x, weight.t())


def _kept(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


class PlainProjection(Projection):
    """Plain weights. From `sparse_rows` rows on, unless that is 0, they run on the 2:4 tensor cores."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sparse_rows: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.register_buffer("bias", bias)
        self.sparse_rows = sparse_rows
        self.input_scale = 0.0

    def matrix(self, x: Tensor) -> Tensor | None:
        return None if takes_sparse(x, self.weight, self.sparse_rows) else self.weight

    def product(self, x: Tensor, out: Tensor | None) -> Tensor:
        return _kept(sparse_product(x, self.weight, self.bias), out)


class Fp8Projection(Projection):
    """Weights and inputs in FP8. `scales` is from `paired_scales`."""

    def __init__(self, codes: Tensor, bias: Tensor | None, input_scale: float, scales: Tensor) -> None:
        super().__init__()
        self.codes = nn.Buffer(codes)
        self.register_buffer("bias", bias)
        self.input_scale = input_scale
        self.scales = nn.Buffer(scales)

    def matrix(self, x: Tensor) -> Tensor | None:
        return None

    def product(self, x: Tensor, out: Tensor | None) -> Tensor:
        return fp8_product(x, self.input_scale, self.codes, self.scales, self.bias, out)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor | None:
        if not torch.jit.is_scripting():
            if self.bias is None and residual.dtype == torch.bfloat16 and takes_fused(x, self.codes):
                add_product(residual, x, self.codes, self.scales)
                return None
        return self.product(x, None)

    def activated(self, x: Tensor, scale: float) -> Tensor:
        if not torch.jit.is_scripting():
            if self.bias is not None and scale > 0 and takes_fused(x, self.codes):
                return activated_product(x, self.codes, self.scales, self.bias, scale)
        return relu(self.product(x, None), scale)


class Int4Projection(Projection):
    """INT4 weights, read as they are stored for up to `gemv_rows` rows. For more, each product unpacks them."""

    def __init__(
        self, values: Tensor, indices: Tensor, scales: Tensor, bias: Tensor | None, shape: list[int], gemv_rows: int
    ) -> None:
        super().__init__()
        self.values = nn.Buffer(values)
        self.indices = nn.Buffer(indices)
        self.scales = nn.Buffer(scales)
        self.register_buffer("bias", bias)
        self.shape = shape
        self.gemv_rows = gemv_rows
        self.input_scale = 0.0

    def packed(self) -> Int4:
        return Int4(self.values, self.indices, self.scales)

    def matrix(self, x: Tensor) -> Tensor | None:
        return None if x.size(0) <= self.gemv_rows else unpack_int4(self.packed())[: self.shape[0], : self.shape[1]]

    def product(self, x: Tensor, out: Tensor | None) -> Tensor:
        return _kept(int4_gemv(x, self.packed(), self.bias, self.shape[0]), out)
