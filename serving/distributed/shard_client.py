"""A head's connections to its peers."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from typing import cast

from silvergrace.machine.interfaces import keep_to_interface
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.messages import PeerReady
from silvergrace.serving.distributed.shard_worker import FormGroup, ShardWorker, SyncStore
from silvergrace.serving.distributed.world import World
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import Caller, Failure, Result, unwrap
from silvergrace.serving.rpc.heartbeat import HeartbeatChannel
from silvergrace.serving.worker.commands import ThreadedCommand
from silvergrace.sharding.group import suits_nccl

_SYNC_SECONDS = 0.02


class ShardClient:
    """Sends commands to all the ranks, the head's own shard included. It ends the process when a peer is lost."""

    def __init__(self, local: ShardWorker, world: World) -> None:
        self.size, self._local, self._world = world.size, local, world
        self._loop = asyncio.get_running_loop()
        self._peers: dict[int, HeartbeatChannel] = {}
        self._cards: asyncio.Queue[str | None] = asyncio.Queue()  # of the peers, as they come

    async def form_group(self, listener: socket.socket, card: str | None) -> None:
        """Waits for the peers to read their shards, and forms the process group. `card` is the head's."""
        self._server = await links.serve(listener, lambda: HeartbeatChannel(self._receive))
        nccl = suits_nccl([card, *[await self._cards.get() for _ in range(1, self.size)]])
        self._server.close()
        for channel in self._peers.values():
            channel.beat()
        keep_to_interface(self._peers[1].local_address)
        forming = set(self.submit([FormGroup(nccl, secrets.token_bytes(32))] * self.size))
        entries: dict[str, bytes] = {}
        while forming:  # torch's own store would take the ranks' addresses from whoever connects
            for found in await asyncio.gather(*self.submit([SyncStore(dict(entries))] * self.size)):
                entries |= unwrap(found)
            formed, forming = await asyncio.wait(forming, timeout=_SYNC_SECONDS)
            for reply in formed:
                unwrap(reply.result())  # the others would wait for one that failed
        log("ranks convened", ranks=self.size, backend="nccl" if nccl else "gloo")

    def submit(self, by_rank: Sequence[ThreadedCommand[Result]]) -> list[asyncio.Future[Result | Failure]]:
        """Sends each rank its command. Only the event loop does, which gives every rank the same order."""
        replies = []
        for rank in range(1, self.size):
            replies.append(self._peers[rank].call(by_rank[rank]))
            self._peers[rank].flush()
        return [self._local.submit(by_rank[0]), *replies]

    def scatter(self, by_rank: Sequence[ThreadedCommand[Result]]) -> list[Result]:
        """Sends each rank its command from another thread, and waits for the results. It raises the first failure."""

        async def gather() -> list[Result | Failure]:
            return await asyncio.gather(*self.submit(by_rank))

        return [unwrap(reply) for reply in asyncio.run_coroutine_threadsafe(gather(), self._loop).result()]

    def broadcast(self, command: ThreadedCommand[Result]) -> list[Result]:
        return self.scatter([command] * self.size)

    def _receive(self, caller: Caller, peer: PeerReady) -> None:
        if 0 < peer.rank < self.size and peer.rank not in self._peers:
            self._peers[peer.rank] = cast(HeartbeatChannel, caller.channel)
            caller.channel.closed.add_done_callback(lambda _: _die(peer.rank))
            self._cards.put_nowait(peer.card)
        else:
            caller.channel.close()


def _die(rank: int) -> None:
    """Ends the head. The front ends then fail what they hold, and the supervisor starts every rank's process anew."""
    log("peer lost", logging.ERROR, rank=rank)
    os._exit(1)
