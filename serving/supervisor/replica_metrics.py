"""A replica's metrics of itself. They ask no database, so they go on when that is down."""

import math
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from silvergrace.serving.supervisor.replicas import Replicas


class ReplicaMetrics(Collector):
    """Readiness, lag and last contact. The last two begin with the first contact, so a start raises no alert."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready, lag, silent = self._replicas.progress()
        yield GaugeMetricFamily("silvergrace_replica_ready", "Whether this host answers requests.", int(ready))
        if silent < math.inf:
            yield GaugeMetricFamily("silvergrace_replica_lag", "Changes that this host has yet to apply.", lag)
            yield GaugeMetricFamily("silvergrace_replica_silent_seconds", "Since its last contact.", silent)
