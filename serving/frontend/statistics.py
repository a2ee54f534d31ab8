"""Triton's statistics extension: what front ends count for it, and how the supervisor reports that.

The statistics count requests, except that `compute_infer` counts batches, and `batch_stats` is empty.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from prometheus_client import Metric

from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc.channel import Command

Version = tuple[str, str]  # a model's name, and one of its versions

_DURATIONS = {  # each of Triton's, with our metric and the value of its last label
    "success": ("request_seconds", "success"),
    "fail": ("request_seconds", "fail"),
    "queue": ("stage_seconds", "queue"),
    "compute_input": ("stage_seconds", "encode"),
    "compute_infer": ("stage_seconds", "model"),
    "compute_output": ("stage_seconds", "respond"),
}
_NO_CACHE = {field: {"count": 0, "ns": 0} for field in ("cache_hit", "cache_miss")}


class ReadStatistics(Command[list[dict[str, Any]]]):
    """Asks the supervisor, which alone sees every process's metrics, for these versions' statistics."""

    versions: list[Version]


def count(name: str, version: str, succeeded: bool, seconds: float) -> None:
    """Counts a request that has been answered or refused."""
    series(metrics.REQUESTS, name, version, "success" if succeeded else "fail").observe(seconds)
    series(metrics.LAST_REQUEST, name, version).set(time.time())


def report(families: Iterable[Metric], versions: Iterable[Version]) -> list[dict[str, Any]]:
    """The `model_stats` of these versions."""
    totals: Any = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name.removeprefix("silvergrace_"), *sample.labels.values()] = sample.value

    def describe(name: str, version: str) -> dict[str, Any]:
        durations = {
            field: {
                "count": int(totals[f"{metric}_count", name, version, label]),
                "ns": round(1e9 * totals[f"{metric}_sum", name, version, label]),
            }
            for field, (metric, label) in _DURATIONS.items()
        }
        return {
            "name": name,
            "version": version,
            "last_inference": round(1e3 * totals["last_request_timestamp_seconds", name, version]),
            "inference_count": durations["success"]["count"],
            "execution_count": int(totals["batch_size_count", name, version]),
            "inference_stats": durations | _NO_CACHE,
            "batch_stats": [],  # batches are counted only by ranges of size
        }

    return [describe(*one) for one in versions]
