"""The supervisor's connections to the other ranks."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Self

from silvergrace.serving import limits
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.messages import Join, Release, StartPeer, Stopping
from silvergrace.serving.distributed.world import World
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import DISCONNECTED, Caller, Channel, Failure, Message
from silvergrace.serving.rpc.heartbeat import HeartbeatChannel
from silvergrace.version import release


class RankRegistry:
    """The ranks that have joined the host. One that was lost may join again."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._ranks: dict[Channel, int] = {}
        self._complete = asyncio.Event()  # while no rank is missing
        self._was_complete, self._stopping = False, False

    async def __aenter__(self) -> Self:
        listener = await asyncio.to_thread(self.world.open)
        self._server = await links.serve(listener, self._accept)
        return self

    async def __aexit__(self, *error: object) -> None:
        self.begin_to_stop()
        self._server.close()
        for channel in self._ranks:
            channel.close()
        if self._ranks:
            await asyncio.wait([channel.closed for channel in self._ranks], timeout=limits.SILENT_SECONDS)

    def begin_to_stop(self) -> None:
        """Tells the ranks that the host stops, so that one that was signalled too stays for the drain."""
        self._stopping = True
        self._send_to_all(Stopping())

    async def wait_for_all(self, restarting: bool) -> None:
        """Returns when every rank is there. Only a restart waits for one that was lost."""
        if missing := self._missing():
            log("waiting for ranks", ranks=missing, secret=links.has_secret())
        try:
            async with asyncio.timeout(None if restarting else 0 if self._was_complete else limits.JOIN_SECONDS):
                await self._complete.wait()
        except TimeoutError:
            raise HttpError(503, f"The host lacks rank {', '.join(map(str, self._missing()))}. Start it.") from None

    def start_peers(self, command: StartPeer, lost: Callable[[Failure], None]) -> None:
        """Has every rank start its peer. `lost` is called when one of them ends by itself, or its rank is lost."""

        def ended(rank: int, reply: asyncio.Future[Failure | None]) -> None:
            if failure := reply.result():
                lost(_loss(rank) if failure is DISCONNECTED else failure)

        if missing := self._missing():
            lost(_loss(missing[0]))
            return
        for channel, rank in self._ranks.items():
            channel.call(command).add_done_callback(functools.partial(ended, rank))

    def release(self, worker: int) -> None:
        self._send_to_all(Release(worker))

    def _missing(self) -> list[int]:
        return sorted(set(range(1, self.world.size)) - set(self._ranks.values()))

    def _send_to_all(self, message: Message) -> None:
        for channel in self._ranks:
            channel.send(message)

    def _accept(self) -> HeartbeatChannel:
        channel = HeartbeatChannel(self._receive, beats_at_once=True)
        channel.closed.add_done_callback(lambda _: self._lose(channel))
        return channel

    def _receive(self, caller: Caller, join: Join) -> None:
        caller.send(failure := self._check(join))
        if failure or caller.channel in self._ranks:
            caller.channel.close()
            return
        self._ranks[caller.channel] = join.rank
        if not self._missing():
            self._complete.set()
            self._was_complete = True
        if self._stopping:
            caller.channel.send(Stopping())
        caller.channel.flush()  # so that the log is true even if this process is killed next
        log("rank joined", rank=join.rank)

    def _check(self, join: Join) -> Failure | None:
        if (join.size, join.release) != (self.world.size, release()):
            ours = f"WORLD_SIZE {self.world.size} and silvergrace {release()}"
            return Failure(400, f"rank 0 has {ours}, and this rank does not. Start every rank alike.")
        if join.rank not in self._missing():
            return Failure(409, f"the host has a rank {join.rank} already. Give each process its own RANK.")
        return None

    def _lose(self, channel: Channel) -> None:
        if (rank := self._ranks.pop(channel, None)) is not None:
            self._complete.clear()
            if not self._stopping:
                log("rank lost", logging.ERROR, rank=rank)


def _loss(rank: int) -> Failure:
    return Failure(503, f"Rank {rank} was lost. Start it again.")
