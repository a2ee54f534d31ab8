"""The supervisor's side of one model's catalog. A change is recorded, and then each worker takes it or is killed.

A worker that is killed comes back from the edit log. So once a change is acknowledged, none that serves lacks it.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.rows import Row
from silvergrace.errors import InputError
from silvergrace.live.changes import Upserts, plan_deletes, plan_settling, plan_upserts
from silvergrace.live.edits import Change, Edit, witnessed
from silvergrace.live.feeds import FeedPlan, plan_feed
from silvergrace.live.number_edits import Numbers, concat_numbers, ids_in
from silvergrace.live.pauses import Coverage, Names, check_columns, pause_reply, resume_reply
from silvergrace.live.times import VersionTimes
from silvergrace.serving import limits
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import Failure, unwrap
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.storage.edit_log import EditLog
from silvergrace.serving.supervisor.catalog_client import CatalogClient, kill_if_late, kill_unless_applied
from silvergrace.serving.worker import commands

_EMPTY_PAUSE = commands.Pause(Names([], [], []), True)
_SETTLED_AT_ONCE = 10_000  # items, after which other edits have their turn


class EditCoordinator:
    """Orders one model's pauses and edits, and applies them to all its loaded versions.

    Its tasks are cancelled only when the host stops: aiohttp lets a handler finish after its client has left.
    """

    def __init__(self, edit_log: EditLog, default: Callable[[], str]) -> None:
        """`default` gives the model's default version. Whoever changes that holds `pausing`."""
        self.edit_log, self._default = edit_log, default
        self.clients: dict[str, CatalogClient] = {}  # by version, even while it restarts
        self._joining: dict[Child, bool] = {}  # and whether a pause waits for it yet
        self.pausing, self._editing = asyncio.Lock(), asyncio.Lock()
        self._settled: CatalogClient | None = None  # the default, once its table has settled the edits

    async def add_worker(self, version: str, child: Child, times: VersionTimes, owners: list[str]) -> None:
        """Gives a worker every change so far, and from then on every later one. Only then may it be routed to."""
        self._joining[child] = False
        try:
            # A pause that is both in the log and sent is applied twice, in order, which comes to the same.
            unwrap(await child.call(commands.RestorePauses(self.edit_log.location)))
            status = unwrap(await child.call(commands.CatchUp(self.edit_log.location)))  # leaving little for the lock
            client = CatalogClient(child, times, owners, status)
            async with self._editing:
                client.status = await client.call(commands.CatchUp(self.edit_log.location))
                for _ in range(2):  # the first clears its backlog, and the second the pauses that did not wait for it
                    await client.call(_EMPTY_PAUSE)
                    self._joining[child] = True
                self.edit_log.storage.verify()  # or the worker may have read an older folder in its place
                self.clients[version] = client
        finally:
            del self._joining[child]

    def remove_worker(self, version: str) -> None:
        del self.clients[version]

    def unpausable(self, versions: Sequence[str], strict: bool = True) -> dict[str, str]:
        """The versions that lack a column which pauses name, each with one such column.

        Unless `strict`, only a column that an earlier table had counts.
        """
        missing: dict[str, str] = {}
        for column, listed in self.edit_log.paused_columns().items():
            for version in versions:
                client = self.clients[version]
                if column not in client.owners and (listed or (strict and column not in client.status.columns)):
                    missing.setdefault(version, column)
        return missing

    async def pause(self, names: Names) -> dict[str, Any]:
        async with self.pausing:
            default = self.clients[self._default()]
            check_columns(names, default.status.columns)
            await self.edit_log.pause(names, default.owners)
            sent = self._send_pause(names, True)
        return pause_reply(names, await sent)

    async def resume(self, names: Names) -> dict[str, Any]:
        async with self.pausing:
            lifted = await self.edit_log.resume(names)
            sent = self._send_pause(names, False)
        return resume_reply(names, lifted, await sent)

    async def upsert(self, given: Feed | Sequence[Row], create: bool) -> tuple[Upserts, dict[str, CatalogStatus]]:
        """Applies rows unless the default version refuses them. It also returns what each version withholds."""
        await self.settle()
        async with self._editing:
            default, at = self.clients[self._default()], self._next_time()
            plan = await self._plan(given, default, at, create) if isinstance(given, Feed) else FeedPlan.of_rows(given)
            ids = [row.item_id for row in plan.rows]
            published_rows, edits = await default.look_up(ids), await self._edits_of(ids)
            upserts = await asyncio.to_thread(
                lambda: plan.joined(plan_upserts(plan.rows, edits, published_rows, default.times, at, create))
            )
            changes = await self._witness_newer(upserts.changes, default)
            return upserts, await self._apply(changes, at, default, numbers=plan.numbers)

    async def delete(self, ids: Sequence[str]) -> None:
        async with self._editing:
            default, at, published_rows = self.clients[self._default()], self._next_time(), None
            with contextlib.suppress(HttpError):  # it is restarting, and will settle what is left
                published_rows = await default.look_up(ids)
            edits = await self._edits_of(ids)
            await self._apply(await asyncio.to_thread(plan_deletes, ids, edits, published_rows, default.times, at), at)

    async def settle(self) -> None:
        """Ends the edits that the default version's table has settled, for it and for all later versions.

        It also records those that were folded into it from another state, so that they outlive the next publish.
        The default has been chosen already, so a failure is only logged. The next upsert or start tries again.
        """
        if (default := self.clients[self._default()]) is self._settled:
            return
        self._settled = default
        try:
            await self.edit_log.note_listed(default.owners)
            async with self._editing:  # so that it sees an edit that the earlier default is judging
                pass
            folded = await default.folded_ids()
            ids = await asyncio.to_thread(self.edit_log.unsettled, default.times, folded)
            for buckets in await asyncio.to_thread(self.edit_log.number_groups):
                ids += await self._settle_numbers(buckets, default)
            ids = list(dict.fromkeys(ids))
            for first in range(0, len(ids), _SETTLED_AT_ONCE):
                await self._settle(ids[first : first + _SETTLED_AT_ONCE], default)
        except (HttpError, InputError) as error:
            self._settled = None
            log("edits not settled", logging.ERROR, model=self.edit_log.name, reason=str(error))

    async def _settle(self, ids: list[str], default: CatalogClient) -> None:
        published_rows = await default.look_up(ids)
        async with self._editing:
            edits = await self._edits_of(ids)
            changes = await asyncio.to_thread(plan_settling, ids, edits, published_rows, default.times)
            await self._apply(changes, self._next_time(), only=self._later(default) if len(edits) == len(ids) else None)

    async def _settle_numbers(self, buckets: list[int], default: CatalogClient) -> list[str]:
        """Settles the items of some buckets that have only numbers edited, and returns the others that await it."""
        version = default.times
        async with self._editing:
            later = self._later(default)
            mixed, plain = await asyncio.to_thread(
                self.edit_log.numbers_in, buckets, [version, *(one.times for one in later)]
            )
            awaiting = {name: chosen for name, edits in plain.items() if (chosen := edits.awaiting(version)).any()}
            for name, chosen in awaiting.items():
                table = (await default.cell_states(plain[name].id_list(), [name]))["table"][:, 0]
                plain[name] = await asyncio.to_thread(plain[name].settle, table, version, chosen)
            if awaiting:
                at, numbers = self._next_time(), await asyncio.to_thread(concat_numbers, [mixed, plain])
                write = functools.partial(self.edit_log.replace_numbers, buckets, numbers, at)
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
        """Prepares the changes on all versions or on `only`, logs them, and commits. The caller holds `_editing`.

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
            await (write() if write else self.edit_log.edit(changes, at, numbers))
        except BaseException:
            for client in targets.values():
                client.child.call(commands.Abort())
            raise
        await asyncio.gather(*(client.commit() for client in targets.values()))
        return {version: result for version, result in zip(targets, results) if isinstance(result, CatalogStatus)}

    def _send_pause(self, names: Names, paused: bool) -> asyncio.Task[Coverage | None]:
        """Sends a pause or a resume now. The task gives what it covers in the default, unless that is restarting."""
        awaited = self._joining | {client.child: True for client in self.clients.values()}
        replies = {child: child.call(commands.Pause(names, paused)) for child in awaited}
        default = self.clients[self._default()].child

        async def finish(covered: asyncio.Future[Coverage | Failure]) -> Coverage | None:
            await asyncio.gather(*(kill_unless_applied(one, reply) for one, reply in replies.items() if awaited[one]))
            coverage = await kill_if_late(default, covered, limits.PATIENCE_SECONDS)
            return None if isinstance(coverage, Failure) else coverage

        return asyncio.create_task(finish(default.call(commands.Cover(names))))

    async def _edits_of(self, ids: Sequence[str]) -> dict[str, Edit]:
        return await asyncio.to_thread(self.edit_log.edits_of, ids)

    def _next_time(self) -> int:
        return self.edit_log.next_time(max(client.times.floor for client in self.clients.values()))
