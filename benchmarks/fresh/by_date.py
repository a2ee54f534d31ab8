"""Trains on a log up to a cut, and replays the events after it, beside SASRec and two baselines that only count."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

import silvergrace
from benchmarks.fresh.sasrec import sasrec
from benchmarks.report import Rows, require
from silvergrace.publish import build
from silvergrace.publish.compare.cases import CaseBuilder, Cases
from silvergrace.publish.compare.flow import compare
from silvergrace.publish.tables import read_events, read_items, read_users
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.cleaning import clean_events
from silvergrace.publish.training.metrics import find_ranks
from silvergrace.text.times import to_seconds

CANDIDATES = 256
REACH = 5  # a user's events that count as visited together, and the newest of a history that are looked up


class Split(NamedTuple):
    """A data set, and the span of it that is replayed."""

    folder: str
    cut: datetime
    span: timedelta
    exclude_seen: bool
    refreshed: timedelta | None = None  # the age of a model that is also brought up to the cut


SPLITS = {
    "globo": Split("globo", datetime(2017, 10, 5, 15), timedelta(hours=1), True, timedelta(days=1)),
    "retail": Split("online-retail", datetime(2011, 11, 10), timedelta(days=14), False),
}


def by_date(data: Path, split: Split, options: dict[str, Any]) -> Rows:
    """`options` are those of `build`. The catalog is the items that had an event before the cut."""
    folder, path, device = data / split.folder, options["out"], options["device"]
    log, items, users = (pq.read_table(folder / f"{name}.parquet") for name in ("events", "items", "users"))

    def publish(cut: datetime, **changes: Any) -> tuple[pa.Table, float]:
        """The catalog, and the seconds that it took."""
        earlier = log.filter(pc.less(log["timestamp"], pa.scalar(cut, log["timestamp"].type)))
        seen, began = items.filter(pc.is_in(items["item_id"], earlier["item_id"].unique())), time.perf_counter()
        build(seen, events=earlier, users=users, **options | changes)
        return seen, time.perf_counter() - began

    rows, old, refreshed = Rows(), path.with_name("old.pt"), path.with_name("refreshed.pt")
    if split.refreshed:  # the old model comes first, so neither of the two that are compared compiles the kernels
        _, rows["first_publish_s"] = publish(split.cut - split.refreshed, out=old)
        _, rows["refresh_s"] = publish(split.cut, from_model=old, out=refreshed)
    items, rows["publish_s"] = publish(split.cut)

    after, until = to_seconds(split.cut), to_seconds(split.cut + split.span)
    report = compare(
        path,
        log,
        users=users,
        exclude_seen=split.exclude_seen,
        after=after,
        until=until,
        out=path.parent,
        device=device,
    )
    rows |= {f"{arm}_recall10": figures["recall@10"] for arm, figures in report["arms"].items()}
    rows |= {f"{arm}_recall100": report["arms"][arm]["recall@100"] for arm in ("hybrid", "ann")}

    catalog = read_items(items)
    events = clean_events(read_events(log, catalog))
    cases, _ = CaseBuilder(events, catalog.ids, read_users(users), split.exclude_seen, "").events_between(after, until)
    numbers = {item_id: number for number, item_id in enumerate(catalog.ids.to_pylist())}

    def served(model: Path, k: int) -> list[list[int]]:
        responses = silvergrace.load(model, device).retrieve(request | {"k": k} for request in cases.requests)
        return [[numbers[item_id] for item_id in response.ids] for response in responses]

    agreed = abs(_recall(served(path, 100), cases, 10) - rows["hybrid_recall10"]) < 0.002
    require(agreed, "`retrieve` gives the figure of `compare`")
    if split.refreshed:
        rows["refreshed_recall10"] = _recall(served(refreshed, 100), cases, 10)
        rows["refresh_share"] = rows["refresh_s"] / rows["publish_s"]
    # By default a request for half as many results has that many candidates. With one for each, they are returned.
    one_each = {"retrieval": {"candidates_per_result": 1}}
    build(items, from_model=path, config=one_each, out=path, device=device)
    rows["candidates_recall256"] = _recall(served(path, CANDIDATES), cases, CANDIDATES)

    peers = events, cases, numbers, after, report["protocol"]["trending_half_life_s"]
    trending, covisited = _counted(*peers)
    rows["trending_recall256"] = _recall(trending, cases, CANDIDATES)
    learned = sasrec(*peers, device, options["seed"], options["epochs"])
    for name, found in {"covisitation": covisited, "sasrec": learned}.items():
        if found is not None:
            rows |= {f"{name}_recall{k}": _recall(found, cases, k) for k in (10, CANDIDATES)}
    return rows


def _recall(found: Iterable[Any], cases: Cases, k: int) -> float:
    rows = np.full((len(cases), k), -1)
    for row, items in zip(rows, found):
        row[: len(items[:k])] = items[:k]
    return float((find_ranks(rows, cases.owners, cases.targets).places < k).mean())


def _counted(
    events: Events, cases: Cases, numbers: dict[str, int], cut: float, half_life: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each request's items by their recent events, and by how often those lately came soon after its newest items.

    Co-visitation falls back on the former where it knows nothing.
    """
    count, users = len(numbers), events.users()
    known = (events.times < cut) & (events.items < count)
    weights = np.exp2((events.times - cut).clip(max=0) / half_life) * known
    recent, pairs = np.bincount(events.items, weights, count)[:count], sparse.csr_array((count, count))
    for gap in range(1, REACH + 1):
        at = gap + np.flatnonzero((users[gap:] == users[:-gap]) & known[gap:] & known[:-gap])
        pairs += sparse.csr_array((weights[at] / gap, (events.items[at - gap], events.items[at])), (count, count))
    shares, trending, covisited = recent / recent.sum(), list[np.ndarray](), list[np.ndarray]()
    for request in cases.requests:
        newest = [numbers[item_id] for item_id in request["history"] if item_id in numbers][::-1][:REACH]
        followers = pairs[newest].toarray() if newest else np.zeros((0, count))
        chances = (followers + shares) / (followers.sum(1, keepdims=True) + 1)
        for found, scores in (
            (trending, shares.copy()),
            (covisited, 0.5 ** np.arange(len(newest)) @ chances + 1e-3 * shares),
        ):
            scores[[numbers[item_id] for item_id in request["exclude"] if item_id in numbers]] = -1
            best = np.argpartition(-scores, min(CANDIDATES, count - 1))[:CANDIDATES]
            found.append(best[np.argsort(-scores[best])])
    return trending, covisited
