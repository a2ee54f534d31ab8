"""The process that holds one version. So a load, however slow or fatal, never touches a version that is serving."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch

from silvergrace.engine import Engine
from silvergrace.errors import InputError
from silvergrace.executor import LEAST_K, MOST_CAPTURED_K
from silvergrace.messages import last_line
from silvergrace.serving import limits
from silvergrace.serving.batcher import Batcher
from silvergrace.serving.catalog.follower import Follower
from silvergrace.serving.wire import Channel, Failure, Loaded

MOST_WARMED_K = 1024  # at every batch size


def _doublings(first: int, last: int) -> list[int]:
    return [first << step for step in range((last // first).bit_length())]


def _warming_batches(engine: Engine) -> Iterator[list[dict[str, Any]]]:
    """One request of each kind compiles the kernels. A GPU also has a graph for each size of the usual kinds."""
    codec = engine.module.codec
    base: dict[str, Any] = {"history": codec.ids.read(torch.arange(1))}
    if codec.features is None and codec.own_encoder is None:
        base["vector"] = [1.0] * codec.width
    on_gpu = engine.device.type == "cuda"
    for mode in engine.manifest["modes"]:
        for k in _doublings(LEAST_K, MOST_CAPTURED_K) if on_gpu else [LEAST_K, MOST_WARMED_K]:
            request = base | {"mode": mode, "k": min(k, codec.max_k)}
            most = 2 if not on_gpu else limits.BATCH if k <= MOST_WARMED_K else 1
            for size in reversed(_doublings(1, most)):  # smaller graphs then fit in the memory of larger ones
                yield [request] * size
        if mode != "hybrid":
            yield [base | {"mode": mode, "rank": False}]


def warmed(engine: Engine) -> Engine:
    for batch in _warming_batches(engine):
        engine.answer([engine.prepare(request) for request in batch])
    return engine


async def die_if_hung(progress: Callable[[], int | None]) -> None:
    """The alarm ends the process wherever it is stuck, and the supervisor then starts another."""
    seen = None
    while True:
        if (now := progress()) is None or now != seen:
            signal.alarm(limits.HUNG_SECONDS)
        seen = now
        await asyncio.sleep(limits.HUNG_SECONDS / 10)


async def run(
    control: socket.socket, name: str, version: str, path: str, device: str | None, address: str, state: str | None
) -> None:
    """Serves until the supervisor closes `control`, or dies. `state` is the folder that holds the edits."""
    loop = asyncio.get_running_loop()
    # No order comes before `Loaded`.
    _, supervisor = await loop.create_unix_connection(
        lambda: Channel(lambda *order: follower.receive(*order)), sock=control
    )
    try:
        engine = Engine(path, device)
        batcher = Batcher(engine, name, version)
        follower = Follower(engine, name, version, batcher.attributes, warmed)
        follower.catch_up(state)
    except Exception as error:
        if isinstance(error, InputError):
            supervisor.send(Failure(0, 400, str(error)))
        else:
            supervisor.send(Failure(0, 500, f"{path} failed to load: {type(error).__name__}: {last_line(error)}."))
        await supervisor.closed
        return
    gc.collect()
    gc.freeze()  # a full collection over torch's objects would stall every request
    # uvloop closes a server that nothing refers to.
    server = await loop.create_unix_server(lambda: Channel(batcher.receive), address)
    manifest = engine.manifest
    renames = manifest["config"]["columns"]["items"]
    supervisor.send(Loaded(manifest["model_version"], manifest["modes"], str(engine.device), renames))
    tasks = [asyncio.create_task(batcher.run()), asyncio.create_task(die_if_hung(batcher.progress))]
    await next(asyncio.as_completed([*tasks, supervisor.closed]))
    server.close()
