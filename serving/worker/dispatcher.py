"""Runs a worker's or a shard's commands in threads, and turns their errors into replies."""

import asyncio
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import Failure, Result
from silvergrace.serving.worker.commands import ThreadedCommand
from silvergrace.text.messages import last_line

_usual_intervals: list[float] = []  # Python's switch interval, once for each long step that is under way
_counting = threading.Lock()


class Dispatcher:
    """The threads that run one version's commands. A subclass says what each command does."""

    def __init__(self, name: str, version: str, start_thread: Callable[[], None] | None = None) -> None:
        self._name, self._version = name, version
        self.threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1, initializer=start_thread))

    def execute(self, command: Any) -> Any:
        """Runs a command in the calling thread."""
        raise NotImplementedError

    def submit(self, command: ThreadedCommand[Result]) -> asyncio.Future[Result | Failure]:
        return asyncio.wrap_future(self.threads[command.thread].submit(self._attempt, command))

    def _attempt(self, command: ThreadedCommand[Result]) -> Result | Failure:
        try:
            is_long = command.thread in ("edit", "list")
            return self._execute_sharing_the_gil(command) if is_long else self.execute(command)
        except Exception as error:
            if command.in_step:
                self._die(error)
            return self._failure(error)

    def _execute_sharing_the_gil(self, command: ThreadedCommand[Result]) -> Result:
        """Runs a long step. Serving gives up the GIL many times a batch, and would wait 5 ms for it each time."""
        with _counting:
            _usual_intervals.append(_usual_intervals[0] if _usual_intervals else sys.getswitchinterval())
            sys.setswitchinterval(limits.SWITCH_SECONDS)
        try:
            return self.execute(command)
        finally:
            with _counting:
                if len(_usual_intervals) == 1:
                    sys.setswitchinterval(_usual_intervals[0])
                _usual_intervals.pop()

    def _die(self, error: Exception) -> NoReturn:
        log("change failed", logging.ERROR, error, model=self._name, version=self._version)
        os._exit(1)

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, InputError | HttpError):
            return Failure.of(error)
        log("order failed", logging.ERROR, error, model=self._name, version=self._version)
        return Failure(500, f"Version {self._version} failed: {type(error).__name__}: {last_line(error)}.")
