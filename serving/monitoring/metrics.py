"""What front ends and workers count. The supervisor adds it up for /metrics, through `shared_metrics`."""

import functools
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, Summary

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_VERSION = ("model", "version")

RESPONSES = Counter("silvergrace_http_responses", "Responses of the inference port.", ["route", "status"])
LATENCY = Histogram("silvergrace_http_seconds", "From a call's headers to its response.", ["route"], buckets=_SECONDS)
STAGES = Histogram("silvergrace_stage_seconds", "Time in each stage.", [*_VERSION, "stage"], buckets=_SECONDS)
REQUESTS = Summary("silvergrace_request_seconds", "From a request's parsing to its end.", [*_VERSION, "outcome"])
LAST_REQUEST = Gauge("silvergrace_last_request_timestamp_seconds", "When the last request ended.", _VERSION)
BATCH_SIZE = Histogram("silvergrace_batch_size", "Requests in a batch.", _VERSION, buckets=(1, 2, 4, 8, 16, 32, 64))
QUEUE_DEPTH = Gauge("silvergrace_queue_depth", "Requests that await an answer.", _VERSION)
SHED = Counter("silvergrace_shed", "Requests refused for want of capacity.", ["reason"])
WANTED = Counter("silvergrace_results_wanted", "The sum of k over answered requests.", [*_VERSION, "mode"])
RESULTS = Counter("silvergrace_results", "Items returned.", [*_VERSION, "mode", "source"])
ATTRIBUTES = Counter("silvergrace_user_attributes", "Attributes in requests.", [*_VERSION, "known"])
WITHHELD = Gauge("silvergrace_withheld_items", "Upserted items not served.", _VERSION)
DROPPED = Counter("silvergrace_exposures_dropped", "Requests that were not enrolled, as the state was too far behind.")


@functools.cache
def series(metric: Any, *labels: str | int) -> Any:
    """A cached `metric.labels`, which takes longer than the count itself. No label may come from a client."""
    return metric.labels(*labels)
