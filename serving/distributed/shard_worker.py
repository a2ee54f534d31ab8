"""The commands that one shard takes, and how it runs them. A head gives its own shard the same ones as its peers."""

import asyncio
import functools
import logging
import os
import sys
from concurrent.futures import Future
from typing import Any, NoReturn

import msgspec
import torch

from silvergrace.artifact.shards import shard_of
from silvergrace.errors import InputError
from silvergrace.machine.devices import choose_device
from silvergrace.request.parsing import Request
from silvergrace.serving import limits
from silvergrace.serving.distributed.world import World
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import Failure, Result
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.batcher import request_failure
from silvergrace.serving.worker.commands import CatalogCommand, ThreadedCommand
from silvergrace.serving.worker.dispatcher import Dispatcher
from silvergrace.serving.worker.local_catalog import LocalCatalog
from silvergrace.sharding.columns import columns_in
from silvergrace.sharding.group import Group
from silvergrace.sharding.merging import ShardHits
from silvergrace.sharding.shard import Outcome, Shard


class FormGroup(ThreadedCommand[None]):
    """Forms the process group."""

    nccl: bool
    key: bytes  # which is new for each group
    in_step = True


class SyncStore(ThreadedCommand[dict[str, bytes]]):
    """Adds the other ranks' entries to the store by which the group forms, and gives all of this rank's."""

    entries: dict[str, bytes]
    thread = "read"


class Search(ThreadedCommand[list[ShardHits | Failure]]):
    """Finds the shard's best items for each request of a batch."""

    requests: list[Request]
    in_step = True


class Examine(ThreadedCommand[tuple[ShardHits, bytes]]):
    """Finds all of a request's candidates in the shard. The item's own shard also explains it, as JSON."""

    request: Request
    item_id: str
    in_step = True


class Titles(ThreadedCommand[list[str]]):
    """Reads the title of each id, which is empty where the shard lacks the item."""

    ids: list[str]
    thread = "read"


class ListNames(ThreadedCommand[tuple[dict[str, bool], set[int]]]):
    """Lists the shard's columns, as `columns_in` does, and the `KnownAttributes` of its rules."""


ShardCommand = CatalogCommand | FormGroup | SyncStore | Search | Examine | Titles | ListNames


def device_of(name: str | None, world: World) -> torch.device:
    if name not in (None, "cuda") or not torch.cuda.is_available():
        return choose_device(name)
    if world.local_rank >= (count := torch.cuda.device_count()):
        raise InputError(
            f"each rank takes its own GPU, and torch sees {count} here. Run fewer ranks on this machine, or give "
            "--device cuda:0 for them to share one."
        )
    return torch.device("cuda", world.local_rank)


def load_shard(path: str, device: str | None, model_version: str, world: World) -> Shard:
    """Loads this rank's shard of the set with that version. The file may have changed since its manifest was read."""
    if (chosen := device_of(device, world)).type == "cuda":
        torch.cuda.set_device(chosen)
    os.dup2(2, 1)  # gloo and NCCL write notes to standard output, which is for the host's URLs
    sys.setswitchinterval(limits.SWITCH_SECONDS)  # a batch passes through three threads
    shard = Shard(path, chosen, limits.BATCH)
    if shard.manifest.get("shard") != {"index": world.rank, "count": world.size, "model_version": model_version}:
        raise InputError(f"{path} was overwritten in place. Copy it back, or switch to another version.")
    return shard


class ShardWorker(Dispatcher):
    """Runs one shard's commands. Those that are in step share one thread, so every rank takes them in one order."""

    def __init__(self, shard: Shard, world: World, name: str, version: str) -> None:
        # A thread's own GPU is the first, where pinning memory would give every rank a context.
        select_gpu = functools.partial(torch.cuda.set_device, shard.device) if shard.device.type == "cuda" else None
        super().__init__(name, version, select_gpu)
        self._shard, self._world, self._store = shard, world, torch.distributed.HashStore()
        self._attributes = KnownAttributes(shard.module.codec)
        self._catalog = LocalCatalog(shard, self._attributes)
        self.threads["step"].submit(shard.catalog.warmup).result()  # in the thread that will pause

    def submit(self, command: ThreadedCommand[Result]) -> asyncio.Future[Result | Failure]:
        done: Future[Any] = self.threads["step" if command.in_step else command.thread].submit(self._attempt, command)
        if isinstance(command, Search):  # the next batch is launched while the device works on this one
            done = self.threads["finish"].submit(self._finish, done)
        return asyncio.wrap_future(done)

    def execute(self, command: ShardCommand) -> Any:
        world, shard = self._world, self._shard
        match command:
            case FormGroup(nccl, key):
                return self._form_group(key, shard.device if nccl else None)
            case SyncStore(entries):
                for name in entries.keys() - self._store.list_keys():
                    self._store.set(name, entries[name])  # type: ignore[arg-type]
                return {name: self._store.get(name) for name in self._store.list_keys()}
            case Search(requests):
                return shard.search(requests)
            case Examine(request, item_id):
                is_home = shard_of(item_id, world.size) == world.rank or len(shard.encoding.ids.known([item_id])) > 0
                if isinstance(found := shard.examine(request, item_id if is_home else None), Exception):
                    return self._failure(found)
                return found[0], msgspec.json.encode(found[1])
            case Titles(ids):
                return shard.snapshot.titles(ids)
            case ListNames():
                return columns_in(shard), self._attributes.in_rules
            case _:
                return self._catalog.execute(command)

    def _form_group(self, key: bytes, nccl_device: torch.device | None) -> Failure | None:
        try:
            world = self._world
            self._shard.group = Group(self._store, world.rank, world.size, nccl_device, limits.HUNG_SECONDS, key)
        except Exception as error:  # the load fails, and says why
            return self._failure(error)
        return None

    def _finish(self, launched: Future[list[Outcome]]) -> list[ShardHits | Failure]:
        try:
            return [request_failure(one) if isinstance(one, Exception) else one() for one in launched.result()]
        except Exception as error:
            self._die(error)

    def _die(self, error: Exception) -> NoReturn:
        log("rank failed", logging.ERROR, error, model=self._name, version=self._version, rank=self._world.rank)
        os._exit(1)
