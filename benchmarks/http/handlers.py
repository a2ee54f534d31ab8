"""The two TorchServe handlers, called as its worker calls them: one batch at a time, with JSON in and out."""

import gc
import json
import runpy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.batches import whole_batches
from benchmarks.http.host import agreement
from benchmarks.report import Rows, require
from benchmarks.workloads.ads import Request
from silvergrace import Model
from silvergrace.limits import BATCH
from silvergrace.serving.handlers import torchserve

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchserve" / "handler.py"

MODES = {"handler_ann": "ann", "bare_hybrid": "hybrid"}  # of each row

_CHECKED = 16  # requests


class Context:
    """What a handler uses of TorchServe's context."""

    def __init__(self, path: Path, device: torch.device) -> None:
        gpu = (device.index or 0) if device.type == "cuda" else None
        self.system_properties = {"model_dir": str(path.parent), "gpu_id": gpu}
        self.manifest = {"model": {"serializedFile": path.name}}
        self.statuses: dict[int, int] = {}

    def set_response_content_type(self, index: int, kind: str) -> None:
        pass

    def set_response_status(self, status: int, phrase: str, index: int) -> None:
        self.statuses[index] = status


def measure(name: str, path: Path, model: Model, requests: list[Request], turns: int) -> Rows:
    """Times up to `turns` batches through the row's handler. No request is sent twice."""
    make = torchserve.Handler if name == "handler_ann" else runpy.run_path(str(EXAMPLE))["Handler"]
    rate = _rate(make(), path, model, requests, turns)
    gc.unfreeze()  # our handler froze its model
    gc.collect()
    torch.cuda.empty_cache()
    return {f"{name}_qps": rate}


def _rate(handler: Any, path: Path, model: Model, requests: list[Request], turns: int) -> float:
    handler.initialize(context := Context(path, model.device))
    calls = [{"body": bytearray(json.dumps(request).encode())} for request in requests]
    first, *timed = whole_batches(calls, BATCH)[: turns + 1]
    _check(handler.handle(first, context)[:_CHECKED], model, requests)
    began = time.perf_counter()
    for batch in timed:
        handler.handle(batch, context)
    seconds = time.perf_counter() - began
    require(not context.statuses, "the handler refused no request")
    return sum(map(len, timed)) / seconds


def _check(texts: Sequence[bytes | str], model: Model, requests: list[Request]) -> None:
    expected = model.retrieve(requests[: len(texts)])
    least = min(map(agreement, map(json.loads, texts), expected))
    require(least >= 0.95, f"each of the handler's answers is that of `retrieve` (at least {least:.3f})")
