"""Brings one engine's catalog up to date with a state, by the steps that a host's worker takes.

Pauses and edits are read apart, so that no pause waits for a large edit. Between the two, whatever stops an ad goes
first: an edit is shown only after the pauses that were made before it, and a resume only after such edits.
"""

import threading
import time
from typing import Any

from silvergrace.errors import InputError, StaleError
from silvergrace.live.engine import LiveEngine
from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.serving.storage.edit_log import last_written
from silvergrace.serving.storage.interface import EDITS, PAUSES, Reader
from silvergrace.serving.storage.location import Location
from silvergrace.serving.storage.models import check_name
from silvergrace.serving.storage.pause_log import pauses_since
from silvergrace.serving.worker import commands
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.edit_handler import EditHandler
from silvergrace.serving.worker.local_catalog import LocalCatalog
from silvergrace.serving.worker.process import describe
from silvergrace.text.messages import last_line, shown

MAX_STALE_SECONDS = 30.0

_NONE = Names([], [], [])


def _now() -> float:
    """Seconds, by a clock that goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Follower:
    """One model's place in a state. One thread may `read_pauses` while another does `read_edits`."""

    def __init__(self, engine: LiveEngine, location: Location, reader: Reader, name: str, times: VersionTimes) -> None:
        self.location, self.reader, self.name, self.times = location, reader, name, times
        self.editing, self.pausing = threading.RLock(), threading.RLock()  # taken in this order, around any reading
        self.resumed = _NONE  # in the state, and not yet here
        self.failures: dict[str, str] = {}  # why the last reading of a partition failed
        self.lost: str | None = None  # why it can never catch up again
        self._catalog, self._owners = engine.catalog, describe(engine, "").owners
        self._local = LocalCatalog(engine, KnownAttributes(engine.module.codec))
        self._handler = EditHandler(commands.Load(name, "", "", times, None, ""), self._apply, lambda _: self.reader)
        self._state_id: str | None = None
        self._number: int | None = None  # of the last entry that it has read in the log of pauses
        self._written = 0  # when the last edit that it has applied was
        self._due = _NONE  # those of `resumed` that were read before the edits last were
        self._columns: dict[str, bool] = {}  # as in `PauseChanges`
        self._current = dict.fromkeys((PAUSES, EDITS), float("-inf"))  # until when it has each one's changes

    def check(self) -> None:
        """Raises unless the catalog is known to have had all the state's changes a short time ago."""
        if self.lost is not None:
            raise StaleError(self.lost)
        if (age := _now() - min(self._current.values())) > MAX_STALE_SECONDS:
            cause = next(iter(self.failures.copy().values()), "It is still reading or applying changes.")
            raise StaleError(f"The model is {age:.0f} s behind {self.location}, so it could serve stopped ads. {cause}")
        for column, listed in self._columns.items():
            if column not in self._owners and (listed or column not in self._catalog.columns()):
                raise StaleError(
                    f"The model has no column {column}, so the ads that pauses stop by it would serve. Publish a table "
                    "that has the column, or resume those pauses."
                )

    def read_pauses(self) -> None:
        """Applies the new pauses. The resumes it leaves to `read_edits`."""
        with self.pausing:
            began, changes = _now(), pauses_since(self.reader, self.name, self._number)
            if changes.number < (self._number or 0):
                raise self._lose("lacks pauses that it had, so it was replaced or restored")
            if changes.resumed is None:  # which is also how a move or a drop shows
                try:
                    check_name(self.reader, self.location, self.name)
                except InputError:
                    raise self._lose(f"no longer knows {shown(self.name)}, which was moved or dropped") from None
                resumed, due = Names(*map(list, self._catalog.paused)), _NONE
            else:  # one that is resumed again may have been edited while it was paused again
                resumed = Names(*(list({*old, *new}) for old, new in zip(self.resumed, changes.resumed)))
                due = self._due.without(changes.resumed)
            if any(changes.paused):
                self._catalog.pause(changes.paused)
            self.resumed, self._due = resumed.without(changes.paused), due.without(changes.paused)
            self._number, self._columns, self._current[PAUSES] = changes.number, changes.columns, began

    def read_edits(self) -> None:
        """Applies the new edits, and then the resumes that had been read before them."""
        with self.editing:
            with self.pausing:
                began, self._due = _now(), self.resumed
            with self.reader.snapshot(EDITS) as database:
                (state_id,) = database.execute("SELECT state FROM commits").fetchone()
                written = last_written(database, self.name)
            if written < self._written or self._state_id not in (None, state_id):
                raise self._lose(
                    "lacks edits that it had, so it was replaced or restored, or the model moved or dropped"
                )
            if written > self._written:
                try:
                    self._handler.execute(commands.FollowEdits(b"", 0))
                finally:
                    self._local.execute(commands.Abort())
            self._state_id, self._written, self._current[EDITS] = state_id, written, began
            with self.pausing:
                if any(self._due):
                    self._catalog.pause(self._due, False)
                    self.resumed, self._due = self.resumed.without(self._due), _NONE

    def _apply(self, command: commands.CatalogCommand) -> Any:
        if not isinstance(command, commands.Commit):
            return self._local.execute(command)
        self.read_pauses()
        try:
            return self._local.execute(command)
        except Exception as error:
            raise self._lose(f"has an edit that failed half way: {last_line(error)}") from error

    def _lose(self, reason: str) -> StaleError:
        self.lost = self.lost or f"{self.location} {reason}. Load the model again."
        return StaleError(self.lost)
