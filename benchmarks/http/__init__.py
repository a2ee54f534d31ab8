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
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.batches import device_ms, retrieve_ms, whole_batches
from benchmarks.http import handlers
from benchmarks.http.host import Host, start_host
from benchmarks.http.load import Clients, Load, numbered, start_clients
from benchmarks.http.models import long_ids, publish, with_uuids
from benchmarks.http.search import Search
from benchmarks.report import Rows, gathered
from benchmarks.system import catalog
from benchmarks.workloads.ads import Request
from silvergrace import Model, Response
from silvergrace.live.engine import LiveEngine
from silvergrace.serving import limits

log = logging.getLogger("silvergrace")

_CHECKED_FROM = 10**9  # the serials of the filters that are checked, which no load reaches
_DEVICE_BATCHES = 4


class Plan(NamedTuple):
    """The catalog, the clients and the loads of one run."""

    size: catalog.Size
    processes: int
    connections: int  # of each process
    search: Search


FULL = Plan(catalog.FULL, 4, 320, Search(Load(100_000, 1, 1.5), Load(0, 0.3, 1.2, 50), Load(0, 0.5, 20, 50), 5, 4))
# A busy CPU can promise no latency.
SMALL = Plan(catalog.SMALL, 1, 8, Search(Load(20_000, 0, 0.6), Load(0, 0, 0.1), Load(0, 0, 0.6), 1, 1))


def run(small: bool, device: torch.device) -> Rows:
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        return gathered(_measure(SMALL if small else FULL, Path(folder), device))


def _measure(plan: Plan, folder: Path, device: torch.device) -> Iterator[Rows]:
    store, checked = folder / "store", 2 * plan.size.batch
    path = store / "ads" / "1.pt"
    requests = publish(plan.size, folder, path, device)
    long_requests = with_uuids(path, store / "uuids" / "1.pt", requests)
    engine = LiveEngine(path, device)
    model = Model(engine)
    with start_clients(plan.processes, plan.connections) as clients, start_host(store, device) as whole_host:
        for name, route, mode, asked in (
            ("ann", "ads", "ann", requests),
            ("ann_uuid", "uuids", "ann", long_requests),
            ("hybrid", "ads", "hybrid", requests),
        ):
            host, short = whole_host._replace(route=f"/predictions/{route}"), _distinct(requests, mode)
            expected = [model.retrieve([request])[0] for request in short[:checked]]
            if route == "uuids":
                expected = list(map(_with_long_ids, expected))
            host.check([json.dumps(one).encode() for one in _distinct(asked[:checked], mode)], expected)
            bodies = [json.dumps(request | {"mode": mode}).encode() for request in asked]
            rows = plan.search.best(functools.partial(_apply, host, clients, bodies))
            if route == "ads":  # while the host is idle
                rows |= _shares(engine, short, rows, plan.size.turns)
            yield {f"{name}_{figure}": value for figure, value in rows.items() if figure != "held"}
    enough = requests * math.ceil((plan.size.turns + 1) * limits.BATCH / len(requests))  # each with its own filter
    by_mode = {mode: _distinct(enough, mode) for mode in ("ann", "hybrid")}
    yield from handlers.measure(path, model, by_mode, plan.size.turns)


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
