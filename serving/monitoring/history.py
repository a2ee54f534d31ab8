"""The last hour of the inference port's traffic, from readings of the metrics' running totals."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from prometheus_client.samples import Sample

STEP_SECONDS = 10
_MINUTE, _HOUR = 60, 3600

_RESULTS = {  # the metric, and the labels that its samples must have
    "wanted": ("results_wanted_total", {}),
    "results": ("results_total", {}),
    "hybrid_results": ("results_total", {"mode": "hybrid"}),
    "hybrid_fallback": ("results_total", {"mode": "hybrid", "source": "ann"}),
}
_VERSION = {
    "batches": ("batch_size_count", {}),
    "requests": ("batch_size_sum", {}),
    "queue_depth": ("queue_depth", {}),
    **_RESULTS,
}


class TrafficPeriod(Struct):
    """The traffic between two moments."""

    start: float  # in Unix seconds
    seconds: float
    responses: dict[str, int]  # by status
    shed: dict[str, int]  # by reason
    latency_buckets: list[tuple[float, int]]  # the calls that took at most so many seconds
    slower: int  # than the last bucket
    models: dict[str, dict[str, int]]


class History(Struct):
    """The last minute and the last hour, or as much of them as the host has run."""

    minute: TrafficPeriod
    hour: TrafficPeriod
    minutes: list[TrafficPeriod]  # the hour by the clock's minutes, oldest first


class Reading(NamedTuple):
    """The running totals at one moment, by their kind and labels."""

    time: float
    uptime: float  # which gives lengths and ages, since a clock may be set
    totals: Counter[tuple[str, ...]]


def _is_inference(labels: dict[str, str]) -> bool:
    """Whether a sample is of a route that answers requests. Health probes would hide their latency."""
    return labels["route"].startswith("/predictions") or labels["route"].endswith("/infer")


def add_up(samples: Iterable[Sample]) -> Counter[tuple[str, ...]]:
    totals = Counter[tuple[str, ...]]()
    for name, labels, value, *_ in samples:
        metric = name.removeprefix("silvergrace_")
        if metric == "http_responses_total" and _is_inference(labels):
            totals["status", labels["status"]] += int(value)
        elif metric == "http_seconds_bucket":
            totals["latency", labels["le"]] += int(value) * _is_inference(labels)
        elif metric == "shed_total":
            totals["shed", labels["reason"]] += int(value)
        for field, (counted, wanted) in _VERSION.items():
            if metric == counted and wanted.items() <= labels.items():
                totals["version", labels["model"], labels["version"], field] += int(value)
    return totals


def of_version(reading: Reading, model: str, version: str) -> dict[str, int]:
    return {field: reading.totals["version", model, version, field] for field in _VERSION}


def between(earlier: Reading, later: Reading) -> TrafficPeriod:
    period = TrafficPeriod(earlier.time, later.uptime - earlier.uptime, {}, {}, [], 0, {})
    within: dict[float, int] = {}
    for key, total in later.totals.items():
        (kind, label, *rest), gain = key, total - earlier.totals[key]
        if kind == "latency":
            within[float(label)] = gain
        elif gain and kind in ("status", "shed"):
            (period.shed if kind == "shed" else period.responses)[label] = gain
        elif gain and rest[-1] in _RESULTS:
            period.models.setdefault(label, dict.fromkeys(_RESULTS, 0))[rest[-1]] += gain
    calls = within.pop(math.inf, 0)
    period.latency_buckets, period.slower = sorted(within.items()), calls - max(within.values(), default=0)
    return period


class Readings:
    """An hour's readings. Those before the last minute are thinned to the first of each of the clock's minutes."""

    def __init__(self, first: Reading) -> None:
        self._minutes, self._latest = deque([first]), deque([first])

    def add(self, reading: Reading) -> None:
        if reading.time // _MINUTE != self._minutes[-1].time // _MINUTE:
            self._minutes.append(reading)
        self._latest.append(reading)
        for kept, seconds in ((self._minutes, _HOUR), (self._latest, _MINUTE)):
            while len(kept) > 1 and reading.uptime - kept[1].uptime >= seconds:
                kept.popleft()

    def until(self, now: Reading) -> History:
        minutes = [between(*pair) for pair in itertools.pairwise([*self._minutes, now])]
        return History(between(self._latest[0], now), between(self._minutes[0], now), minutes)
