"""A worker's main function: it loads a version, serves it until the supervisor disconnects, and drains."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Awaitable, Callable

from silvergrace.catalog.column_names import OWNERS
from silvergrace.errors import InputError
from silvergrace.live.engine import LiveEngine
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Caller, Channel, Failure
from silvergrace.serving.worker.batcher import Batcher
from silvergrace.serving.worker.commands import Load, Loaded, WorkerCommand
from silvergrace.serving.worker.edit_handler import EditHandler
from silvergrace.serving.worker.local_catalog import LocalCatalog
from silvergrace.serving.worker.shared_codec import SharedCodec, share_codec
from silvergrace.text.messages import last_line

WarmVersion = tuple[Loaded, Batcher, EditHandler]


async def run(control: socket.socket, device: str | None) -> None:
    async def load_version(load: Load) -> WarmVersion:
        engine = LiveEngine(load.path, device)
        batcher = Batcher(engine, load.name, load.version)
        codecs = share_codec(load.address, SharedCodec(engine.encoding, batcher.attributes.names))
        handler = EditHandler(load, LocalCatalog(engine, batcher.attributes, codecs).execute)
        handler.threads["pause"].submit(engine.catalog.warmup).result()  # in the thread that will pause
        handler.catch_up(load.state)
        return describe(engine, engine.manifest["model_version"]), batcher, handler

    await serve(control, load_version)


async def serve(control: socket.socket, load_version: Callable[[Load], Awaitable[WarmVersion]]) -> None:
    """Takes the supervisor's commands until it closes `control` or dies, and then drains."""
    loads: asyncio.Queue[tuple[Caller, Load]] = asyncio.Queue()

    def receive(caller: Caller, command: Load | WorkerCommand) -> None:
        if isinstance(command, Load):
            loads.put_nowait((caller, command))
        else:  # which never comes before the load is answered
            caller.send_when_done(handler.submit(command))

    supervisor = await sockets.open_channel(control, receive)
    supervisor.closed.add_done_callback(abandon := lambda _: os._exit(0))  # a load may be waiting for other ranks
    caller, load = await loads.get()
    try:
        loaded, batcher, handler = await load_version(load)
    except Exception as error:
        caller.send(load_failure(load.path, error))
        await supervisor.closed
        return
    supervisor.closed.remove_done_callback(abandon)
    front_ends: set[asyncio.Future[None]] = set()

    def accept() -> Channel:
        channel = Channel(batcher.receive)
        front_ends.add(channel.closed)
        channel.closed.add_done_callback(front_ends.discard)
        return channel

    gc.collect()
    gc.freeze()  # a full collection over torch's objects would stall every request
    server = await sockets.listen(load.address, accept)  # uvloop closes a server that nothing refers to
    caller.send(loaded)
    tasks = [asyncio.create_task(batcher.run()), asyncio.create_task(die_if_hung(batcher.progress))]
    await next(asyncio.as_completed([*tasks, supervisor.closed]))
    server.close()
    if front_ends:  # each closes its connection once it has its answers
        await asyncio.wait(front_ends, timeout=limits.PATIENCE_SECONDS)


def describe(engine: LiveEngine, model_version: str) -> Loaded:
    manifest, settings = engine.manifest, engine.catalog.config.item_columns()
    owners = manifest["publish"].get("owners", [one for one in OWNERS if one in engine.encoding.filters.names])
    return Loaded(model_version, manifest["modes"], engine.module.codec.width, str(engine.device), settings, owners)


def load_failure(path: str, error: Exception) -> Failure:
    if isinstance(error, InputError | HttpError):
        return Failure.of(error)
    return Failure(500, f"{path} failed to load: {type(error).__name__}: {last_line(error)}.")


async def die_if_hung(progress: Callable[[], int | None]) -> None:
    """Keeps an alarm set, which ends the process wherever it is stuck. The supervisor then starts another."""
    seen = None
    while True:
        if (now := progress()) is None or now != seen:
            signal.alarm(limits.HUNG_SECONDS)
        seen = now
        await asyncio.sleep(limits.HUNG_SECONDS / 10)
