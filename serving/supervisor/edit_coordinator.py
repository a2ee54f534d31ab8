"""The supervisor's side of one model's catalog. A change is recorded, and then each worker takes it or is killed.

A worker that is killed comes back from the edit log. So once a change is acknowledged, none that serves lacks it.
Replicas take turns to edit, and each first applies the others' edits, so every merge is with the latest rows.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.rows import Row
from silvergrace.errors import InputError
from silvergrace.live.changes import Upserts, plan_deletes, plan_settling, plan_upserts
from silvergrace.live.edits import Change, Edit, witnessed
from silvergrace.live.feeds import FeedPlan, plan_feed
from silvergrace.live.number_edits import Numbers, concat_numbers, ids_in
from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import unwrap
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.storage.edit_log import EditLog
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.catalog_client import CatalogClient
from silvergrace.serving.supervisor.pause_coordinator import PauseCoordinator
from silvergrace.serving.worker import commands

_EMPTY_PAUSE = commands.Pause(Names([], [], []), True)
_SETTLED_AT_ONCE = 10_000  # items, after which other edits have their turn


class Defaults(Protocol):
    """Says which version of a model is the default."""

    def default(self, name: str) -> str:
        """On this host."""

    def stored_default(self, name: str) -> str | None:
        """In a state that replicas share. Call it in a thread."""

    async def refresh(self, name: str) -> None:
        """Returns once the two are the same, or raises."""


class _Superseded(Exception):
    """The version that was settling the edits is no longer the default."""


class EditCoordinator:
    """Orders one model's edits, and applies them to all its loaded versions.

    Its tasks are cancelled only when the host stops: aiohttp lets a handler finish after its client has left.
    """

    def __init__(self, state: State, name: str, defaults: Defaults) -> None:
        self.edit_log, self._state, self._defaults = EditLog(state, name), state, defaults
        self._default = functools.partial(defaults.default, name)
        self.clients: dict[str, CatalogClient] = {}  # by version, even while it restarts
        stored = functools.partial(defaults.stored_default, name)
        self.pauses = PauseCoordinator(PauseLog(state, name), self.clients, self._default, stored)
        self._queue, self._editing = asyncio.Lock(), asyncio.Lock()  # for this host's turn, and to change its workers
        self._last = 0  # when the last edit that all clients have was written
        self._settled: CatalogClient | None = None  # the default, once its table has begun to settle the edits
        self._settling: asyncio.Task[None]

    async def add_worker(self, version: str, child: Child, times: VersionTimes, owners: list[str]) -> None:
        """Gives a worker every change so far, and from then on every later one. Only then may it be routed to."""
        async with self.pauses.lock:
            await self.pauses.log.begin()
        self.pauses.joining[child] = False
        try:
            # A pause that is both in the log and sent is applied twice, in order, which comes to the same.
            unwrap(await child.call(commands.RestorePauses(self.edit_log.location)))
            status = unwrap(await child.call(commands.CatchUp(self.edit_log.location)))  # leaving little for the lock
            client = CatalogClient(child, times, owners, status)
            async with self._editing:
                client.status = await client.call(commands.CatchUp(self.edit_log.location))
                for _ in range(2):  # the first clears its backlog, and the second the pauses that did not wait for it
                    await client.call(_EMPTY_PAUSE)
                    self.pauses.joining[child] = True
                await asyncio.to_thread(self._state.storage.verify)  # or the worker may have read an older state
                self.clients[version] = client
        finally:
            del self.pauses.joining[child]

    def remove_worker(self, child: Child) -> None:
        for version in [version for version, client in self.clients.items() if client.child is child]:
            del self.clients[version]

    async def follow(self) -> None:
        """Returns once every worker that serves has all the edits that the state had at the call."""
        if (self.clients or self.pauses.joining) and await self.edit_log.last_written() > self._last:
            async with self._editing:
                await self._catch_up()

    async def upsert(self, given: Feed | Sequence[Row], create: bool) -> tuple[Upserts, dict[str, CatalogStatus]]:
        """Applies rows unless the default version refuses them. It also returns what each version withholds."""
        if self.clients[self._default()] is not self._settled:
            await self.settle()
        async with self._turn() as at:
            default = self.clients[self._default()]
            plan = await self._plan(given, default, at, create) if isinstance(given, Feed) else FeedPlan.of_rows(given)
            ids = [row.item_id for row in plan.rows]
            published_rows, edits = await default.look_up(ids), await self._edits_of(ids)
            upserts = await asyncio.to_thread(
                lambda: plan.joined(plan_upserts(plan.rows, edits, published_rows, default.times, at, create))
            )
            changes = await self._witness_newer(upserts.changes, default)
            return upserts, await self._apply(changes, at, default, numbers=plan.numbers)

    async def delete(self, ids: Sequence[str]) -> None:
        async with self._turn() as at:
            default, published_rows = self.clients[self._default()], None
            with contextlib.suppress(HttpError):  # it is restarting, and will settle what is left
                published_rows = await default.look_up(ids)
            edits = await self._edits_of(ids)
            await self._apply(await asyncio.to_thread(plan_deletes, ids, edits, published_rows, default.times, at), at)

    def settle(self) -> asyncio.Future[None]:
        """Ends the edits that the default version's table has settled, for it and for all later versions.

        It also records those that were folded into it from another state, so that they outlive the next publish.
        The default has been chosen already, so a failure is only logged. The next upsert or start tries again.
        """
        if (default := self.clients[self._default()]) is not self._settled:
            self._settled, self._settling = default, asyncio.create_task(self._settle_all(default))
        return asyncio.shield(self._settling)

    async def _settle_all(self, default: CatalogClient) -> None:
        try:
            await self.pauses.log.note_listed(default.owners)
            async with self._turn(default):  # so that it sees an edit that the earlier default is judging
                pass
            folded = await default.folded_ids()
            ids = await asyncio.to_thread(self.edit_log.unsettled, default.times, folded)
            for buckets in await asyncio.to_thread(self.edit_log.number_groups):
                ids += await self._settle_numbers(buckets, default)
            ids = list(dict.fromkeys(ids))
            for first in range(0, len(ids), _SETTLED_AT_ONCE):
                await self._settle(ids[first : first + _SETTLED_AT_ONCE], default)
        except _Superseded:
            self._settled = None
        except (HttpError, InputError) as error:
            self._settled = None
            log("edits not settled", logging.ERROR, model=self.edit_log.name, reason=str(error))

    async def _settle(self, ids: list[str], default: CatalogClient) -> None:
        published_rows = await default.look_up(ids)
        async with self._turn(default) as at:
            edits = await self._edits_of(ids)
            changes = await asyncio.to_thread(plan_settling, ids, edits, published_rows, default.times)
            await self._apply(changes, at, only=self._later(default) if len(edits) == len(ids) else None)

    async def _settle_numbers(self, buckets: list[int], default: CatalogClient) -> list[str]:
        """Settles the items of some buckets that have only numbers edited, and returns the others that await it."""
        version = default.times
        async with self._turn(default) as at:
            later = self._later(default)
            mixed, plain = await asyncio.to_thread(
                self.edit_log.numbers_in, buckets, [version, *(one.times for one in later)]
            )
            awaiting = {name: chosen for name, edits in plain.items() if (chosen := edits.awaiting(version)).any()}
            for name, chosen in awaiting.items():
                table = (await default.cell_states(plain[name].id_list(), [name]))["table"][:, 0]
                plain[name] = await asyncio.to_thread(plain[name].settle, table, version, chosen)
            if awaiting:
                numbers = await asyncio.to_thread(concat_numbers, [mixed, plain])
                write = functools.partial(self.edit_log.replace_numbers, buckets, numbers, at, self._last)
                await self._apply([], at, only=later, numbers=plain, write=write)
        return ids_in({name: edits.where(edits.awaiting(version)) for name, edits in mixed.items()})

    def _later(self, default: CatalogClient) -> list[CatalogClient]:
        """The versions for which settling may change something."""
        published, after = default.times.published, default.times.after
        return [one for one in self.clients.values() if one.times.published > published or one.times.after > after]

    async def _plan(self, feed: Feed, default: CatalogClient, at: int, create: bool) -> FeedPlan:
        cells, others = await default.cell_states(feed.ids, list(feed.numbers)), []
        for client in [one for one in self.clients.values() if one is not default]:
            try:
                others.append((await client.cell_states(feed.ids, list(feed.numbers)), client.times))
            except HttpError:  # it may need whole edits where the plan has only numbers, so it must read the log
                await client.child.stop()
        return await asyncio.to_thread(plan_feed, feed, cells, default.times, at, create, others)

    async def _witness_newer(self, changes: list[Change], default: CatalogClient) -> list[Change]:
        """Has the changes also replace the cells of newer versions, which are waiting or were rolled back from."""
        for client in [one for one in self.clients.values() if one.times.published > default.times.published]:
            with contextlib.suppress(HttpError):
                published_rows = await client.look_up([change.item_id for change in changes])
                edits = (witnessed(one.edit, row, client.times) for one, row in zip(changes, published_rows))
                seen = await asyncio.to_thread(list, edits)
                changes = [change._replace(edit=edit) for change, edit in zip(changes, seen)]
        return changes

    async def _apply(
        self,
        changes: list[Change],
        at: int,
        judge: CatalogClient | None = None,
        only: list[CatalogClient] | None = None,
        numbers: Numbers | None = None,
        write: Callable[[], Awaitable[None]] | None = None,
    ) -> dict[str, CatalogStatus]:
        """Prepares the changes on all versions or on `only`, logs them, and commits. The caller has the turn.

        The version `judge` may refuse them. Any other that fails is killed. `write` logs them in its own way.
        """
        if not changes and not numbers:
            return {}
        if judge is not None and judge not in self.clients.values():
            raise HttpError(503, "The default version changed while this call waited. Send it again.")
        targets = {version: one for version, one in self.clients.items() if only is None or one in only}
        results = await asyncio.gather(
            *(client.prepare(changes, numbers or {}, client is judge) for client in targets.values()),
            return_exceptions=True,
        )
        try:
            for client, result in zip(targets.values(), results):
                if isinstance(result, BaseException) and client is judge:
                    raise result
            for client, result in zip(targets.values(), results):
                if isinstance(result, BaseException):
                    await client.child.stop()
            await (write() if write else self.edit_log.edit(changes, at, self._last, numbers))
        except BaseException:
            for client in targets.values():
                client.child.call(commands.Abort())
            raise
        await asyncio.gather(*(client.commit() for client in targets.values()))
        self._last = at
        return {version: result for version, result in zip(targets, results) if isinstance(result, CatalogStatus)}

    @contextlib.asynccontextmanager
    async def _turn(self, settling: CatalogClient | None = None) -> AsyncIterator[int]:
        """Keeps all other edits out, on every replica, with this one up to date. It gives the time for one edit.

        That is now, but later than the versions' floors and the last edit, whatever the clock says.
        """
        async with self._queue, self._state.exclusive(f"edits {self.edit_log.name}"):
            await self._defaults.refresh(self.edit_log.name)
            async with self._editing:
                await self._catch_up()
                now = await asyncio.to_thread(self._state.storage.now)
                if settling not in (None, self.clients[self._default()]):
                    raise _Superseded
                yield max(now, self._last + 1, *(client.times.floor + 1 for client in self.clients.values()))

    async def _catch_up(self) -> None:
        """Applies other replicas' edits, and any whose commit was never confirmed. The caller holds `_editing`."""
        if (last := await self.edit_log.last_written()) > self._last:
            command = commands.FollowEdits(self.edit_log.location, self._last)
            follows = (client.follow(command) for client in self.clients.values())
            for error in await asyncio.gather(*follows, return_exceptions=True):
                if error is not None:
                    raise error
            self._last = last

    async def _edits_of(self, ids: Sequence[str]) -> dict[str, Edit]:
        return await asyncio.to_thread(self.edit_log.edits_of, ids)
