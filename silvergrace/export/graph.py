"""The pipeline as one graph for torch.export: fixed stages, and any number of requests."""

import logging

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from silvergrace.layers.codec.batch import Batch, Stages
from silvergrace.layers.generative.projection import Int4Projection, PlainProjection
from silvergrace.layers.pipeline import Pipeline
from silvergrace.runtime.executor import MOST_REQUESTS

_MOST_ENTRIES = 2**22  # of a request's list; its 8 MB cannot hold more

log = logging.getLogger("silvergrace")


class Graph(nn.Module):
    """The pipeline with fixed stages, which takes and returns plain tensors."""

    def __init__(self, pipeline: Pipeline, stages: Stages) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.stages = stages

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        batch = Batch(*tensors)
        # The kernels' buffers are sized for this k, whatever a host puts in the tensor.
        return tuple(self.pipeline(batch._replace(k=batch.k.clamp(max=self.stages.k)), self.stages))


def most_requests(device: torch.device) -> int:
    """The largest batch of a package. The references take as many requests as one word of verdicts holds."""
    return MOST_REQUESTS if device.type == "cuda" else 32


def simplify(pipeline: Pipeline, stages: Stages) -> Pipeline:
    """Turns off, in place, the choices of kernel that depend on the batch, as one graph cannot make them."""
    generator = pipeline.generator
    if generator is None or not stages.decode:
        return pipeline
    if any(generator.tree_items):
        log.warning("A package decodes step by step, so where the model verifies in parallel it may find other items.")
        generator.tree_items = [0] * len(generator.tree_items)
    if any(isinstance(layer, PlainProjection) and layer.sparse_rows for layer in generator.modules()):
        log.warning("A package multiplies 2:4 weights as dense ones, so the answers hold and the speed does not.")
    for layer in generator.modules():
        if isinstance(layer, PlainProjection):
            layer.sparse_rows = 0
        elif isinstance(layer, Int4Projection):
            layer.gemv_rows = 0
    return pipeline


def trace(pipeline: Pipeline, stages: Stages, example: Batch) -> ExportedProgram:
    """Traces the pipeline on the current back end. Only the encoder's inputs keep their widths in `example`."""
    requests = Dim("requests", min=1, max=most_requests(example.k.device))
    lists = "exclude", "candidates", "values", "numbers", "filter"
    widths = {name: Dim(name, min=1, max=_MOST_ENTRIES) for name in lists}
    widths["number_slots"] = widths["numbers"]
    shapes = tuple({0: requests} | ({1: widths[name]} if name in widths else {}) for name in Batch._fields)
    # A width of 1 in the example would be taken for a constant.
    padded = {name: nn.functional.pad(getattr(example, name), [0, 2], value=-1) for name in widths}
    inputs = tuple(example._replace(**padded))
    return torch.export.export(Graph(pipeline, stages), inputs, dynamic_shapes=(shapes,), strict=False)
