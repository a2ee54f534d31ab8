"""The filtered search on a CPU, beside Faiss's IVF-SQ8 over the same lists, with as many probes and threads."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from benchmarks.ann.catalog import Catalog, build_catalog, recall
from benchmarks.ann.peers import coarse_quantiser
from benchmarks.ann.searches import Scale, Searches
from benchmarks.report import require
from benchmarks.timing import median_ms
from benchmarks.workloads.ads import standard_filter
from benchmarks.workloads.vectors import generate_queries

FULL = Scale(items=1_000_000, lists=1024, probes=32, k=100, batches=8, turns=48)
SMALL = Scale(items=20_000, lists=64, probes=4, k=100, batches=2, turns=2)
BATCH = 16
RECALL_GAP = 0.005  # the two round their vectors differently
CPU = torch.device("cpu")
_SETTLING_S = 3.0

Search = Callable[[int], np.ndarray]  # from the number of a batch to each query's rows


def time_on_cpu(small: bool) -> dict[str, float]:
    """Times both with torch's threads, and with one. A batch has one filter, as a call of Faiss takes one selector.

    Both times run from arrays to arrays. Ours includes evaluating the filter, for each request by itself.
    """
    scale, draw = SMALL if small else FULL, random.Random(0)
    catalog = build_catalog(scale.items, scale.lists, CPU)
    queries = generate_queries(scale.batches * BATCH, CPU).split(BATCH)
    filters = [standard_filter(draw) for _ in queries]
    masks = [catalog.passing(text) for text in filters]
    requests = [
        one for batch, text in zip(queries, filters) for one in catalog.requests(batch, [text] * BATCH, scale.k)
    ]
    module = catalog.with_probes(scale.probes)
    ours, reference = Searches(module, CPU, scale), Searches(module, CPU, scale, "torch")
    theirs = _faiss(catalog, scale, queries, masks)

    exact = [rows for batch, mask in zip(queries, masks) for rows in catalog.exact(batch, [mask] * BATCH, scale.k)]
    found = ours.rows(requests)
    our_recall = recall(found, exact)
    their_recall = recall([rows for batch in range(scale.batches) for rows in theirs(batch)], exact)
    require(all(map(np.array_equal, found, reference.rows(requests))), "the CPU's search finds the reference's rows")
    require(all(masks[at // BATCH][rows].all() for at, rows in enumerate(found)), "each of them passes its filter")
    require(our_recall >= their_recall - RECALL_GAP, f"its recall is within {RECALL_GAP} of Faiss's, or better")

    def times(threads: int) -> tuple[float, float]:
        seconds = 0 if small else _SETTLING_S
        with _threads(threads):
            return (
                _settled_ms(lambda: ours.device_ms(requests, BATCH), seconds),
                _settled_ms(lambda: median_ms(lambda turn: theirs(turn % scale.batches), scale.turns), seconds),
            )

    threads = torch.get_num_threads()
    (our_ms, their_ms), (our_one_ms, their_one_ms) = times(threads), times(1)
    return {
        "cpu_vs_faiss_x": their_ms / our_ms,
        "cpu_ms": our_ms,
        "cpu_faiss_ms": their_ms,
        "cpu_with_host_ms": ours.host_ms(requests, BATCH, scale.turns),
        "cpu_reference_ms": reference.host_ms(requests, BATCH, scale.batches),
        "cpu_recall": our_recall,
        "cpu_faiss_recall": their_recall,
        "cpu_threads": threads,
        "cpu_one_thread_ms": our_one_ms,
        "cpu_faiss_one_thread_ms": their_one_ms,
    }


def _settled_ms(median: Callable[[], float], seconds: float) -> float:
    """The middle of the medians that are taken in `seconds`.

    Torch and Faiss each have a pool of threads that spin. While one takes over the cores from the other, its calls
    last up to ten times as long, and a single median may hold nothing else.
    """
    end, medians = time.perf_counter() + seconds, [median()]
    while time.perf_counter() < end:
        medians.append(median())
    return statistics.median(medians)


def _faiss(catalog: Catalog, scale: Scale, queries: Sequence[Tensor], masks: list[Tensor]) -> Search:
    """Faiss's search. It is given our centroids and assignments, so that only its scalar quantiser is trained."""
    vectors, labels = catalog.vectors.float().numpy(), catalog.labels().numpy()
    coarse = coarse_quantiser(catalog)
    index = faiss.IndexIVFScalarQuantizer(
        coarse, coarse.d, coarse.ntotal, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    )
    index.train(vectors[:: max(len(vectors) // 20_000, 1)])
    index.add_core(len(vectors), faiss.swig_ptr(vectors), None, faiss.swig_ptr(labels))
    bitmaps = [np.packbits(mask.numpy(), bitorder="little") for mask in masks]
    wrappers: Any = faiss  # its stubs lack these constructors, which keep their arguments alive
    settings = [
        wrappers.SearchParametersIVF(sel=wrappers.IDSelectorBitmap(bits), nprobe=scale.probes) for bits in bitmaps
    ]
    return lambda batch: index.search(queries[batch].numpy(), scale.k, params=settings[batch])[1]


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads(), faiss.omp_get_max_threads()
    torch.set_num_threads(count)
    faiss.omp_set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        faiss.omp_set_num_threads(before[1])
