"""Times the search, and holds its default settings to exact answers."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.ann.catalog import BANDS, Catalog, band_of, recall
from benchmarks.batches import device_ms
from benchmarks.report import Rows, require
from benchmarks.timing import median_ms
from benchmarks.workloads.ads import ATTRIBUTES
from benchmarks.workloads.vectors import generate_queries
from silvergrace.layers.retriever import Retriever
from silvergrace.machine.devices import choose_backend
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.executor import Executor

Filter = Callable[[random.Random, int], str]  # also given the band that the query lies in

LEAST_RECALL = 0.5  # far below a sound search, and far above an arbitrary choice of eligible items


class Scale(NamedTuple):
    """The sizes of one run."""

    items: int
    lists: int
    probes: int
    k: int  # with fixed probes; the defaults are asked for half as many
    batches: int  # of each size, taken in turn
    turns: int


class Searches:
    """Runs and times a module's searches on one back end."""

    def __init__(self, module: Retriever, device: torch.device, scale: Scale, backend: str = "auto") -> None:
        self._executor = Executor(module, device, choose_backend(backend, device))
        self._scale = scale

    def rows(self, requests: Sequence[PackedRequest]) -> list[np.ndarray]:
        return [hits.rows for hits in self._executor.run(requests)]

    def host_ms(self, requests: Sequence[PackedRequest], size: int, turns: int) -> float:
        """The time from encoded requests on the host to rows on the host."""
        batches = self._batches(requests, size)
        return median_ms(lambda turn: self._executor.run(batches[turn % len(batches)]), turns)

    def device_ms(self, requests: Sequence[PackedRequest], size: int) -> float:
        return device_ms(self._executor, self._batches(requests, size), self._scale.turns)

    def _batches(self, requests: Sequence[PackedRequest], size: int) -> list[Sequence[PackedRequest]]:
        return [requests[index * size : (index + 1) * size] for index in range(self._scale.batches)]


def narrow_filters() -> dict[str, Filter]:
    """Makers of filters, by the percentage that they pass. The last passes only items far from the query."""

    def any_of(draw: random.Random, name: str, count: int) -> str:
        return f"{name} IN ({', '.join(map(str, draw.sample(range(ATTRIBUTES[name]), count)))})"

    return {
        "pass100": lambda draw, band: "",
        "pass10": lambda draw, band: any_of(draw, "c", 1),
        "pass1": lambda draw, band: f"{any_of(draw, 'c', 1)} AND {any_of(draw, 'e', 5)}",
        "pass0.1": lambda draw, band: any_of(draw, "d", 1),
        "correlated": lambda draw, band: f"band = {0 if band >= BANDS // 2 else BANDS - 1}",
    }


def time_defaults(catalog: Catalog, scale: Scale) -> Rows:
    """Recall and time at batch 16, with nothing set by hand."""
    draw, device, k = random.Random(0), catalog.vectors.device, scale.k // 2
    searches, queries = Searches(catalog.module, device, scale), generate_queries(scale.batches * 16, device)
    rows: Rows = {}
    for name, make in narrow_filters().items():
        texts = [make(draw, band) for band in band_of(queries).tolist()]
        requests = catalog.requests(queries, texts, k)
        found, allowed = searches.rows(requests[:32]), [catalog.passing(text) for text in texts[:32]]
        exact = catalog.exact(queries[:32], allowed, k)
        right = [one[hits].all() and len(set(hits)) == len(best) for one, hits, best in zip(allowed, found, exact)]
        require(all(right), f"under the filter {name}, every request gets min(k, eligible) eligible items")
        require(recall(found, exact) > LEAST_RECALL, "they are mostly the exact neighbours")
        rows |= {f"{name}_recall": recall(found, exact), f"{name}_ms": searches.device_ms(requests, 16)}
    return rows
