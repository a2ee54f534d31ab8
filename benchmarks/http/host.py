"""`silvergrace serve` as a user starts it, with its default settings."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from benchmarks.loopback import call, free_ports, serving
from benchmarks.report import WrongAnswerError, require
from silvergrace import Response


class Work(NamedTuple):
    """What the host has done since it started."""

    requests: float
    batches: float
    cpu_seconds: float


class Host(NamedTuple):
    """A running host."""

    port: int
    management_port: int
    metrics_port: int
    route: str
    process: psutil.Process

    def work(self) -> Work:
        metrics = call(self.metrics_port, "/metrics")[1].decode()
        requests, batches = (
            sum(map(float, re.findall(rf"^silvergrace_batch_size_{total}\b.* (\S+)$", metrics, re.MULTILINE)))
            for total in ("sum", "count")
        )
        times = [process.cpu_times() for process in [self.process, *self.process.children(recursive=True)]]
        return Work(requests, batches, sum(one.user + one.system for one in times))

    def check(self, bodies: Sequence[bytes], expected: Sequence[Response]) -> None:
        """Fails unless the host agrees with `expected`, which were retrieved one at a time."""
        # A larger batch may round otherwise in bfloat16, which moves some candidates across the beam's cut.
        for at_once, needed in ((1, 0.99), (len(bodies), 0.95)):
            with ThreadPoolExecutor(at_once) as threads:
                least = min(map(agreement, threads.map(self.ask, bodies), expected))
            require(least >= needed, f"{at_once} at a time, each answer is that of `retrieve` (at least {least:.3f})")

    def ask(self, body: bytes) -> dict[str, Any]:
        status, answer = call(self.port, self.route, body)
        if status != 200:
            raise WrongAnswerError(f"the host answered {status}: {answer!r}")
        return json.loads(answer)


def agreement(found: dict[str, Any], expected: Response) -> float:
    """The share of the ids that both have, with the same score. It is 0 if the mode or the count differs."""
    if found["mode"] != expected.mode or len(found["ids"]) != len(expected.ids):
        return 0
    if not expected.ids:
        return 1
    _, ours, theirs = np.intersect1d(found["ids"], expected.ids, return_indices=True)
    return np.isclose(np.array(found["scores"])[ours], expected.scores[theirs], 0, 0.02).sum() / len(expected.ids)


@contextmanager
def start_host(model: Path, device: torch.device, *more: str) -> Iterator[Host]:
    port, management_port, metrics_port = free_ports(3)
    options = {"device": device, "port": port, "management-port": management_port, "metrics-port": metrics_port}
    command = [sys.executable, "-m", "silvergrace", "serve", model, *(f"--{name}={options[name]}" for name in options)]
    with serving([*command, *more], port, "/v2/health/ready") as pid:
        yield Host(port, management_port, metrics_port, f"/predictions/{model.stem}", psutil.Process(pid))
