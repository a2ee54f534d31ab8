"""A host's place among those that share its state. On a folder it is the only one, and is never out of touch.

A host checks in, and the others then count it as live for `max_stale` seconds by the state's clock. Its front ends
answer for as long, but counted from before the check-in. A change is committed first, and then reads who is live. So
a host that serves is either waited for, or will read the change before its next check-in lets it serve again.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import msgspec

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.interface import FOLLOWED, PAUSES, REPLICAS, STATE, Roster, Storage
from silvergrace.serving.supervisor.replica_status import Replica, ReplicaList, Status, WarmVersion, report

CHECK_IN_SECONDS = 1.0
UNREACHABLE_SECONDS = 10.0  # after which a call gives up on reading the roster
_WAITING_SECONDS = 0.1  # between two looks at the roster while a call waits, in case no news comes
_SILENT_SECONDS = 4 * CHECK_IN_SECONDS  # after which no change waits for a replica
_UNCONFIRMED = (
    "The change is stored, and every replica will apply it, but the state was lost before it could say which have. "
    "Send it again to learn that."
)


class Member(Protocol):
    """What a host does as a replica."""

    # Each applies all that a partition had at the call, or says that it must be called again.
    followers: Mapping[str, Callable[[], Awaitable[bool]]]

    def describe(self) -> Status:
        """Its versions, its refusals, and whether it would serve if it were in touch."""

    def extend(self, until: float) -> Awaitable[object]:
        """Lets the front ends answer until then."""


class Replicas:
    """Keeps this host in touch with the state, and waits for the other hosts."""

    def __init__(self, storage: Storage, port: int, max_stale: float) -> None:
        self.id = f"{socket.gethostname()}:{port}/{secrets.token_hex(3)}"
        self._storage, self._max_stale = storage, max_stale if storage.is_shared else math.inf
        self._thread, self._tasks = ThreadPoolExecutor(1), list[asyncio.Task[None]]()
        self._stop_watching: Callable[[], None] = lambda: None
        self.others: list[Replica] = []  # as of the last look
        self._numbers = dict.fromkeys(FOLLOWED, 0)  # likewise
        self._live_until: dict[str, float] = {}
        self._applied = dict.fromkeys(FOLLOWED, -1)
        self._due = {partition: asyncio.Event() for partition in FOLLOWED}
        self._failing: dict[str, float] = {}  # since when each partition, or the roster, could not be read
        self._proposals: dict[str, WarmVersion] = {}
        self._woken, self._looked = asyncio.Event(), asyncio.Event()
        self._waiters = self._looks = self._last_look = 0  # the looks that have begun, and the last that succeeded
        self._checked_in, self._sent = -math.inf, Status(False, {}, {}, [], {}, {})
        self._needed = self._numbers  # what it must apply, after a time in which no change waited for it
        self._leases: list[tuple[float, int]] = []  # until when it may serve, once it has that many pauses
        self._earned = self._ready_until = 0.0
        self._ready: asyncio.Future[Awaitable[object]] = asyncio.get_running_loop().create_future()

    @property
    def live(self) -> list[Replica]:
        """The others that may be serving."""
        return [one for one in self.others if one.contact.live]

    def progress(self) -> tuple[bool, int, float]:
        """Whether this host serves, its lag at the last look, and the seconds since its last check-in."""
        lag = sum(max(0, number - max(0, self._applied[partition])) for partition, number in self._numbers.items())
        return self._sent.ready and uptime() < self._ready_until, lag, uptime() - self._checked_in

    def proposed(self) -> dict[str, WarmVersion]:
        """What the others ask all to warm."""
        return {id: one for replica in self.live for id, one in replica.status.proposals.items()}

    async def survey(self) -> None:
        """Finds the others, before it has joined them."""
        self._note(await self._in_thread(self._storage.roster))

    async def join(self, member: Member) -> None:
        """Returns once the host has caught up, and its front ends answer."""
        loop, self._member = asyncio.get_running_loop(), member

        def hear(news: str) -> None:
            if news != REPLICAS or self._waiters:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._woken.set)

        self._stop_watching = self._storage.watch(hear)
        self._tasks = list(map(asyncio.create_task, [self._keep_in_touch(), *map(self._follow, FOLLOWED)]))
        await (await asyncio.shield(self._ready))

    async def leave(self) -> None:
        """Stops following. Its front ends must have stopped."""
        self._stop_watching()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with contextlib.suppress(HttpError):
            await self._in_thread(self._storage.check_out, self.id)

    def refollow(self) -> None:
        """Has the versions followed again, though the state has not changed."""
        self._due[STATE].set()

    async def report(self) -> ReplicaList:
        return await asyncio.to_thread(lambda: report(self._storage.roster(), self.id, self._storage.now()))

    async def behind(self, *partitions: str, began: float) -> list[str]:
        """Waits for the others to apply what this host has committed, and names the live ones that have not.

        `began` is the `uptime` at which this host began the change, as the others will take about as long.
        """
        numbers, late = {partition: self._storage.number(partition) for partition in partitions}, None
        with self._waiting() as look, contextlib.suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + limits.BEHIND_SECONDS + 2 * (uptime() - began)
            async with asyncio.timeout_at(deadline + UNREACHABLE_SECONDS) as timeout:
                while late is None or any(one.contact.age < _SILENT_SECONDS for one in late):
                    look = await self._look_after(look)
                    late = [one for one in self.live if one.lag(numbers)]
                    timeout.reschedule(deadline)
        if late is None:
            raise HttpError(503, _UNCONFIRMED)
        if late:
            log("replicas behind", logging.WARNING, replicas=[one.contact.id for one in late])
        return [one.contact.id for one in late]

    @contextlib.contextmanager
    def proposing(self, version: WarmVersion) -> Iterator[str]:
        """Asks every replica to keep a version warm, for the time of the block or until this host is not live."""
        self._proposals[id := secrets.token_hex(8)] = version
        try:
            yield id
        finally:
            del self._proposals[id]
            self._woken.set()

    async def until_warm(self, proposal: str) -> None:
        """Returns once every live replica has the version. Raises if one cannot load it."""
        version, deadline = self._proposals[proposal], uptime() + limits.JOIN_SECONDS
        with self._waiting() as look:
            while True:
                try:
                    look = await asyncio.wait_for(self._look_after(look), UNREACHABLE_SECONDS)
                except TimeoutError:
                    raise HttpError(503, "Nothing has changed, as the state cannot be reached.") from None
                if not (cold := self.lacking(proposal, self.others)):
                    return
                if uptime() > deadline:
                    names = ", ".join(cold)
                    raise HttpError(503, f"Nothing has changed, as version {version.version} is not warm on {names}.")

    def lacking(self, proposal: str, replicas: Sequence[Replica]) -> list[str]:
        """The live replicas that do not have a proposal's version yet. Raises if one will not."""
        version, cold = self._proposals[proposal], []
        for one in [one for one in replicas if one.contact.live and one.contact.id != self.id]:
            held, reason = one.holds(version.key), one.status.refusals.get(proposal)
            if held is not None and held.model_version != version.model_version:
                reason = "It has loaded another file under that version. Give each publish a new version."
            if reason:
                failure = f"replica {one.contact.id} cannot load version {version.version}. {reason}"
                raise HttpError(409, f"Nothing has changed, as {failure}")
            if held is None:
                cold.append(one.contact.id)
        return cold

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[int]:
        """Has the roster read at once, and at any news. It gives the last look that began too early to count."""
        self._waiters += 1
        self._woken.set()
        try:
            yield self._looks
        finally:
            self._waiters -= 1

    async def _look_after(self, look: int) -> int:
        while self._last_look <= look:
            await self._looked.wait()
        return self._last_look

    async def _keep_in_touch(self) -> None:
        interval = min(CHECK_IN_SECONDS, self._max_stale / 5)
        while True:
            self._woken.clear()
            self._looks += 1
            try:
                await self._look(interval)
            except Exception as error:
                self._fail(REPLICAS, error)
            else:
                self._recover(REPLICAS)
                self._last_look = self._looks
                self._looked.set()
                self._looked.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAITING_SECONDS if self._waiters else interval / 2):
                    await self._woken.wait()

    async def _look(self, interval: float) -> None:
        """Checks in, if that is due or it has news, and then reads the roster."""
        began, status, proposed = uptime(), self._member.describe(), self.proposed()
        status.ready &= began < self._ready_until
        status.applied, status.proposals = dict(self._applied), dict(self._proposals)
        news = None if status == self._sent else REPLICAS if status.proposals == self._sent.proposals else STATE
        checks_in = news is not None or began - self._checked_in >= interval

        def exchange() -> Roster:
            if checks_in:
                self._storage.check_in(self.id, self._max_stale, msgspec.json.encode(status), news)
            return self._storage.roster()

        self._note(await self._in_thread(exchange))
        if checks_in:
            if not uptime() < self._checked_in + self._max_stale:
                self._needed = self._numbers
            self._checked_in, self._sent = began, status
            self._leases = [one for one in self._leases if one[0] > began]
            self._leases.append((began + self._max_stale, self._numbers[PAUSES]))
            self._renew()
        for partition, number in self._numbers.items():
            if number > self._applied[partition] or partition in self._failing:
                self._due[partition].set()
        if proposed != self.proposed():
            self.refollow()

    def _note(self, roster: Roster) -> None:
        """A host stays live for as long as any look has said, in case the state's clock jumps ahead."""
        now, earlier, self._numbers = uptime(), self._live_until, roster.numbers
        self._live_until = {one.id: max(now + one.remaining, earlier.get(one.id, 0)) for one in roster.contacts}
        contacts = [one._replace(remaining=self._live_until[one.id] - now) for one in roster.contacts]
        self.others = Replica.all_of(roster._replace(contacts=[one for one in contacts if one.id != self.id]))

    async def _follow(self, partition: str) -> None:
        while True:
            await self._due[partition].wait()
            self._due[partition].clear()
            number = self._numbers[partition]
            if partition != STATE and number <= self._applied[partition]:
                continue
            try:
                is_done = await self._member.followers[partition]()
            except Exception as error:
                self._fail(partition, error)
                continue
            self._recover(partition)
            if is_done:
                self._applied[partition] = number
                self._renew()
            if is_done or self._member.describe().refusals != self._sent.refusals:
                self._woken.set()

    def _renew(self) -> None:
        """Extends the time for which the front ends may answer.

        A host that has stayed live is waited for or listed as behind, so it may go on serving while it works through
        a large edit. One that cannot read some partition is as good as out of touch.
        """
        if any(self._applied[partition] < number for partition, number in self._needed.items()):
            return
        self._earned = max(
            [self._earned, *(until for until, pauses in self._leases if pauses <= self._applied[PAUSES])]
        )
        self._leases = [one for one in self._leases if one[0] > self._earned]
        limit = min([since for partition, since in self._failing.items() if partition != REPLICAS], default=math.inf)
        if (until := min(self._earned, limit + self._max_stale)) > self._ready_until:
            self._ready_until, extended = until, self._member.extend(until)
            if not self._ready.done():
                self._ready.set_result(extended)

    def _fail(self, partition: str, error: Exception) -> None:
        if partition not in self._failing:
            self._failing[partition] = uptime()
            if isinstance(error, HttpError | InputError):
                log("out of touch", logging.ERROR, partition=partition, reason=str(error))
            else:
                log("out of touch", logging.ERROR, error, partition=partition)

    def _recover(self, partition: str) -> None:
        if self._failing.pop(partition, None) is not None:
            log("in touch", partition=partition)

    def _in_thread(self, call: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(call, *arguments))
