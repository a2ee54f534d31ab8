"""The requests that a model answers before any caller's, so that none of those waits for a compiler."""

from collections.abc import Iterator
from typing import Any

import torch

from silvergrace.indexing.read_back import read_columns, read_keys
from silvergrace.kernels.runtime.backend import power_of_two
from silvergrace.layers.codec.owners import owner_fields
from silvergrace.limits import BATCH, WARMED_K
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.executor import LEAST_K, MOST_CAPTURED_K


def _doublings(first: int, last: int) -> list[int]:
    return [first << step for step in range((last // first).bit_length())]


def _prompts(engine: Engine) -> list[dict[str, Any]]:
    """The fields of a request for each length to which a pretrained decoder's prompts are padded, longest first."""
    sizes, encoder = engine.snapshot.executor.prompts, engine.module.codec.prompt
    if sizes is None or encoder is None:
        return [{}]
    template = encoder.template
    return [{"prompt_ids": (template.start + [0] * length)[: template.longest]} for length in reversed(sizes.usual)]


def _long_lists(engine: Engine) -> list[dict[str, Any]]:
    """The fields of requests whose lists call for other kernels than the usual ones, which take seconds to compile."""
    published, compiler = engine.snapshot.segments[0], engine.module.codec.constraints.compiler
    lists: list[dict[str, Any]] = [{"candidates": published.ids.read(torch.arange(1))}]
    for field, name in owner_fields():
        if (column := read_columns(compiler).get(name)) is not None and column.first < len(compiler.numbers):
            keys = read_keys(compiler, torch.tensor([column.first]))
            return [*lists, {field: keys * engine.snapshot.executor.widths.filter}]
    return lists


def warming_batches(engine: Engine, most_k: int = WARMED_K) -> Iterator[list[dict[str, Any]]]:
    """Batches that compile every kernel, and on a GPU capture a graph for each size of batch, for k up to `most_k`."""
    codec = engine.module.codec
    base: dict[str, Any] = {"history": codec.ids.read(torch.arange(1))}
    if codec.features is None and codec.own_encoder is None and codec.searchable:
        base["vector"] = [1.0] * codec.width
    on_gpu = engine.device.type == "cuda"
    most_k = power_of_two(most_k, LEAST_K)
    buckets = _doublings(LEAST_K, max(MOST_CAPTURED_K, most_k)) if on_gpu else sorted({LEAST_K, most_k})
    if on_gpu:
        yield from (
            [base | lists | {"mode": mode}] for mode in engine.manifest["modes"] for lists in _long_lists(engine)
        )
    for mode in reversed(engine.manifest["modes"]):  # the default last, as an upsert remakes the graphs used last
        for k in buckets:
            request = base | {"mode": mode, "k": min(k, codec.max_k)}
            prompts = [{}] if mode == "ann" or not on_gpu else _prompts(engine)
            most = 2 if not on_gpu else BATCH if k <= min(most_k, MOST_CAPTURED_K) else 1
            for size in reversed(_doublings(1, most)):  # smaller graphs then fit in the memory of larger ones
                yield from ([request | prompt] * size for prompt in prompts)
        if mode != "hybrid":
            yield [base | {"mode": mode, "rank": False}]
