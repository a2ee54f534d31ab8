"""Batches of requests, for timing a whole call or a part of the pipeline."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from benchmarks.timing import median_ms, replayed_ms
from silvergrace import Model
from silvergrace.layers.codec.batch import Batch, Stages
from silvergrace.layers.codec.requests import Codec
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.packed import PackedRequest, pack
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.staging import Staging, Widths

T = TypeVar("T")


def encode(codec: Codec, request: Request) -> PackedRequest:
    """Encodes a request by the layer itself, which needs no index of the ids built."""
    encoded = codec.forward(
        request.history,
        request.user,
        request.k,
        request.mode or "hybrid",
        request.time,
        request.filter,
        request.exclude,
        None if request.vector is None else torch.from_numpy(request.vector),
        request.rank,
        request.cap,
    )
    return pack(*encoded)


def on_device(executor: Executor, requests: Sequence[PackedRequest]) -> Batch:
    """The requests as a batch, padded as the executor pads it."""
    widths = Widths(*map(max, executor.widths, Widths.of(requests))) if executor.captures else Widths.of(requests)
    return Staging(len(requests), executor.pipeline.cache.halves.size(1), widths, executor.device).upload(requests)


def device_ms(executor: Executor, batches: Sequence[Sequence[PackedRequest]], turns: int) -> float:
    """Times the graph that `silvergrace.load` replays, from tensors on the device to tensors on the device."""
    one = batches[0][0]
    k = max(request.k for batch in batches for request in batch)
    stages = Stages(k, one.decode, one.search, one.rank, one.cap > 0)
    with executor.running():
        calls = [functools.partial(executor.pipeline, on_device(executor, batch), stages) for batch in batches]
        return replayed_ms(calls, turns, executor.device)


def whole_batches(requests: list[T], size: int) -> list[list[T]]:
    """The requests in batches, without a last one that is short, unless it is the only one."""
    return [requests[first : first + size] for first in range(0, max(len(requests) - size + 1, 1), size)]


def retrieve_ms(model: Model, requests: list[dict[str, Any]], size: int, turns: int) -> float:
    """Times a call of `retrieve` on `size` of the requests, from dicts to responses."""
    batches = whole_batches(requests, size)
    return median_ms(lambda turn: model.retrieve(batches[turn % len(batches)]), turns)
