"""Finds the highest rate that a host holds, in few loads."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.http.load import Load
from benchmarks.report import Rows

_STEP_DOWN = 0.95


class Search(NamedTuple):
    """A flood shows what the host can do at any latency. Short loads then close in, and a whole one must hold."""

    flood: Load  # whose rate no host reaches
    short: Load  # the rate of this and the next is chosen
    whole: Load
    halvings: int
    tries: int  # of the whole load, each at a rate further below the last

    def best(self, apply: Callable[[Load], Rows], rate: float = 0) -> Rows:
        """The figures of the whole load that held. If none did, those of the last, with a rate of 0.

        Given a `rate`, the whole loads start from that, and no higher one is tried.
        """
        peak = apply(self.flood)["qps"]
        rate = min(rate, 1.05 * peak) or self._close_in(apply, 0.4 * peak, 1.05 * peak)
        for turn in range(1, self.tries + 1):
            if (rows := apply(self.whole._replace(rate=max(rate, 1))))["held"]:
                break
            rate *= _STEP_DOWN**turn
        return rows | {"qps": rows["qps"] * rows["held"], "any_latency_qps": peak}

    def _close_in(self, apply: Callable[[Load], Rows], low: float, high: float) -> float:
        for _ in range(self.halvings):
            middle = (low + high) / 2
            low, high = (middle, high) if apply(self.short._replace(rate=middle))["held"] else (low, middle)
        return low
