"""The supervisor's calls to one version's catalog. A worker that hangs on one is killed."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from silvergrace.live.edits import Change, PublishedRow
from silvergrace.live.feeds import CELL_STATE
from silvergrace.live.number_edits import Numbers
from silvergrace.live.times import VersionTimes
from silvergrace.serving import limits
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import DISCONNECTED, Command, Failure, Result, unwrap
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.worker import commands


@dataclasses.dataclass(eq=False)
class CatalogClient:
    """The catalog of one version's worker. A restart gives the version a new one."""

    child: Child
    times: VersionTimes
    owners: list[str]  # those of campaign_id and advertiser_id that its table had
    status: CatalogStatus

    async def call(self, command: Command[Result]) -> Result:
        """Runs a command that may take long, and raises its failure."""
        return unwrap(await kill_if_late(self.child, self.child.call(command), limits.HUNG_SECONDS))

    async def look_up(self, ids: Sequence[str]) -> list[PublishedRow]:
        return [row for some in commands.chunks(ids) for row in await self.call(commands.LookUp(some))]

    async def cell_states(self, ids: Sequence[str], names: list[str]) -> np.ndarray:
        parts = [
            await self.call(commands.LookUpCells(some, names))
            for some in commands.chunks(ids, commands.NUMBERS_AT_ONCE)
        ]
        return np.frombuffer(b"".join(parts), CELL_STATE).reshape(len(ids), len(names))

    async def folded_ids(self) -> list[str]:
        return await self.call(commands.ListFolded()) if self.times.folds else []

    async def prepare(self, changes: Sequence[Change], numbers: Numbers, strict: bool) -> CatalogStatus:
        if numbers:
            await self.call(await asyncio.to_thread(commands.StageNumbers.of, numbers, self.times))
        for some in commands.chunks(changes):
            await self.call(commands.Stage(some))
        return await self.call(commands.Prepare(self.times, strict))

    async def commit(self) -> None:
        status = await kill_unless_applied(self.child, self.child.call(commands.Commit()))
        self.status = status or self.status

    async def follow(self, command: commands.FollowEdits) -> None:
        """Has the worker apply edits from the state, or kills it. It raises if the state cannot be read for now."""
        result = await kill_if_late(self.child, self.child.call(command), limits.HUNG_SECONDS)
        if not isinstance(result, Failure):
            self.status = result
        elif result.status == 503 and result is not DISCONNECTED:
            raise result.error()
        else:
            await self.child.stop()


async def kill_unless_applied(child: Child, reply: asyncio.Future[Result | Failure]) -> Result | None:
    """Awaits the result of a change that is in the state already. It gives None once the worker can serve no more."""
    if not isinstance(result := await kill_if_late(child, reply, limits.PATIENCE_SECONDS), Failure):
        return result
    await child.stop()
    return None


async def kill_if_late(child: Child, reply: asyncio.Future[Result], seconds: float) -> Result:
    """Awaits a reply, which is a failure if the worker had to be killed."""
    await asyncio.wait([reply], timeout=seconds)
    if not reply.done():
        log("worker hung", logging.ERROR, child=child.pid)
        await child.stop()
    return await reply
