"""How the children's metrics reach the supervisor: each counts in a block of memory that the two share.

prometheus_client's own multiprocess mode needs a folder, where a full disk kills a process that counts and a cleaner
erases the counts. This keeps its format, in files that have no name and no disk.
"""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import Metric, values
from prometheus_client.mmap_dict import MmapedDict
from prometheus_client.registry import Collector


def _path(block: int) -> str:
    return f"/proc/self/fd/{block}"


def count_in(block: int) -> None:
    """Has every metric that this process defines from now on keep its values in the block."""
    shared, lock = MmapedDict(_path(block)), threading.Lock()

    class Value:
        def __init__(
            self, kind: str, family: str, name: str, names: Sequence[str], labels: Sequence[str], text: str, **_: Any
        ) -> None:
            self._key = json.dumps([family, text, kind, name, dict(zip(names, labels, strict=True))])
            with lock:
                self._value = shared.read_value(self._key)[0]

        def inc(self, amount: float) -> None:
            with lock:
                self._value += amount
                shared.write_value(self._key, self._value, 0)

        def set(self, value: float, timestamp: float | None = None) -> None:
            with lock:
                self._value = value
                shared.write_value(self._key, value, 0)

        def get(self) -> float:
            return self._value

    values.ValueClass = Value


def _read(block: int) -> list[tuple[str, float]]:
    return [(key, value) for key, value, *_ in MmapedDict.read_all_values_from_file(_path(block))]


def _is_time(key: str) -> bool:
    return key.partition(",")[0].endswith('_timestamp_seconds"')


def _add(totals: defaultdict[str, float], key: str, value: float) -> None:
    totals[key] = max(totals[key], value) if _is_time(key) else totals[key] + value


class ChildMetrics(Collector):
    """The sums of the children's metrics, and the latest of their times. One that has ended loses its other gauges."""

    def __init__(self) -> None:
        self._blocks: set[int] = set()
        self._ended: defaultdict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    def open(self) -> int:
        """Makes a block for a new child."""
        block = os.memfd_create("silvergrace-metrics")
        MmapedDict(_path(block)).close()  # which gives it a header, so that it can be read at any time
        with self._lock:
            self._blocks.add(block)
        return block

    def close(self, block: int) -> None:
        with self._lock:
            self._blocks.remove(block)
            for key, value in _read(block):
                if json.loads(key)[2] != "gauge" or _is_time(key):
                    _add(self._ended, key, value)
            os.close(block)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            totals = self._ended.copy()
            for block in self._blocks:
                for key, value in _read(block):
                    _add(totals, key, value)
        families: dict[str, Metric] = {}
        below: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for key, value in totals.items():  # a histogram makes its buckets in ascending order, and so they come here
            family, text, kind, name, labels = json.loads(key)
            metric = families.get(family) or families.setdefault(family, Metric(family, text, kind))
            if name != f"{family}_bucket":
                metric.add_sample(name, labels, value)
                continue
            others = {label: one for label, one in labels.items() if label != "le"}
            below[series := (family, *others.values())] += value
            metric.add_sample(name, labels, below[series])
            if labels["le"] == "+Inf":
                metric.add_sample(f"{family}_count", others, below[series])
        return families.values()


CHILDREN = ChildMetrics()
