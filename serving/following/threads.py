"""The threads that keep a follower up to date, through a fork and until the process ends."""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from silvergrace.serving.following.follower import Follower
from silvergrace.serving.storage.interface import EDITS, PAUSES, STATE
from silvergrace.serving.storage.sqlite.witness import WITNESS
from silvergrace.serving.storage.state import open_reader
from silvergrace.text.messages import last_line

FOLDER_POLL_SECONDS = 0.1
DATABASE_POLL_SECONDS = 1.0  # a database also says when it has changed
RETRY_SECONDS = 0.5
_EXIT_SECONDS = 10

log = logging.getLogger("silvergrace")


class FollowerThreads:
    """A thread for the pauses and one for the edits. They close the follower's reader when they end."""

    _threads: list[threading.Thread]
    _wake: dict[str, threading.Event]  # by partition

    def __init__(self, follower: Follower) -> None:
        self.follower, self._stopped = follower, False
        self._steps = {PAUSES: follower.read_pauses, EDITS: follower.read_edits}
        self._inherited: list[object] = []
        self._marks = b""  # a folder's witness file, before `take_pauses` last read
        self._start()
        _running.add(self)

    def stop(self) -> None:
        """Has the threads end. It waits for nothing, so a finalizer may call it."""
        self._stopped = True
        for event in self._wake.values():
            event.set()

    def join(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def keep_running(self) -> None:
        """In a forked process, catches up and starts threads of its own. One that never asks opens no connection."""
        if not self._threads:
            with self.follower.editing:
                if not self._threads and not self._stopped:
                    self._inherited.append(self.follower.reader)  # closing it would hang up on the parent
                    self.follower.reader = open_reader(self.follower.location)
                    for partition in self._steps:
                        self._attempt(partition)
                    self._start()

    def take_pauses(self) -> None:
        """Applies a folder's new pauses now, as it announces none. A host marks each commit before its 200."""
        if isinstance(folder := self.follower.location, Path) and not self._stopped:
            with contextlib.suppress(OSError):  # which the threads meet too, and report
                if (marks := (folder / WITNESS).read_bytes()) != self._marks and self._attempt(PAUSES):
                    self._marks = marks

    def forget(self) -> None:
        """Notes that this process is a fork, which has none of the threads."""
        self._threads, self._wake = [], {}

    def _start(self) -> None:
        def wake(news: str) -> None:
            for partition, event in self._wake.items():
                if news in (partition, STATE):  # which is also the news after a lost connection
                    event.set()

        self._wake = {partition: threading.Event() for partition in self._steps}
        unwatch = self.follower.reader.watch(wake)
        self._threads = [
            threading.Thread(target=self._follow, args=(partition, unwatch), name="silvergrace-follower", daemon=True)
            for partition in self._steps
        ]
        for thread in self._threads:
            thread.start()

    def _follow(self, partition: str, unwatch: Callable[[], None]) -> None:
        follower, wake, succeeded = self.follower, self._wake[partition], True
        poll = FOLDER_POLL_SECONDS if isinstance(follower.location, Path) else DATABASE_POLL_SECONDS
        while follower.lost is None:
            wake.wait(poll if succeeded else RETRY_SECONDS)
            wake.clear()
            if self._stopped:
                break
            succeeded = self._attempt(partition)
            if partition == PAUSES and any(follower.resumed) and not follower.failures:
                self._wake[EDITS].set()
        unwatch()
        follower.reader.close()

    def _attempt(self, partition: str) -> bool:
        follower = self.follower
        try:
            self._steps[partition]()
        except Exception as error:
            if not follower.failures:
                log.warning("The model %s cannot follow %s: %s", follower.name, follower.location, error)
            follower.failures[partition] = f"{last_line(error)}."
            return False
        follower.failures.pop(partition, None)
        return True


_running = weakref.WeakSet[FollowerThreads]()
_forking = threading.local()


def _before_fork() -> None:
    """Waits for any reading to end, so that the child inherits no half of a change and no lock that is held."""
    _forking.held = list(_running)
    for one in _forking.held:
        one.follower.editing.acquire()
        one.follower.pausing.acquire()


def _after_fork(is_child: bool) -> None:
    for one in vars(_forking).pop("held"):
        if is_child:
            one.forget()
        one.follower.pausing.release()
        one.follower.editing.release()


@atexit.register
def _stop_all() -> None:
    """Ends the threads first, as one that is inside torch while Python shuts down aborts the process."""
    for one in list(_running):
        one.stop()
        one.join(_EXIT_SECONDS)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
