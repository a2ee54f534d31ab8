"""A step's loss and gradients. On a GPU they come from one CUDA graph, as launching its small kernels takes longest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from silvergrace.runtime.graphs import capture

HEADROOM = 1.1  # over the most rows yet, so that few batches need a new graph


class Backward:
    """Calls `loss` on a batch, and leaves its gradients in the parameters.

    A batch is some named tuples of tensors on the CPU. For a GPU each tensor is padded with zeros, to a shape that only
    grows, so zeros must add nothing to the loss. `loss` may not read a tensor on the host.
    """

    def __init__(self, loss: Callable[..., Tensor], parameters: Iterable[Tensor], mixed: bool) -> None:
        self._loss, self._parameters = loss, [one for one in parameters if one.requires_grad]
        self._device = self._parameters[0].device
        self._on_gpu = self._device.type == "cuda"
        self._mixed = mixed and self._on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], tuple[Tensor, Sequence[Tensor | None]]] | None = None

    def __call__(self, batch: Sequence[Any]) -> Tensor:
        """The loss, which is 0 for an empty batch."""
        if not batch:
            return torch.zeros((), device=self._device)
        loss, gradients = self._replayed(batch) if self._on_gpu else self._computed(batch)
        for parameter, gradient in zip(self._parameters, gradients):
            parameter.grad = gradient
        return loss

    def _computed(self, batch: Sequence[Any]) -> tuple[Tensor, Sequence[Tensor | None]]:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed):
            loss = self._loss(*batch)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        return loss.detach(), list(map(_laid_out_as, self._parameters, gradients))

    def _replayed(self, batch: Sequence[Any]) -> tuple[Tensor, Sequence[Tensor | None]]:
        tensors = [tensor for part in batch for tensor in part]
        shapes = list(grown_shapes(tensors, self._inputs))
        if shapes != [held.shape for held in self._inputs]:
            self._replay = None
            self._inputs = [one.new_empty(shape, device=self._device) for one, shape in zip(tensors, shapes)]
        for tensor, held in zip(tensors, self._inputs, strict=True):
            held.copy_(padded(tensor, held.shape, pinned=True), non_blocking=True)
        if self._replay is None:
            inputs = iter(self._inputs)
            static = [type(part)(*(next(inputs) for _ in part)) for part in batch]
            self._replay = capture(lambda: self._computed(static), None)
        return self._replay()


def _laid_out_as(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """The gradient with its parameter's strides, which the fused optimizer takes for granted."""
    if gradient is None or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def grown_shapes(tensors: Sequence[Tensor], held: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    """Shapes that hold the tensors, and are those of `held` where those do. Equal numbers of rows stay equal."""
    for index, tensor in enumerate(tensors):
        rows, *others = held[index].shape if held else [0] * tensor.dim()
        yield rows if len(tensor) <= rows else int(len(tensor) * HEADROOM), *map(max, tensor.shape[1:], others)


def padded(tensor: Tensor, shape: Sequence[int], pinned: bool = False) -> Tensor:
    whole = torch.empty(tuple(shape), dtype=tensor.dtype, pin_memory=pinned)
    array = whole.numpy()  # which wakes no threads
    array.fill(0)
    array[tuple(map(slice, tensor.shape))] = tensor.numpy()
    return whole
