"""The worker of a version that is a set. It holds shard 0, sends every batch to all ranks, and merges their answers."""

import asyncio
import os
import socket
import time
from collections.abc import Iterator

from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import Request
from silvergrace.runtime.engine import mode_of
from silvergrace.runtime.index import Prepared
from silvergrace.serving.distributed.shard_client import ShardClient
from silvergrace.serving.distributed.shard_worker import Search, ShardWorker, load_shard
from silvergrace.serving.distributed.sharded_catalog import ShardedCatalog
from silvergrace.serving.distributed.world import World
from silvergrace.serving.limits import HttpError
from silvergrace.serving.rpc.channel import Caller, Failure, unwrap
from silvergrace.serving.worker.batcher import Batcher, QueuedRequest, RunningBatch
from silvergrace.serving.worker.commands import Infer, InferResult, Load, encode_fields
from silvergrace.serving.worker.edit_handler import EditHandler
from silvergrace.serving.worker.process import WarmVersion, describe, serve
from silvergrace.sharding.group import card_of


class ShardedBatcher(Batcher):
    """A batcher whose batches run on all ranks."""

    def __init__(self, engine: LiveEngine, load: Load, shards: ShardClient, catalog: ShardedCatalog) -> None:
        super().__init__(engine, load.name, load.version)
        self._shards, self._catalog, self.attributes = shards, catalog, catalog.attributes
        self._woken = asyncio.Event()  # by a request, or by the end of a batch

    def receive(self, caller: Caller, command: Infer) -> None:
        super().receive(caller, command)
        self._woken.set()

    def _prepare(self, request: Request) -> Prepared:
        return self._catalog.columns.prepare(request)

    async def _yield(self) -> None:
        if not self._should_start():
            await self._woken.wait()
            self._woken.clear()

    async def _start(self, batch: list[QueuedRequest]) -> None:
        prepared = [one.prepared for one in batch if one.prepared is not None]  # all, as a set shares no codec
        began, search = time.monotonic(), Search([one.request for one in prepared])
        replies = asyncio.gather(*self._shards.submit([search] * self._shards.size))
        replies.add_done_callback(lambda _: self._woken.set())
        self._running.append(RunningBatch(batch, replies.done, self._merge(prepared, replies), began))

    def _merge(self, batch: list[Prepared], replies: asyncio.Future[list]) -> Iterator[InferResult | Failure]:
        for one, *parts in zip(batch, *map(unwrap, replies.result()), strict=True):
            try:
                scores, sources, ids, _ = merged = self._catalog.merge(one, parts)
            except HttpError as error:
                yield Failure.of(error)
            else:
                names = ids.tobytes() if ids.ndim == 2 else ids.tolist()
                fields = encode_fields(merged.listed_fields())
                yield InferResult(mode_of(one), scores.tobytes(), sources.tobytes(), names, False, fields)


async def run(control: socket.socket, device: str | None, world: World, model_version: str, listener: int) -> None:
    """Serves as a worker does. `model_version` is the set's, and the peers connect to `listener`."""

    async def load_version(load: Load) -> WarmVersion:
        shard = load_shard(load.path, device, model_version, world)
        shards = ShardClient(ShardWorker(shard, world, load.name, load.version), world)
        await shards.form_group(socket.socket(fileno=listener), card_of(shard.device))
        catalog = await asyncio.to_thread(ShardedCatalog, shards, shard)
        handler = EditHandler(load, catalog.execute)
        await asyncio.to_thread(handler.catch_up, load.state)
        return describe(shard, model_version), ShardedBatcher(shard, load, shards, catalog), handler

    await serve(control, load_version)
    os._exit(0)  # a thread may be waiting in a collective
