"""A worker's side of the catalog: it takes the supervisor's commands, and catches up with the state."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from silvergrace.live.feeds import CELL_STATE
from silvergrace.live.number_edits import Numbers
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.storage.edit_log import edits_since
from silvergrace.serving.storage.interface import Reader
from silvergrace.serving.storage.pause_log import pauses_since
from silvergrace.serving.storage.state import open_reader
from silvergrace.serving.worker import commands
from silvergrace.serving.worker.dispatcher import Dispatcher


class EditHandler(Dispatcher):
    """Runs the supervisor's commands for one version. `apply` runs one on its catalog, be that local or sharded."""

    def __init__(
        self, load: commands.Load, apply: Callable[[Any], Any], reader: Callable[[bytes], Reader] | None = None
    ) -> None:
        super().__init__(load.name, load.version)
        self._times, self._apply = load.times, apply
        self._seen = 0  # when the last of the state's edits that it has read was written
        self._warm = False
        self._reader = reader or functools.cache(open_reader)
        self._withheld = 0  # of the prepared edit's items

    def execute(self, command: commands.WorkerCommand) -> Any:
        match command:
            case commands.RestorePauses(state):
                if state:
                    self._apply(commands.Pause(pauses_since(self._reader(state), self._name).paused, True))
            case commands.CatchUp(state):
                return self.catch_up(state)
            case commands.FollowEdits(state, since):
                self._seen = max(self._seen, since)
                self._follow(state)
                return self._apply(commands.ReportStatus())
            case commands.Prepare():
                prepared = self._apply(command)
                self._withheld = prepared.withheld_count
                return prepared
            case commands.Commit():
                return self._commit()
            case _:
                return self._apply(command)

    def catch_up(self, state: bytes | None) -> CatalogStatus:
        if self._follow(state) or not self._warm:
            self._apply(commands.Warm())
            self._warm = True
        return self._apply(commands.ReportStatus())

    def _follow(self, state: bytes | None) -> bool:
        """Applies the state's new edits, all at once, and says whether there were any."""
        if state is None:
            return False
        fed = False

        def stage(numbers: Numbers) -> None:
            nonlocal fed
            fed = True
            self._apply(commands.StageNumbers.of(numbers, self._times))

        try:
            edits, last = edits_since(self._reader(state), self._name, self._times, self._seen, stage, self._states)
        except Exception:
            self._apply(commands.Abort())
            raise
        if edits or fed:
            for changes in commands.chunks(edits):
                self._apply(commands.Stage(changes))
            self.execute(commands.Prepare(self._times, strict=False))
            self._commit()
        self._seen = max(self._seen, last)
        return bool(edits or fed)

    def _states(self, ids: list[str], names: list[str]) -> np.ndarray:
        parts = [
            self._apply(commands.LookUpCells(some, names)) for some in commands.chunks(ids, commands.NUMBERS_AT_ONCE)
        ]
        return np.frombuffer(b"".join(parts), CELL_STATE).reshape(len(ids), len(names))

    def _commit(self) -> CatalogStatus:
        self._apply(commands.Commit())
        status = self._apply(commands.ReportStatus())
        series(metrics.WITHHELD, self._name, self._version).set(status.withheld_count)
        if self._withheld:
            log("items withheld", logging.WARNING, model=self._name, version=self._version, count=self._withheld)
        return status
