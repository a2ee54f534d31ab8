"""The `requests` suite: what an ad server's fields add to `hybrid_b16_ms`, on the `system` suite's catalog.

Its ads also have a campaign and a bid. Each turn times every kind of request with the same users, so that the
machine's drift falls on all alike. A row that ends in `_x` is the median ratio to the plain requests of the same turn.
For `circles` the same ads are published again, a tenth of them with a circle of their own, and users have a location.
"""

import operator
import random
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.report import Rows, require
from benchmarks.system.catalog import FULL, SMALL, Catalog, Size, generate_catalog, publish_seed, write_parquet
from benchmarks.system.checks import eligible_ads
from benchmarks.system.serving import host_ms
from benchmarks.timing import WARM_UP, elapsed_ms
from benchmarks.workloads.ads import Request, generate_requests
from benchmarks.workloads.circles import generate_circles, generate_places
from silvergrace import Model
from silvergrace.live.engine import LiveEngine
from silvergrace.publish import build

LISTED, ADS_IN_CAMPAIGN = 1000, 100
FIELDS = ["bid", "campaign_id", "d"]
_USER_BATCHES = 4
_BORDER_KM = 0.0001  # within which either verdict is right

Batches = list[list[Request]]


def run(small: bool, device: torch.device) -> Rows:
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        return _measure(SMALL if small else FULL, Path(folder), device)


def _measure(size: Size, folder: Path, device: torch.device) -> Rows:
    publish_seed(size, folder / "seed.pt", device)
    torch.manual_seed(0)
    catalog, rng = generate_catalog(size.ads, device), np.random.default_rng(0)
    catalog.ads.attributes["campaign_id"] = rng.integers(size.ads // ADS_IN_CAMPAIGN, size=size.ads)
    catalog.ads.attributes["bid"] = rng.lognormal(size=size.ads).round(2)
    engine = _published(catalog, size, folder, device)
    requests = generate_requests(catalog.ads, _USER_BATCHES * size.batch, size.events, size.k)
    eligible = [eligible_ads(catalog, request).nonzero()[:, 0].cpu().numpy() for request in requests]
    kinds = workloads(requests, eligible, size)
    for kind, batches in kinds.items():
        _check(Model(engine), catalog, kind, batches[0], eligible)
    timed = {kind: (engine, batches) for kind, batches in kinds.items()}

    circles, places = generate_circles(rng, size.ads), generate_places(rng, len(requests)).tolist()
    engine = _published(catalog, size, folder, device, circles.tests(size.ads))
    requests = [one | {"user": one["user"] | {"location": place}} for one, place in zip(requests, places)]
    eligible = [ads[~np.isin(ads, circles.beyond(place, _BORDER_KM))] for ads, place in zip(eligible, places)]
    batches = workloads(requests, eligible, size)["plain"]
    _check(Model(engine), catalog, "located", batches[0], eligible)
    return _time_by_turns(timed | {"circles": (engine, batches)})


def _published(
    catalog: Catalog, size: Size, folder: Path, device: torch.device, tests: pa.Array | None = None
) -> LiveEngine:
    write_parquet(catalog, folder / "ads", tests)
    build(folder / "ads", from_model=folder / "seed.pt", config=size.config(), out=folder / "model.pt", device=device)
    shutil.rmtree(folder / "ads")
    return LiveEngine(folder / "model.pt", device)


def workloads(requests: list[Request], eligible: list[np.ndarray], size: Size) -> dict[str, Batches]:
    """A batch of each kind for every turn. No list repeats, and all candidates are eligible, so all are results."""
    draw, campaigns = random.Random(0), size.ads // ADS_IN_CAMPAIGN
    listed = min(LISTED, size.k)

    def some(count: int) -> list[int]:
        return draw.sample(range(count), min(listed, count))

    kinds = {
        "plain": lambda at: {},
        "candidates": lambda at: {"candidates": list(map(str, eligible[at][some(len(eligible[at]))]))},
        "campaigns": lambda at: {"exclude_campaigns": list(map(str, some(campaigns)))},
        "fields": lambda at: {"fields": FIELDS},
    }
    turns = [range(first, first + size.batch) for first in range(0, len(requests), size.batch)]
    turns = [turns[turn % len(turns)] for turn in range(WARM_UP + _USER_BATCHES * size.turns)]
    return {kind: [[requests[at] | more(at) for at in turn] for turn in turns] for kind, more in kinds.items()}


def _time_by_turns(kinds: dict[str, tuple[LiveEngine, Batches]]) -> Rows:
    """The whole call, and the host's own work. Each turn takes the kinds in another order."""
    times: dict[str, list[float]] = defaultdict(list)
    draw = random.Random(0)
    for row, clock in {"b16_ms": _whole_ms, "b16_host_ms": host_ms}.items():
        for turn in range(len(kinds["plain"][1])):
            for kind in draw.sample(list(kinds), len(kinds)):
                engine, batches = kinds[kind]
                times[f"{kind}_{row}"].append(clock(engine, batches[turn]))
    for kind in kinds.keys() - {"plain"}:
        times[f"{kind}_x"] = list(map(operator.truediv, times[f"{kind}_b16_ms"], times["plain_b16_ms"]))
    return {name: statistics.median(times[name][WARM_UP:]) for name in sorted(times)}


def _whole_ms(engine: LiveEngine, batch: list[Request]) -> float:
    model = Model(engine)
    return elapsed_ms(lambda: [one.ids for one in model.retrieve(batch)])


def _check(model: Model, catalog: Catalog, kind: str, batch: list[Request], eligible: list[np.ndarray]) -> None:
    cells, right = catalog.ads.attributes, []
    for request, response, allowed in zip(batch, model.retrieve(batch), eligible):
        allowed = allowed[~np.isin(cells["campaign_id"][allowed], np.array(request.get("exclude_campaigns", []), int))]
        if "candidates" in request:
            allowed = np.intersect1d(allowed, np.array(request["candidates"], int))
        ads = np.array(response.ids, int)
        right.append(np.isin(ads, allowed).all() and len(np.unique(ads)) == min(request["k"], len(allowed)))
        for name in request.get("fields", []):
            right.append(list(map(float, (response.fields or {})[name])) == cells[name][ads].tolist())
    require(all(right), f"{kind} requests get min(k, eligible) ads that are eligible, with their own fields")
