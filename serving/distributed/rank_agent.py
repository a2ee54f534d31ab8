"""The process of a rank other than 0. It starts the peers that the supervisor asks for, and reports their end."""

import asyncio
import contextlib
import logging
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

from silvergrace.artifact import read_manifest
from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.messages import Join, Release, StartPeer, Stopping
from silvergrace.serving.distributed.world import World
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log, log_as_json
from silvergrace.serving.rpc.channel import DISCONNECTED, Caller, Failure, Message
from silvergrace.serving.rpc.child import Child, stop_signal
from silvergrace.serving.rpc.heartbeat import HeartbeatChannel
from silvergrace.serving.storage.model_repository import ModelRepository
from silvergrace.version import release

_RETRY_SECONDS = 0.2
_GRACE_SECONDS = 2  # between a signal and rank 0's word that it had one too


def run_agent(world: World, path: Path, device: str | None) -> None:
    """Runs until the host stops. At any other end it exits with 1, as torchrun restarts no rank that exits with 0."""
    repository = ModelRepository(path)
    log_as_json()
    if not asyncio.run(_RankAgent(world, repository, device).run()):
        sys.exit(1)


def place_in_set(manifest: dict[str, Any], path: Path, rank: int) -> dict[str, Any]:
    if (shard := manifest.get("shard")) is None or shard["index"] != rank:
        raise InputError(f"{path} was not published as shard {rank} of a set. Copy the whole set again.")
    return shard


class _RankAgent:
    def __init__(self, world: World, repository: ModelRepository, device: str | None) -> None:
        self._world, self._repository, self._device = world, repository, device
        self._inbox: asyncio.Queue[tuple[Caller, Message] | None] = asyncio.Queue()  # None ends a connection
        self._peers: dict[int, asyncio.Task[Failure]] = {}
        self._files: dict[int, tuple[str, Path, BinaryIO]] = {}  # open from the first load, for restarts
        self._host_stops = False

    async def run(self) -> bool:
        """Returns whether the host has stopped."""
        serving = asyncio.create_task(self._serve())
        await asyncio.wait([serving, stop_signal()], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([serving], timeout=_GRACE_SECONDS)
        if not self._host_stops and serving.cancel():
            log("rank leaves", logging.WARNING, rank=self._world.rank, reason="It had a signal, and rank 0 had none.")
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        return self._host_stops

    async def _serve(self) -> None:
        """Takes the supervisor's messages in order. A rank that was dropped while it was held up joins again."""
        log("joining", rank=self._world.rank, host=self._world.host, secret=links.has_secret())
        patience: float = limits.JOIN_SECONDS
        while not self._host_stops:
            if (channel := await self._join(patience)) is None:
                log("rank 0 lost", logging.ERROR, rank=self._world.rank, host=self._world.host)
                return
            channel.closed.add_done_callback(lambda _: self._inbox.put_nowait(None))
            try:
                while (received := await self._inbox.get()) is not None:
                    await self._handle(*received)
            finally:
                channel.close()
                await asyncio.gather(*map(self._stop, list(self._peers)))
            patience = 0

    async def _join(self, patience: float) -> HeartbeatChannel | None:
        world, began = self._world, time.monotonic()
        while True:
            failure: Failure | None = DISCONNECTED
            with contextlib.suppress(OSError):
                if (port := await asyncio.to_thread(world.find_port)) is not None:
                    channel = await links.connect(world.host, port, self._receive)
                    channel.beat()
                    if (failure := await channel.call(Join(world.rank, world.size, release()))) is None:
                        return channel
                    channel.close()
            waited = time.monotonic() - began
            if failure and failure is not DISCONNECTED:
                # Rank 0 may not yet have missed the process that this one replaces.
                if failure.status != 409 or waited > 2 * limits.SILENT_SECONDS:
                    raise InputError(failure.message)
            elif waited >= patience:
                return None
            await asyncio.sleep(_RETRY_SECONDS)

    def _receive(self, caller: Caller, message: StartPeer | Release | Stopping) -> None:
        self._inbox.put_nowait((caller, message))

    async def _handle(self, caller: Caller, message: Message) -> None:
        match message:
            case StartPeer(worker):
                await self._stop(worker)
                peer = self._peers[worker] = asyncio.create_task(self._run_peer(message))
                peer.add_done_callback(lambda _: caller.send(None if peer.cancelled() else peer.result()))
            case Release(worker):
                await self._stop(worker)
                self._close(worker)
            case Stopping():
                self._host_stops = True

    async def _stop(self, worker: int) -> None:
        if (peer := self._peers.pop(worker, None)) is not None:
            peer.cancel()
            await asyncio.wait([peer])

    def _close(self, worker: int) -> None:
        if worker in self._files:
            self._files.pop(worker)[2].close()

    async def _run_peer(self, start: StartPeer) -> Failure:
        """Runs a peer until it ends, and says why it did."""
        try:
            path, file = self._open(start)
            alias = f"/dev/fd/{file.fileno()}"
            arguments = {"path": alias, "device": self._device, "world": self._world}
            async with await Child.start("distributed.peer", [file.fileno()], None, **arguments) as child:
                if (failure := await child.call(start)) and failure is not DISCONNECTED:
                    raise HttpError(failure.status, failure.message.replace(alias, str(path)))
                if status := await child.ended():  # it is 0 for a peer that ended with its head
                    log("process died", logging.ERROR, process="peer", child=child.pid, status=status)
            raise HttpError(500, f"The process that held {path} ended, with status {status}.")
        except (HttpError, InputError, OSError) as error:
            return Failure(getattr(error, "status", 400), f"On rank {self._world.rank}: {error}")

    def _open(self, start: StartPeer) -> tuple[Path, BinaryIO]:
        worker, rank = start.worker, self._world.rank
        if worker not in self._files or self._files[worker][0] != start.model_version:
            self._close(worker)
            path = self._repository.file(start.name, start.version, rank)
            if place_in_set(read_manifest(path), path, rank)["model_version"] != start.model_version:
                raise InputError(f"{path} is from another publish than rank 0's shard. Copy the whole set again.")
            self._files[worker] = start.model_version, path, path.open("rb")
        return self._files[worker][1:]
