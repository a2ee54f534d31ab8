"""The `soak` suite: a host under every mode, bad requests, upserts, deletes and pauses, a promotion and a kill.

Every answer is held to a plain record of the changes. At the end every ad is checked, and again after a restart.

It also fails if memory or open files grow.
"""

import logging
import os
import statistics
import tempfile
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa
import torch

from benchmarks.http.host import Host, start_host
from benchmarks.loopback import call
from benchmarks.report import Rows, require
from benchmarks.soak.ads import PUBLISHED, Ads
from benchmarks.soak.traffic import NAME, Traffic
from benchmarks.system.catalog import SMALL, publish_seed
from silvergrace.publish import build

log = logging.getLogger("silvergrace")

_CLIENTS, _STEPS = 4, 60
_PROMOTED_AT, _KILLED_AT, _SETTLED_AT = 6, 12, 24  # steps
_SPARE_MB, _SPARE_FILES = 32, 32  # by which the end may exceed the middle, as caches fill and edits come and go
_NEEDED = ["ann_requests", "generative_requests", "hybrid_requests", "bad_requests", "upserts", "deletes", "pauses"]


class Sample(NamedTuple):
    """What all the host's processes hold, without libraries. The memory that they share counts once."""

    mb: float
    files: float


def run(seconds: float, device: torch.device) -> Rows:
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        store, ads, config = Path(folder, "store"), Ads.published(), SMALL.config()
        publish_seed(SMALL, seed := Path(folder, "seed.pt"), device)
        (store / NAME).mkdir(parents=True)
        rows = list(map(ads.row, range(PUBLISHED)))
        for version, ordered in (("1", rows), ("2", rows[::-1])):  # so that their ads have other rows
            build(
                pa.Table.from_pylist(ordered),
                from_model=seed,
                config=config,
                out=store / NAME / f"{version}.pt",
                device=device,
            )
        with start_host(store, device) as host:  # on version 2
            samples = _soak(traffic := Traffic(host, ads), seconds)
            counts = dict(traffic.counts)
            traffic.check_every_ad()
        with start_host(store, device) as traffic.host:
            traffic.check_every_ad()
    require(all(map(counts.get, _NEEDED)), "no ineligible ad came and no change was lost, in traffic of every kind")
    require(100 * counts.get("shed", 0) < counts["ann_requests"], "the host shed almost nothing")
    return {"shed": 0, "cut_by_the_kill": 0} | counts | require_flat(samples[_SETTLED_AT:])


def require_flat(samples: list[Sample]) -> Rows:
    """Compares the median of the samples' first third with that of their last."""
    third = len(samples) // 3
    first, last = (Sample(*map(statistics.median, zip(*part))) for part in (samples[:third], samples[-third:]))
    require(last.mb <= first.mb + _SPARE_MB, f"memory is flat ({first.mb:.0f} MB, and then {last.mb:.0f})")
    require(
        last.files <= first.files + _SPARE_FILES, f"open files are flat ({first.files:.0f}, and then {last.files:.0f})"
    )
    return {"memory_mb": last.mb, "memory_growth_mb": last.mb - first.mb, "files_growth": last.files - first.files}


def _soak(traffic: Traffic, seconds: float) -> list[Sample]:
    samples = []
    with ThreadPoolExecutor(_CLIENTS + 1) as pool:
        clients = [pool.submit(traffic.change), *(pool.submit(traffic.ask, seed) for seed in range(_CLIENTS))]
        try:
            for step in range(_STEPS):
                if wait(clients, seconds / _STEPS, FIRST_EXCEPTION).done:
                    break
                if step == _PROMOTED_AT:
                    status, _ = call(traffic.host.management_port, f"/models/{NAME}/1/set-default", b"", "PUT")
                    require(status == 200, "another version became the default")
                if step == _KILLED_AT:
                    _kill_a_front_end(traffic)
                samples.append(_sample(traffic.host))
        finally:
            traffic.stop.set()
    for client in clients:
        client.result()
    return samples


def _kill_a_front_end(traffic: Traffic) -> None:
    victim = next(child for child in traffic.host.process.children() if "frontend.process" in child.cmdline())
    traffic.kills += 1
    victim.kill()
    while victim.is_running():
        time.sleep(0.05)
    traffic.kills += 1


def _sample(host: Host) -> Sample:
    sizes, files, shared = [], 0, {}
    for process in [host.process, *host.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            memory, links = process.memory_info(), list(Path(f"/proc/{process.pid}/fd").iterdir())
            sizes.append(memory.rss - memory.shared)
            files += len(links)
            for link in links:
                with suppress(FileNotFoundError):  # it has been closed
                    if os.readlink(link).startswith("/memfd:"):
                        shared[link.stat().st_ino] = link.stat().st_size
    log.info("MB in each process: %s; shared: %.1f.", [round(size / 1e6) for size in sizes], sum(shared.values()) / 1e6)
    return Sample((sum(sizes) + sum(shared.values())) / 1e6, files)
