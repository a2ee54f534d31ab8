"""The engine of `load(path, state=, name=)`. It answers only while it is up to date with the state."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from silvergrace.errors import InputError, StaleError
from silvergrace.live.editor import Editor
from silvergrace.live.edits import Edit, PublishedRow
from silvergrace.live.engine import LiveEngine
from silvergrace.live.times import VersionTimes
from silvergrace.request.parsing import Request
from silvergrace.runtime.engine import Pending
from silvergrace.runtime.index import IndexSnapshot, Prepared
from silvergrace.serving.following.follower import Follower
from silvergrace.serving.following.threads import FollowerThreads
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.edit_log import whole_edits
from silvergrace.serving.storage.interface import EDITS, STATE
from silvergrace.serving.storage.location import parse_location
from silvergrace.serving.storage.model_repository import age_of
from silvergrace.serving.storage.models import check_name
from silvergrace.serving.storage.state import open_reader


class FollowingEngine(LiveEngine):
    """An engine that is caught up with a state once it is made, and follows it until `threads.stop`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | torch.device | None,
        backend: str,
        state: str | os.PathLike[str] | None,
        name: str | None,
    ) -> None:
        if not isinstance(state, str | os.PathLike) or not os.fspath(state):
            raise InputError("state: give the folder or the URL that `serve --state` names, or leave out name.")
        location = parse_location(os.fspath(state))
        location = location.absolute() if isinstance(location, Path) else location  # the process may change its folder
        with contextlib.ExitStack() as on_failure:
            reader = on_failure.enter_context(contextlib.closing(open_reader(location)))
            try:
                with reader.checked_snapshot(STATE):
                    name = check_name(reader, location, name)
                super().__init__(path, device, backend)
                times = VersionTimes.of(self.manifest, reader.now() / 10**6 - age_of(Path(path)))
                self._editor = _ReadOnlyEditor(self, times)
                self.follower = Follower(self, location, reader, name, times)
                for _ in range(2):  # the first edits may take long
                    self.follower.read_pauses()
                    self.follower.read_edits()
                self.follower.check()
            except (HttpError, StaleError) as error:
                raise InputError(str(error)) from None
            self.threads = FollowerThreads(self.follower)
            on_failure.pop_all()

    def check(self) -> None:
        self.threads.keep_running()
        self.follower.check()

    def prepare_parsed(self, request: Request, lenient: bool = False) -> Prepared:
        self.check()  # or a filter on a column that it has yet to get would pass for the caller's mistake
        return super().prepare_parsed(request, lenient)

    def submit(self, requests: Sequence[Prepared]) -> Pending:
        self.threads.keep_running()
        self.threads.take_pauses()
        self.follower.check()
        return super().submit(requests)


class _ReadOnlyEditor(Editor):
    """Reads an item's edits from the state. It takes no change, which would hold in this process alone."""

    def __init__(self, engine: FollowingEngine, times: VersionTimes) -> None:
        super().__init__(engine)
        self._engine, self.times = engine, times

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        follower = self._engine.follower
        raise InputError(
            f"this model follows {follower.location}, and takes no change of its own. Send it to the host, under "
            f"/catalog/{follower.name}/."
        )

    pause = resume = upsert = delete = _refuse

    def warmup(self) -> IndexSnapshot:
        with self._engine.follower.editing:
            return super().warmup()

    def _edits_of(self, ids: Sequence[str], published_rows: Sequence[PublishedRow]) -> dict[str, Edit]:
        self._engine.check()
        follower = self._engine.follower
        try:
            with follower.reader.snapshot(EDITS) as database:
                return whole_edits(database, follower.name, ids)
        except HttpError as error:
            raise StaleError(str(error)) from None

    def item(self, item_id: str) -> dict[str, Any]:
        with self._engine.follower.editing:  # before the editor's own lock, as in `warmup`
            return super().item(item_id)
