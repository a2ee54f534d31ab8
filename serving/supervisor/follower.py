"""Applies to this host what any replica has committed, and warms the versions that others propose."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.interface import EDITS, PAUSES, STATE
from silvergrace.serving.supervisor.replica_status import Status
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.versions import Key, Versions

RETRY_SECONDS = 5.0  # between attempts at a default that did not load


class Follower:
    """This host as a `Member` of its replicas."""

    def __init__(self, versions: Versions, replicas: Replicas) -> None:
        self._versions, self._replicas = versions, replicas
        self.followers: Mapping[str, Callable[[], Awaitable[bool]]] = {
            STATE: self._follow_choices,
            PAUSES: self._follow_pauses,
            EDITS: self._follow_edits,
        }
        self._loads: dict[Key, asyncio.Task[None]] = {}
        self._retry_at: dict[Key, float] = {}  # of the versions that are wanted and did not load
        self._refusals: dict[str, str] = {}

    def describe(self) -> Status:
        versions = self._versions
        defaults = {name: versions.default(name) for name in versions.workers}
        warm = [versions.describe(key) for key, worker in versions.warm.items() if worker.ready]
        return Status(versions.can_serve(), {}, defaults, warm, {}, dict(self._refusals))

    def extend(self, until: float) -> Awaitable[object]:
        return asyncio.gather(*(front_end.extend(until) for front_end in self._versions.front_ends))

    async def stop(self) -> None:
        for load in (loads := list(self._loads.values())):
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)

    async def _follow_pauses(self) -> bool:
        await asyncio.gather(*(one.pauses.follow() for one in self._versions.coordinators.values()))
        await self._versions.announce()  # a version may lack a column that a pause names
        return True

    async def _follow_edits(self) -> bool:
        await asyncio.gather(*(one.follow() for one in self._versions.coordinators.values()))
        return True

    async def _follow_choices(self) -> bool:
        # A proposal ends after its commit, so the choices that are read next have the version if it is to stay.
        versions, proposals = self._versions, self._replicas.proposed()
        await versions.read()
        if versions.are_shared:
            self._refusals = {id: reason for id, reason in self._refusals.items() if id in proposals}
            versions.proposed = {one.key for id, one in proposals.items() if id not in self._refusals}
            wanted, missing = versions.wanted(), versions.missing()
            failed = self._retry_at.items()
            self._retry_at = {key: at for key, at in failed if key in wanted and (at < math.inf or key not in missing)}
            due = {key for key in wanted if self._retry_at.get(key, 0) <= uptime()}
            for key in {*due, *versions.proposed} - versions.warm.keys() - self._loads.keys():
                self._loads[key] = asyncio.create_task(self._load(key))
            versions.retire()
            for name in versions.workers.keys() - dict(missing).keys():
                versions.coordinators[name].settle()  # in case the replica that promoted has died
        elif proposals:
            self._refusals = dict.fromkeys(proposals, "It serves one file, and not a store.")
        is_done = not versions.missing() and not self._loads.keys() & versions.wanted()
        await versions.announce()
        return is_done

    async def _load(self, key: Key) -> None:
        try:
            await self._versions.warm_up(key, self._replicas.others)
        except (HttpError, InputError, OSError) as error:
            log("load failed", logging.ERROR, model=key[0], version=key[1], reason=str(error))
            self._refusals |= {id: str(error) for id, one in self._replicas.proposed().items() if one.key == key}
            may_pass = key in self._versions.missing() or (isinstance(error, HttpError) and error.status == 503)
            self._retry_at[key] = uptime() + RETRY_SECONDS if may_pass else math.inf
            if may_pass:
                asyncio.get_running_loop().call_later(RETRY_SECONDS + 0.1, self._replicas.refollow)
        finally:
            del self._loads[key]
            self._replicas.refollow()
