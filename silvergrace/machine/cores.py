"""How many threads to use on the CPU.

OpenMP's threads wait for each other after every operation, and spin while they wait. If one has no core, all lose a
time slice of the scheduler, and a request has hundreds of operations. So a thread too many costs far more than one
too few.

On 2 cores beside 4 busy processes (8b767c5), a request to the demo's model takes 17.5 ms with one thread, and 75.6 with
two.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from silvergrace.kernels.runtime.numba_threads import threads_at_most

_LEAST_SECONDS = 0.1  # between two readings, as the system counts in hundredths
_AT_WORK = ("user", "nice", "system", "irq", "softirq", "steal")


class Usage(NamedTuple):
    """One reading of how busy the cores have been."""

    clock: float
    cores: int  # on which this process may run
    by_others: float  # seconds that those have worked for other processes


def read_usage() -> Usage:
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(times))
    worked = sum(getattr(one, kind, 0.0) for core, one in enumerate(times) if core in allowed for kind in _AT_WORK)
    return Usage(time.monotonic(), len(allowed), worked - time.process_time())


class FreeCores:
    """Follows the cores that other processes leave, within a container's limit."""

    def __init__(self) -> None:
        self._limit = self._count = cpu_count()
        self._usage = read_usage()

    def count(self) -> int:
        if time.monotonic() - self._usage.clock >= _LEAST_SECONDS:
            before, now = self._usage, read_usage()
            free = now.cores - (now.by_others - before.by_others) / (now.clock - before.clock)
            used = min(self._count, torch.get_num_threads())
            # Others got less than they wanted while our threads crowded them, so give way by twice the excess.
            # And grow by steps, or two such processes would both take every core, and then both give way.
            wanted = min(free - max(used - free, 0), 2 * used, self._limit)
            self._usage, self._count = now, max(round(wanted), 1)
        return self._count


@contextmanager
def within_cpu_limit() -> Iterator[None]:
    """Keeps torch and BLAS to a container's cores. They would start a thread for each core of the machine."""
    limit, pools = cpu_count(), ThreadpoolController().select(user_api="blas")
    over = [pool["filepath"] for pool in pools.info() if pool["num_threads"] > limit]
    with threads_at_most(limit), pools.select(filepath=over).limit(limits=limit):
        yield
