"""Requests, encoded and on the device, for timing a part of the pipeline."""

import functools
from collections.abc import Sequence

import torch

from benchmarks.timing import replayed_ms
from silvergrace.executor import Executor
from silvergrace.layers.batch import Batch, Stages
from silvergrace.layers.codec import Codec, Encoded
from silvergrace.request import Request
from silvergrace.staging import Staging, Widths


def encode(codec: Codec, request: Request) -> Encoded:
    """By the layer itself, which needs no index of the ids built."""
    return codec.forward(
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


def on_device(executor: Executor, requests: Sequence[Encoded]) -> Batch:
    """Padded as for the executor's own graphs."""
    widths = Widths(*map(max, executor.widths, Widths.of(requests)))
    return Staging(len(requests), executor.pipeline.cache.halves.size(1), widths, executor.device).upload(requests)


def device_ms(executor: Executor, batches: Sequence[Sequence[Encoded]], turns: int) -> float:
    """The graph that `silvergrace.load` replays, from tensors on the device to tensors on the device."""
    one = batches[0][0]
    k = max(request.k for batch in batches for request in batch)
    stages = Stages(k, one.decode, one.search, one.rank, one.cap > 0)
    with executor.running():
        calls = [functools.partial(executor.pipeline, on_device(executor, batch), stages) for batch in batches]
        return replayed_ms(calls, turns, executor.device)
