"""The `system` suite: from Parquet to a verified artifact, and from Python dicts to lists of ids.

The files go under TMPDIR, and take about 1.3 kB an ad.
"""

import json
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.report import Rows, gathered
from benchmarks.system.catalog import FULL, SMALL, Size, generate_catalog, kept_files, publish_seed, write_parquet
from benchmarks.system.checks import Weights, check_answers
from benchmarks.system.processes import time_load, time_publish
from benchmarks.system.serving import time_ann, time_cache, time_hybrid
from benchmarks.system.stages import time_stages
from benchmarks.workloads.ads import generate_requests
from silvergrace import Model
from silvergrace.live.engine import LiveEngine

log = logging.getLogger("silvergrace")


def run(small: bool, keep: Path | None, device: torch.device) -> Rows:
    """Measures every row. The published file stays in `keep`, for the `http` suite."""
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="silvergrace-", dir=keep) as folder:
        rows = gathered(_measure(SMALL if small else FULL, Path(folder), keep or Path(folder), device))
    return rows | {"growth_x": rows["publish_s"] / rows["tenth_publish_s"]}


def _measure(size: Size, folder: Path, keep: Path, device: torch.device) -> Iterator[Rows]:
    """The figures, as they are measured. Rows that start with `tenth_` are for a tenth of the ads."""
    seed, workloads = folder / "seed.pt", {}
    publish_seed(size, seed, device)
    for prefix, count in (("tenth_", size.ads // 10), ("", size.ads)):
        torch.manual_seed(0)
        start = time.perf_counter()
        catalog = generate_catalog(count, device)
        workloads[prefix] = generate_requests(catalog.ads, size.requests, size.events, size.k)
        write_parquet(catalog, folder / f"{prefix}ads")
        log.info("Generated %s ads in %.1f s.", f"{count:,}", time.perf_counter() - start)
        torch.cuda.empty_cache()
        published = time_publish(folder / f"{prefix}ads", seed, size.config(), folder / f"{prefix}model.pt", device)
        yield _named(prefix, published)

    requests, (kept, listed) = workloads[""], kept_files(size, keep)
    kept.unlink(missing_ok=True)
    kept.hardlink_to(folder / "model.pt")
    listed.write_text(json.dumps(requests))
    engine, weights = LiveEngine(folder / "model.pt", device), Weights(catalog, seed)
    yield check_answers(Model(engine), weights, requests[: size.batch])
    yield time_hybrid(engine, requests, size)
    yield time_ann(engine, requests, size)
    yield time_cache(weights, size)
    yield time_stages(engine, requests, size.turns)
    del engine, weights, catalog
    yield _named("tenth_", time_stages(LiveEngine(folder / "tenth_model.pt", device), workloads["tenth_"], size.turns))
    torch.cuda.empty_cache()
    for prefix in ("", "tenth_"):  # by now the kernels have been compiled
        yield _named(prefix, time_load(folder / f"{prefix}model.pt", requests[: size.batch], device))


def _named(prefix: str, rows: Rows) -> Rows:
    return {prefix + name: value for name, value in rows.items()}
