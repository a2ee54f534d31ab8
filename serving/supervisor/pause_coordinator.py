"""The supervisor's side of one model's pauses. A pause is recorded, and then each worker takes it or is killed."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from silvergrace.live.pauses import Coverage, Names, check_columns, pause_reply, resume_reply
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.rpc.channel import Failure
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.storage.pause_log import PauseChanges, PauseLog
from silvergrace.serving.supervisor.catalog_client import CatalogClient, kill_if_late, kill_unless_applied
from silvergrace.serving.worker import commands


class PauseCoordinator:
    """Applies one model's pauses and resumes to all its workers, in the log's order, whichever replica took them."""

    def __init__(
        self,
        log: PauseLog,
        clients: Mapping[str, CatalogClient],
        default: Callable[[], str],
        stored_default: Callable[[], str | None],
    ) -> None:
        """A host holds `lock` to set a default. `stored_default` reads one that another replica may have set."""
        self.log, self._clients, self._default, self._stored_default = log, clients, default, stored_default
        self.lock = asyncio.Lock()
        self.joining: dict[Child, bool] = {}  # workers that are not clients yet, and whether a pause waits for each
        self._applied: asyncio.Future[Any] = asyncio.create_task(asyncio.sleep(0))  # the last change that was sent

    def unpausable(
        self, versions: Sequence[str], strict: bool = True, columns: dict[str, bool] | None = None
    ) -> dict[str, str]:
        """The versions that lack a column which pauses name, each with one such column.

        Unless `strict`, only a column that an earlier table had counts. `columns` stand in for the log's.
        """
        missing: dict[str, str] = {}
        for column, listed in (self.log.columns if columns is None else columns).items():
            for version in versions:
                client = self._clients[version]
                if column not in client.owners and (listed or (strict and column not in client.status.columns)):
                    missing.setdefault(version, column)
        return missing

    async def pause(self, names: Names) -> dict[str, Any]:
        async with self.lock:
            child = self._clients[version := self._default()].child

            def judge() -> list[str]:
                if not names.columns():
                    return []
                if (default := self._clients.get(self._stored_default() or version)) is None:
                    raise HttpError(503, "This replica has not loaded the default version yet. Try another.")
                check_columns(names, default.status.columns)
                return default.owners

            self._send(await self.log.pause(names, judge))
            covered = self._cover(child, names)
        return pause_reply(names, await covered)

    async def resume(self, names: Names) -> dict[str, Any]:
        async with self.lock:
            child = self._clients[self._default()].child
            lifted, changes = await self.log.resume(names)
            self._send(changes)
            covered = self._cover(child, names)
        return resume_reply(names, lifted, await covered)

    async def follow(self) -> None:
        """Returns once every worker that serves has all that the log had at the call."""
        async with self.lock:
            if self.log.number is not None:
                self._send(await self.log.follow())
        await asyncio.shield(self._applied)

    def _send(self, changes: PauseChanges) -> None:
        steps: list[commands.Pause | commands.PauseOnly] = [commands.PauseOnly(changes.paused)]
        if changes.resumed is not None:
            parts = (changes.paused, True), (changes.resumed, False)
            steps = [commands.Pause(names, paused) for names, paused in parts if any(names)]
        if steps:
            awaited = self.joining | {client.child: True for client in self._clients.values()}
            replies = [(child, child.call(step)) for step in steps for child in awaited]
            self._applied = asyncio.gather(*(kill_unless_applied(one, reply) for one, reply in replies if awaited[one]))

    def _cover(self, child: Child, names: Names) -> asyncio.Task[Coverage | None]:
        """The task waits for what was sent. It gives what the names cover in a worker, unless that has died."""
        applied = self._applied

        async def finish(covered: asyncio.Future[Coverage | Failure]) -> Coverage | None:
            await asyncio.shield(applied)
            coverage = await kill_if_late(child, covered, limits.PATIENCE_SECONDS)
            return None if isinstance(coverage, Failure) else coverage

        return asyncio.create_task(finish(child.call(commands.Cover(names))))
