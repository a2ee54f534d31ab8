"""A user's custom encoder or ranker, behind the protocol of docs/models.md.

Such a module is given vectors and gives back numbers. It never sees or names a row, so it has no say in eligibility.
It stays TorchScript under `silvergrace.load` too, as the file does not hold its Python.
"""

import io
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.batch import Batch
from silvergrace.layers.codec.plan import largest_element
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.machine.torchscript import quiet_torchscript


def copy_to(scripted: nn.Module, device: torch.device | str) -> torch.jit.ScriptModule:
    """A copy on `device`, as a bare host would load it. `to` would miss tensors that are not parameters or buffers."""
    file = io.BytesIO()
    with quiet_torchscript():
        torch.jit.save(scripted, file)
        file.seek(0)
        return torch.jit.load(file, map_location=device)


def state_of(query: Tensor) -> Tensor:
    """What our ranker and tasks read in place of our encoder's state: the query [B, D], at that state's length."""
    return nn.functional.normalize(query, dim=1, eps=1e-30) * query.size(1) ** 0.5


@dataclass_layer
class CustomPart(nn.Module):
    """A custom module on the device."""

    scripted: nn.Module
    blank: Tensor  # an empty request's tokens
    first: int  # its tokens are the batch's from this one on
    static: bool  # the user's promise that a CUDA graph can hold it
    digest: str  # stands for its code in the model's version

    def encode(self, batch: Batch, history: Tensor) -> Tensor:
        """The retrieval vectors [B, D] of history [B, T, D], or the request's own where it has one."""
        return torch.where(batch.has_vector[:, None] > 0, batch.vector, self.queries(self._inputs(batch, history)))

    def queries(self, inputs: dict[str, Tensor]) -> Tensor:
        """An encoder's retrieval vectors [B, D] for the inputs of the protocol."""
        return self._call(inputs, [inputs["history"].size(0), inputs["history"].size(2)]).nan_to_num(0.0)

    def rank(self, batch: Batch, history: Tensor, query: Tensor, candidates: Tensor, trend: Tensor | None) -> Tensor:
        """The scores [B, C] of candidates [B, C, D] for query [B, D]. NaN comes last.

        The module is given any `trend` [B, C] and it is not added after, as only the module knows its scores' unit.
        """
        inputs = self._inputs(batch, history)
        inputs["query"] = query.clone()
        inputs["candidates"] = candidates
        inputs["trend"] = candidates.new_zeros(candidates.shape[:2]) if trend is None else trend.clone()
        return self._call(inputs, list(candidates.shape[:2])).nan_to_num(-float(largest_element()))

    def _inputs(self, batch: Batch, history: Tensor) -> dict[str, Tensor]:
        """Fresh tensors, which the module may overwrite. A request that is padding looks like an empty one."""
        known = batch.history >= 0
        tokens = batch.tokens[:, self.first : self.first + self.blank.size(0)].long()
        return {
            "history": history.masked_fill(~known.unsqueeze(2), 0.0),
            "lengths": known.sum(1),
            "tokens": torch.where(batch.k[:, None] > 0, tokens, self.blank),
        }

    def _call(self, inputs: dict[str, Tensor], shape: list[int]) -> Tensor:
        if torch.jit.is_scripting():  # noqa: SIM108 - TorchScript skips a branch only in a statement
            result = self.scripted(inputs)
        else:
            result = self._call_eagerly(inputs)
        # Our kernels would read past the end of a smaller tensor.
        assert list(result.shape) == shape, "your own encoder or ranker returned a tensor of the wrong shape"
        # An infinite score would pass for an empty place, and cost the request a result.
        return result.float().clamp(-largest_element(), largest_element()).contiguous()

    @torch.jit.unused
    def _call_eagerly(self, inputs: dict[str, Tensor]) -> Tensor:
        # Otherwise TorchScript compiles fused kernels at a later call, which may fall within a graph's capture.
        with torch.jit.optimized_execution(False):
            return self.scripted(inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the scripted module too. It is what `to` and `cpu` call."""
        blank = fn(self.blank)
        if blank.device != self.blank.device:
            self.scripted = copy_to(self.scripted, blank.device)
        self.blank = nn.Buffer(blank)
        return self
