"""The `system` suite's ads with bids: what the boosts add to a request, and how long a feed of bids takes over HTTP.

One file is published. The time without boosts is that of the same loaded layers, less the boosts and the value model.
The ads have no events, so they share one trend, which is still read for each. Bids have four decimals.
"""

import copy
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.http.host import Host, start_host
from benchmarks.loopback import call
from benchmarks.report import Rows, require
from benchmarks.system.catalog import FULL, SMALL, Catalog, Size, generate_catalog, publish_seed, write_parquet
from benchmarks.system.checks import Weights, eligible_ads
from benchmarks.system.serving import batches_of
from benchmarks.timing import median_ms
from benchmarks.workloads.ads import Request, generate_requests
from silvergrace import Model
from silvergrace.live.engine import LiveEngine
from silvergrace.publish import build

FEEDS, FEED_SHARE, ROUNDS = 11, 100, 3  # each feed changes one ad in 100
ABSURD_BID = 1e30


def run(small: bool, device: torch.device) -> Rows:
    size, random = SMALL if small else FULL, np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder, ExitStack() as stack:
        torch.manual_seed(0)
        catalog = generate_catalog(size.ads, device)
        requests = generate_requests(catalog.ads, size.requests, size.events, size.k)
        catalog.ads.attributes["bid"] = _draw_bids(random, size.ads)
        path = _publish(catalog, size, Path(folder), device)
        with ThreadPoolExecutor(1) as thread:  # the host warms up meanwhile, and is idle before any clock starts
            starting = thread.submit(stack.enter_context, start_host(path, device))
            engine = LiveEngine(path, device)
            boosted, plain = Model(engine), Model(_without_boosts(engine))
            batches = batches_of(requests, size.batch, "hybrid")
            _check_answers(engine, plain, Weights(catalog, Path(folder, "seed.pt")), batches[0])
        rows = _time_boosts(boosted, plain, batches, size.turns)
        return rows | _time_feeds(starting.result(), catalog, requests[0], random)


def _draw_bids(random: np.random.Generator, count: int) -> np.ndarray:
    return random.lognormal(0, 1.5, count).round(4).clip(min=1e-4)


def _publish(catalog: Catalog, size: Size, folder: Path, device: torch.device) -> Path:
    publish_seed(size, folder / "seed.pt", device, trend=True)
    write_parquet(catalog, folder / "ads")
    config = size.config() | {"value": {"formula": "bid * relevance"}}
    build(folder / "ads", from_model=folder / "seed.pt", config=config, out=folder / "ads.pt", device=device)
    torch.cuda.empty_cache()
    return folder / "ads.pt"


def _without_boosts(engine: LiveEngine) -> LiveEngine:
    """An engine over the same buffers, as a model without trend or a formula would search them."""
    pipeline, lists = copy.copy(engine.module.pipeline), copy.copy(engine.module.pipeline.lists)
    lists._modules = lists._modules | {"boosted": None}
    pipeline._modules = pipeline._modules | {"boost": None, "value": None, "lists": lists}
    plain = copy.copy(engine)
    plain.snapshot = copy.copy(engine.snapshot)
    plain.snapshot.executor = engine.executor_for(pipeline)
    return plain


def _check_answers(engine: LiveEngine, plain: Model, weights: Weights, batch: list[Request]) -> None:
    boost, tasks, catalog = engine.module.pipeline.boost, engine.module.pipeline.tasks, weights.catalog
    require(boost is not None and boost.trend is not None and boost.worth is not None, "the model has both boosts")
    assert boost is not None
    assert tasks is not None
    history = torch.tensor([list(map(int, request["history"])) for request in batch], device=engine.device)
    (_, users), errors = weights.encode(history), []
    for b, (request, ours, theirs) in enumerate(zip(batch, Model(engine).retrieve(batch), plain.retrieve(batch))):
        eligible, ads = eligible_ads(catalog, request).cpu().numpy(), np.array(ours.ids, int)
        count, found = min(request["k"], int(eligible.sum())), (ads, np.array(theirs.ids, int))
        require(all(len({*some}) == count and eligible[some].all() for some in found), "both return k eligible ads")
        seen, candidates = weights.describe(history[b, None]), weights.describe(history.new_tensor(ads)[None])
        scores = weights.ranker(users.last[b, None], users.query[b, None], seen, candidates)[0] + boost.table[0, 0]
        relevance = ((scores.detach().double() - tasks.level) / tasks.temperature).sigmoid().cpu().numpy()
        errors.append(np.log(ours.scores / (catalog.ads.attributes["bid"][ads] * relevance)))
    tolerance = 0.02 / tasks.temperature  # what the `system` suite allows a score
    require(bool(np.median(np.abs(np.concatenate(errors))) < tolerance), "a score is the ad's bid times its relevance")


def _time_boosts(boosted: Model, plain: Model, batches: list[list[Request]], turns: int) -> Rows:
    def time_of(model: Model) -> float:
        return median_ms(lambda turn: [one.ids for one in model.retrieve(batches[turn % len(batches)])], turns)

    with_boosts, without = np.median([(time_of(boosted), time_of(plain)) for _ in range(ROUNDS)], 0).tolist()
    return {"boosted_hybrid_b16_ms": with_boosts, "plain_hybrid_b16_ms": without, "boosts_x": with_boosts / without}


def _time_feeds(host: Host, catalog: Catalog, request: Request, random: np.random.Generator) -> Rows:
    bids, route, seconds = catalog.ads.attributes["bid"], host.route.replace("predictions", "catalog"), []
    eligible = np.flatnonzero(eligible_ads(catalog, request).cpu().numpy())

    def ask(**fields: Any) -> list[int]:
        return list(map(int, host.ask(json.dumps(request | fields).encode())["ids"]))

    lost = int(random.choice(np.setdiff1d(eligible, ask(mode="hybrid"))))
    for feed in range(FEEDS):
        ads = random.choice(len(bids), len(bids) // FEED_SHARE, replace=False)
        ads[np.argmax(ads == lost)] = lost
        bids[ads] = _draw_bids(random, len(ads))
        bids[lost] = ABSURD_BID if feed == FEEDS - 1 else bids[lost]
        items = [{"item_id": str(ad), "bid": bid} for ad, bid in zip(ads.tolist(), bids[ads].tolist())]
        body, start = json.dumps({"items": items, "create": False}).encode(), time.perf_counter()
        status, reply = call(host.management_port, f"{route}/upsert", body)
        seconds.append(time.perf_counter() - start)
        require(status == 200 and json.loads(reply)["updated"] == len(ads), f"feed {feed} changes all its ads")

    require(all(ask(mode=mode)[0] == lost for mode in ("ann", "hybrid", "generative")), "a raised bid brings its ad in")
    floor = np.sort(bids[eligible])[-min(request["k"] // 2, len(eligible))]
    passing = ask(mode="ann", filter=" AND ".join(filter(None, [request["filter"], f"bid >= {floor:.4f}"])))
    require(set(passing) == set(eligible[bids[eligible] >= floor].tolist()), "a filter reads the new bids")
    (version,) = json.loads(call(host.management_port, route)[1])["versions"].values()
    require(version["fresh_items"] == 0, "every bid was written in place")
    return {"bids_first_s": seconds[0], "bids_s": statistics.median(seconds[1:]), "bids_worst_s": max(seconds)}
