"""Clocks. Every time is in milliseconds, from a host clock that waits for the device."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from silvergrace.runtime.graphs import capture

WARM_UP = 2


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def elapsed_ms(call: Callable[..., object], *arguments: object) -> float:
    wait()
    start = time.perf_counter()
    call(*arguments)
    wait()
    return 1000 * (time.perf_counter() - start)


def median_ms(call: Callable[[int], object], turns: int) -> float:
    """The median time of `call`, which is given the number of its turn, by which it changes its input."""
    times = [elapsed_ms(call, turn) for turn in range(WARM_UP + turns)]
    return statistics.median(times[WARM_UP:])


def captured(call: Callable[[], object], device: torch.device, pool: Any = None) -> Callable[[], object]:
    """On a GPU, the call as a CUDA graph."""
    if device.type != "cuda":
        return call
    return capture(lambda: call() is None, pool or torch.cuda.graph_pool_handle())  # the result's memory is let go


def replayed_ms(calls: Sequence[Callable[[], object]], turns: int, device: torch.device) -> float:
    """The median time of the calls in turn, each as a graph of its own."""
    pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
    replays = [captured(call, device, pool) for call in calls]
    for replay in replays:
        replay()  # a graph's first launch also uploads it
    return median_ms(lambda turn: replays[turn % len(replays)](), turns)


def kernel_ms(call: Callable[[int], object], inputs: int, turns: int, device: torch.device) -> float:
    """The time of a call too short for the host's clock: one graph runs it on each of its `inputs`."""
    replay = captured(lambda: [call(index) is None for index in range(inputs)], device)
    return median_ms(lambda _: replay(), turns) / inputs


def profile_ms(call: Callable[[int], object], turns: int) -> dict[str, float]:
    """The GPU's time for one call, by kernel, longest first. Empty on a CPU."""
    if not torch.cuda.is_available():
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for turn in range(turns):
            call(turn)
        wait()
    totals: Counter[str] = Counter()
    for event in profile.key_averages():
        totals[event.key] += event.device_time_total
    return {name: total / 1000 / turns for name, total in totals.most_common() if total}


class _StageTimes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if "stage" in vars(record):
            self.seconds[vars(record)["stage"]] = vars(record)["seconds"]


@contextmanager
def stage_seconds() -> Iterator[dict[str, float]]:
    """Fills with the seconds that `publish` logs for each stage."""
    log, stages = logging.getLogger("silvergrace"), _StageTimes()
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(stages)
    try:
        yield stages.seconds
    finally:
        log.removeHandler(stages)
        log.setLevel(level)
