"""Pauses, upserts and listings through `silvergrace serve`, while it answers a light, steady load."""

import gc
import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.json import decode, encode

from benchmarks.http.host import Host
from benchmarks.live.ads import CAMPAIGN, Probe, Upserts
from benchmarks.live.plan import Plan
from benchmarks.loopback import call
from benchmarks.report import Rows, WrongAnswerError, require
from benchmarks.workloads.ads import Request

_MOST_CONNECTIONS = 128
_PAGE = 100  # ads, by default


def time_changes(
    plan: Plan, host: Host, name: str, fresh: Upserts, later: list[Upserts], requests: list[Request]
) -> Iterator[Rows]:
    """Times changes and listings. Bodies and answers are made beforehand, as this process also sends the load."""

    def change(action: str, body: bytes) -> float:
        """Milliseconds from sending it to its 200."""
        start = time.perf_counter()
        status, answer = call(host.management_port, f"/catalog/{name}/{action}", body)
        if status != 200:
            raise WrongAnswerError(f"the host answered {status} to {action}: {answer!r}")
        return 1000 * (time.perf_counter() - start)

    def upsert(body: bytes, probe: Probe) -> float:
        taken = change("upsert", body)
        require(probe.agrees(host.ask(encode(probe.request))["ids"]), f"after {taken:.0f} ms, the new ads are served")
        return taken

    def pause(field: str, key: np.ndarray, request: bytes) -> float:
        """Times a pause of the best ad. `key` is what `field` names each ad by."""

        def served() -> np.ndarray:
            return key[np.array(host.ask(request)["ids"], np.int64)]

        body = encode({field: [str(victim := served()[0])]})
        taken = change("pause", body)
        if victim in served():
            raise WrongAnswerError(f"the request after the pause of {body!r} still returned it")
        change("resume", body)
        return taken

    def listing(**parameters: str) -> tuple[float, int, list[str]]:
        """A page's milliseconds, count and ids."""
        start = time.perf_counter()
        status, answer = call(host.management_port, f"/catalog/{name}/items?{urlencode(parameters)}")
        taken = 1000 * (time.perf_counter() - start)
        if status != 200:
            raise WrongAnswerError(f"the host answered {status} to the listing {parameters}: {answer!r}")
        found = decode(answer)
        return taken, found["count"], [one["item"]["item_id"] for one in found["items"]]

    def page(count: int, ids: list[str], **parameters: str) -> float:
        """Times a page of the listing, whose query matches `count` ads and gives these."""
        taken, *found = listing(**parameters)
        if found != [count, ids]:
            raise WrongAnswerError(f"the listing {parameters} did not count {count:,} ads and give the right ones")
        return taken

    def count_serving(filter: str, count: int) -> float:
        """Times the count that the console shows before it pauses a campaign."""
        taken, serving, _ = listing(filter=filter, status="serving", limit="0")
        if serving + listing(filter=filter, status="out_of_flight", limit="0")[1] != count:
            raise WrongAnswerError(f"the statuses of {filter} did not add up to {count:,} ads")
        return taken

    edges = [0, *range(plan.batch, plan.fresh, plan.bulk), plan.fresh]
    first, *bulk = _bodies(plan, fresh, edges, requests)
    timed = [_bodies(plan, one, [0, plan.batch], requests)[0] for one in later]
    ads = np.arange(max(plan.size.ads, fresh.ids.max() + 1))
    campaign_of = ads // plan.campaign
    campaign_of[fresh.ids] = fresh.catalog.ads.attributes[CAMPAIGN]
    load = [encode(request) for request in requests]
    # In turn, the best ad of all and the best fresh one.
    asked = [load[turn] if turn % 2 else encode(first[1].request) for turn in range(plan.pauses)]
    gc.freeze()  # a collection that walked all of torch would pass for the host's latency

    with _steady_load(host, load, plan.load_qps, "bulk_") as loaded:
        yield {"first_upsert_ms": (taken := upsert(*first))}
        yield {"upsert_all_s": (taken + sum(upsert(*one) for one in bulk)) / 1000}
    yield loaded
    with _steady_load(host, load, plan.load_qps, "pause_") as loaded:
        yield _spread("pause", [pause("item_ids", ads, one) for one in asked])
        yield _spread("pause_campaign", [pause("campaign_ids", campaign_of, one) for one in asked])
    yield loaded
    with _steady_load(host, load, plan.load_qps, "upsert_") as loaded:
        yield _spread("upsert_1000", [upsert(*one) for one in timed])
    yield loaded
    for one in later:
        campaign_of = np.pad(campaign_of, (0, max(0, one.ids.max() + 1 - len(campaign_of))))
        campaign_of[one.ids] = one.catalog.ads.attributes[CAMPAIGN]
    listed = np.union1d(np.arange(plan.size.ads), np.concatenate([one.ids for one in (fresh, *later)]))
    turns = listed[:: len(listed) // plan.pauses][: plan.pauses]
    campaigns = {
        f"{CAMPAIGN} = {campaign_of[ad]}": sorted(map(str, listed[campaign_of[listed] == campaign_of[ad]]))
        for ad in turns
    }
    texts = pc.cast(pa.array(listed), pa.string())
    pages = {str(ad): _first(texts.filter(pc.greater(texts, str(ad)))) for ad in turns}
    with _steady_load(host, load, plan.load_qps, "list_") as loaded:
        yield _spread("list", [page(len(listed), ids, after=after) for after, ids in pages.items()])
        yield _spread("list_campaign", [page(len(ids), ids[:_PAGE], filter=text) for text, ids in campaigns.items()])
        yield _spread("list_serving", [count_serving(text, len(ids)) for text, ids in campaigns.items()])
    yield loaded


def _first(ids: pa.Array) -> list[str]:
    return ids.take(pc.bottom_k_unstable(ids, _PAGE)).to_pylist() if len(ids) else []


def _bodies(plan: Plan, upserts: Upserts, edges: list[int], requests: list[Request]) -> list[tuple[bytes, Probe]]:
    rows = upserts.rows()
    return [
        (encode({"items": rows[start:stop]}), upserts.probe(plan, requests, slice(stop - plan.batch, stop)))
        for start, stop in itertools.pairwise(edges)
    ]


def _spread(name: str, times: list[float]) -> Rows:
    return {f"{name}_ms": statistics.median(times), f"{name}_worst_ms": max(times)}


@contextmanager
def _steady_load(host: Host, bodies: list[bytes], qps: float, prefix: str) -> Iterator[Rows]:
    """Sends requests meanwhile, and fills the rows at the end.

    A request's time runs from when it was due, so that a stall counts in full.
    """
    rows: Rows = {}
    stop = threading.Event()

    def send(body: bytes, due: float) -> tuple[float, bool]:
        try:
            failed = call(host.port, host.route, body)[0] != 200
        except (OSError, HTTPException):
            failed = True
        return 1000 * (time.perf_counter() - due), failed

    def pace() -> list[tuple[float, bool]]:
        with ThreadPoolExecutor(_MOST_CONNECTIONS) as clients:
            sent: list[Future[tuple[float, bool]]] = []
            for body, due in zip(itertools.cycle(bodies), itertools.count(time.perf_counter(), 1 / qps)):
                if stop.wait(due - time.perf_counter()) and sent:
                    break
                sent.append(clients.submit(send, body, due))
        return [one.result() for one in sent]

    with ThreadPoolExecutor(1) as pacer:
        outcomes = pacer.submit(pace)
        try:
            yield rows
        finally:
            stop.set()
    times, failed = np.array(outcomes.result()).T
    p50, p99 = np.percentile(times, [50, 99])
    figures = {"requests": len(times), "failed": failed.sum(), "p50_ms": p50, "p99_ms": p99}
    rows |= {f"{prefix}load_{name}": float(value) for name, value in figures.items()}
