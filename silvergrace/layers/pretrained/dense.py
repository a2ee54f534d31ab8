"""The linear and feed-forward layers that the architectures share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.kernels.transformer.activation import activate
from silvergrace.kernels.transformer.gained_norm import gained_norm
from silvergrace.kernels.transformer.scaled_rows import Rows, scaled_product, widened_product
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class Dense(nn.Module):
    """A linear layer over rows. It works in its input's type, whatever that of its weights."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    scales: Tensor | None  # [1, outputs], if the weights are FP8

    def fp8(self) -> bool:
        return self.scales is not None

    def forward(self, x: Rows) -> Tensor:
        bias, scales = self.bias, self.scales
        if scales is not None:
            return scaled_product(x, self.weight, scales, bias)
        if x.values.dtype == self.weight.dtype:
            return F.linear(x.values, self.weight, bias)
        product = widened_product(x.values, self.weight)
        return product if bias is None else product + bias

    def add_to(self, residual: Tensor, x: Rows) -> Tensor | None:
        """Adds the product to `residual` in place, or else returns what the next norm is to add."""
        if self.bias is not None or self.scales is not None or self.weight.dtype != residual.dtype:
            return self.forward(x)
        residual.addmm_(x.values, self.weight.t())
        return torch.jit.annotate(Tensor | None, None)


@dataclass_layer
class NormedDense(nn.Module):
    """An RMS norm of the residual stream, and a linear layer."""

    gain: Tensor
    epsilon: float
    dense: Dense

    def forward(self, residual: Tensor, added: Tensor | None) -> Tensor:
        """The product for `residual` [rows, E], to which `added` is first added in place."""
        return self.dense(gained_norm(residual, added, self.gain, self.epsilon, self.dense.fp8()))


@dataclass_layer
class FeedForward(nn.Module):
    """A block's feed-forward layer. If `gated`, the first half of `up` is the gate."""

    up: NormedDense
    down: Dense
    activation: str
    gated: bool

    def forward(self, residual: Tensor, added: Tensor | None) -> Tensor | None:
        """Takes `added` as `NormedDense` does, and gives its own as `Dense.add_to` does."""
        hidden = activate(self.up(residual, added), self.activation, self.gated, self.down.fp8())
        return self.down.add_to(residual, hidden)
