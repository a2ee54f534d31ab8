"""The `http` suite: the `system` suite's model behind `silvergrace serve`, loaded from other processes over loopback.

Requests arrive at random, whether or not earlier ones were answered, and no filter comes twice. A row's figures are
those of the highest rate at which, for 20 seconds, no request failed and the 99th percentile was under 50 ms.

`device_share` divides that rate by the rate of the device alone at batch 64.
"""

import dataclasses
import functools
import json
import logging
import math
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.batches import device_ms, retrieve_ms, whole_batches
from benchmarks.http import handlers
from benchmarks.http.host import Host, start_host
from benchmarks.http.load import Clients, Load, numbered, start_clients
from benchmarks.http.models import add_to_store, long_ids, published, with_uuids, write_uuids
from benchmarks.http.search import Search
from benchmarks.report import Rows, gathered
from benchmarks.system import catalog
from benchmarks.workloads.ads import Request
from silvergrace import InputError, Model, Response
from silvergrace.live.engine import LiveEngine
from silvergrace.serving import limits

log = logging.getLogger("silvergrace")

_CHECKED_FROM = 10**9  # the serials of the filters that are checked, which no load reaches
_DEVICE_BATCHES = 4
_SERVED = {"ann": ("ads", "ann"), "ann_uuid": ("uuids", "ann"), "hybrid": ("ads", "hybrid")}  # the model and the mode
ROWS = [*_SERVED, *handlers.MODES]


class Plan(NamedTuple):
    """The catalog, the clients and the loads of one run."""

    size: catalog.Size
    processes: int
    connections: int  # of each process
    search: Search


FULL = Plan(catalog.FULL, 4, 320, Search(Load(100_000, 1, 1.5), Load(0, 0.3, 1.2, 50), Load(0, 0.5, 20, 50), 5, 4))
# A busy CPU can promise no latency.
SMALL = Plan(catalog.SMALL, 1, 8, Search(Load(20_000, 0, 0.6), Load(0, 0, 0.1), Load(0, 0, 0.6), 1, 1))


def run(small: bool, rows: list[str] | None, keep: Path | None, device: torch.device) -> Rows:
    """Measures the `rows`, or all. The published files stay in `keep`, where a later run finds them."""
    wanted = read_rows(rows or ROWS)
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="silvergrace-", dir=keep) as folder:
        return gathered(_measure(SMALL if small else FULL, wanted, keep or Path(folder), Path(folder), device))


def read_rows(rows: list[str]) -> dict[str, float]:
    """Each row's name, and the rate to start from if it is written as `ann=15000`, or else 0."""
    wanted = {}
    for row in rows:
        name, _, rate = row.partition("=")
        if (name := name.removesuffix("_qps")) not in ROWS:
            raise InputError(f"--rows: there is no row {name}. Choose from: {' '.join(ROWS)}.")
        if rate and not (rate.isdecimal() and name in _SERVED):
            raise InputError(f"--rows: expected a whole rate for one of {', '.join(_SERVED)}, and got {row}.")
        wanted[name] = float(rate or 0)
    return wanted


def _measure(plan: Plan, wanted: dict[str, float], keep: Path, folder: Path, device: torch.device) -> Iterator[Rows]:
    path, requests = published(plan.size, keep, device)
    served, store = {name: rate for name, rate in wanted.items() if name in _SERVED}, folder / "store"
    for route in {_SERVED[name][0] for name in served}:
        add_to_store(store, route, path if route == "ads" else write_uuids(path))
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:  # as each takes seconds, and nothing is timed yet
            loading = threads.submit(LiveEngine, path, device)
            if served:
                starting = threads.submit(stack.enter_context, start_clients(plan.processes, plan.connections))
                host = stack.enter_context(start_host(store, device))
        engine = loading.result()
        for name, rate in served.items():
            rows = _serve(plan, engine, host, starting.result(), requests, name, rate)
            yield {f"{name}_{figure}": value for figure, value in rows.items() if figure != "held"}
    enough = requests * math.ceil((plan.size.turns + 1) * limits.BATCH / len(requests))  # each with its own filter
    for name, mode in handlers.MODES.items():
        if name in wanted:
            yield handlers.measure(name, path, Model(engine), _distinct(enough, mode), plan.size.turns)


def _serve(
    plan: Plan, engine: LiveEngine, host: Host, clients: Clients, requests: list[Request], name: str, rate: float
) -> Rows:
    (route, mode), checked, model = _SERVED[name], 2 * plan.size.batch, Model(engine)
    host, short = host._replace(route=f"/predictions/{route}"), _distinct(requests, mode)
    expected = [model.retrieve([request])[0] for request in short[:checked]]
    if route == "uuids":
        expected, requests = list(map(_with_long_ids, expected)), with_uuids(requests)
    host.check([json.dumps(one).encode() for one in _distinct(requests[:checked], mode)], expected)
    bodies = [json.dumps(request | {"mode": mode}).encode() for request in requests]
    rows = plan.search.best(functools.partial(_apply, host, clients, bodies), rate)
    return rows | _shares(engine, short, rows, plan.size.turns) if route == "ads" else rows  # while the host is idle


def _distinct(requests: list[Request], mode: str) -> list[Request]:
    numbers = enumerate(requests, _CHECKED_FROM)
    return [one | {"mode": mode, "filter": numbered(one["filter"], serial)} for serial, one in numbers]


def _with_long_ids(response: Response) -> Response:
    return dataclasses.replace(response, ids=long_ids(response.ids))


def _apply(host: Host, clients: Clients, bodies: list[bytes], load: Load) -> Rows:
    before = host.work()
    outcome = clients.apply(host.port, host.route, bodies, load)
    after = host.work()
    rows = outcome._asdict() | {
        "connections": clients.processes * clients.connections,
        "batch": (after.requests - before.requests) / max(after.batches - before.batches, 1),
        "host_cores": (after.cpu_seconds - before.cpu_seconds) / outcome.seconds,
    }
    log.info("%.0f a second: %s", load.rate, ", ".join(f"{name} {value:.5g}" for name, value in rows.items()))
    return rows


def _shares(engine: LiveEngine, requests: list[Request], rows: Rows, turns: int) -> Rows:
    """The host's rate over that of `retrieve` at the same batch, and over that of the device alone at a full one."""
    batch = max(round(rows["batch"]), 1)
    direct = 1000 * batch / retrieve_ms(Model(engine), requests, batch, turns)
    batches = whole_batches(
        [engine.prepare(one).encoded for one in requests[: _DEVICE_BATCHES * limits.BATCH]], limits.BATCH
    )
    alone = 1000 * len(batches[0]) / device_ms(engine.snapshot.executor, batches, turns)
    return {
        "retrieve_qps": direct,
        "share": rows["qps"] / direct,
        "device_qps": alone,
        "device_share": rows["qps"] / alone,
    }
