"""Progress bars and the time of each stage, on standard error."""

import logging
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track as rich_track

T = TypeVar("T")

_NOTICEABLE_SECONDS = 2

log = logging.getLogger("silvergrace")
_host_log = logging.getLogger("silvergrace.serving")  # which has a handler where standard error carries only JSON


@contextmanager
def stage(name: str, doing: str) -> Iterator[None]:
    """Logs how long a block took, with `stage` and `seconds` fields, so that a log file shows progress too."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    level = logging.INFO if seconds >= _NOTICEABLE_SECONDS else logging.DEBUG
    log.log(level, "%s took %.1f s.", doing, seconds, extra={"stage": name, "seconds": seconds})


def track(steps: Iterable[T], description: str, total: int | None = None) -> Generator[T, None, None]:
    """Yield the steps under a bar. It is drawn only on a terminal, and not by a host or a rank whose log is off."""
    console = Console(stderr=True)
    hidden = log.disabled or not console.is_terminal or bool(_host_log.handlers)
    yield from rich_track(steps, escape(description), total, console=console, transient=True, disable=hidden)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """Shows a bar of no length while a block runs."""
    with closing(track((step for step in [None]), description)) as steps:
        next(steps)
        yield
