"""The supervisor's main function: it takes the ports and the state, starts the children, and stops them in order."""

import asyncio
import contextlib
import ctypes
import platform
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from joblib import cpu_count

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.distributed.rank_registry import RankRegistry
from silvergrace.serving.distributed.world import World
from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.http.access import check_exposure
from silvergrace.serving.http.ports import listen, start_server, url_of
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log, log_as_json
from silvergrace.serving.rpc.child import stop_signal
from silvergrace.serving.rpc.sockets import new_address
from silvergrace.serving.storage.location import Location
from silvergrace.serving.storage.model_repository import ModelRepository
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor import upsert_body
from silvergrace.serving.supervisor.children import FrontEnd
from silvergrace.serving.supervisor.follower import Follower
from silvergrace.serving.supervisor.management import management_application, metrics_application
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.startup import Startup
from silvergrace.serving.supervisor.versions import Versions

MOST_FRONT_ENDS = 16  # more would outrun a worker
_LAST_FLUSH_SECONDS = 5
_M_ARENA_MAX = -8  # of glibc's malloc.h


class Settings(NamedTuple):
    """The options of `silvergrace serve`."""

    path: Path
    state: Location | None
    host: str
    port: int
    management_port: int
    metrics_port: int
    device: str | None
    max_stale: float = 30
    world: World | None = None  # of which this is rank 0


def serve(settings: Settings, on_ready: Callable[[dict[str, str]], None]) -> None:
    """Runs the host until SIGTERM or SIGINT. `on_ready` gets the URL of each port."""
    if platform.system() != "Linux":  # its processes share their metrics through memfd and /proc
        raise InputError("the HTTP host runs only on Linux. Use a Linux container.")
    if not 1 <= settings.max_stale <= 86_400:
        raise InputError(f"--max-stale: expected from 1 to 86400 seconds, and got {settings.max_stale:g}.")
    check_exposure(settings.host)
    log_as_json()
    sys.setswitchinterval(limits.SWITCH_SECONDS)  # threads parse and commit, and a pause must not wait for them
    _share_one_heap()
    try:
        asyncio.run(_until_signalled(settings, on_ready))
    except HttpError as error:
        raise InputError(str(error)) from None


def _share_one_heap() -> None:
    """Has all threads allocate from one heap. Else malloc and Arrow each keep the most that every thread has needed."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    pa.set_memory_pool(pa.system_memory_pool())


def _count_front_ends() -> int:
    """On slow cores the front ends limit the rate before a GPU does, so they get most of them."""
    return max(1, min(5 * cpu_count() // 6, MOST_FRONT_ENDS))


async def _until_signalled(settings: Settings, on_ready: Callable[[dict[str, str]], None]) -> None:
    stopping = stop_signal()
    async with contextlib.AsyncExitStack() as stack:
        ranks = None if settings.world is None else await stack.enter_async_context(RankRegistry(settings.world))
        starting = asyncio.create_task(_start(settings, ranks, stack))
        await asyncio.wait((starting, stopping), return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            log("ready", urls=starting.result())
            on_ready(starting.result())
            await stopping
        else:
            starting.cancel()
            await asyncio.wait([starting])
        log("stopping")
        if ranks is not None:
            ranks.begin_to_stop()


async def _start(settings: Settings, ranks: RankRegistry | None, stack: contextlib.AsyncExitStack) -> dict[str, str]:
    """Starts the host, and leaves on `stack` how to stop: management, the front ends, which drain, and the workers."""
    repository = ModelRepository(settings.path)
    if ranks is not None and not repository.root.is_dir():
        raise InputError(
            f"{settings.path} is one file, so only one of the {ranks.world.size} ranks would work. Serve it without "
            f"torchrun, or split it: silvergrace publish --from {settings.path} --shards {ranks.world.size} ..."
        )
    listeners = listen(settings.host, settings.port, "--port", _count_front_ends())
    (management,) = listen(settings.host, settings.management_port, "--management-port")
    (metrics,) = listen(settings.host, settings.metrics_port, "--metrics-port")
    state = State(settings.state or repository.usual_state, lazy=not (settings.state or repository.is_folder))
    stack.callback(state.close)
    experiment_store, address = ExperimentStore(state), new_address()
    stack.callback((await experiment_store.listen(address)).close)

    front_ends = [FrontEnd(listener, address, state.storage.local_folder) for listener in listeners]
    versions = Versions(repository, state, front_ends, settings.device, ranks)
    replicas = Replicas(state.storage, listeners[0].getsockname()[1], settings.max_stale)
    follower = Follower(versions, replicas)
    for stop in (versions.stop, follower.stop, replicas.leave):
        stack.push_async_callback(stop)
    stack.push_async_callback(_drain, front_ends, listeners)
    await asyncio.gather(*(front_end.start() for front_end in front_ends))
    stack.push_async_callback((await start_server(metrics_application(replicas), metrics)).cleanup)
    await asyncio.gather(Startup(versions, replicas).run(), asyncio.to_thread(upsert_body.warm))
    await replicas.join(follower)
    app = management_application(versions, replicas, experiment_store)
    # A load under way is abandoned at a stop: it has not been acknowledged.
    stack.push_async_callback((await start_server(app, management, 1)).cleanup)
    return {"inference": url_of(listeners[0]), "management": url_of(management), "metrics": url_of(metrics)}


async def _drain(front_ends: Sequence[FrontEnd], listeners: Sequence[socket.socket]) -> None:
    for listener in listeners:
        listener.close()
    await asyncio.gather(*(front_end.stop(limits.PATIENCE_SECONDS + _LAST_FLUSH_SECONDS) for front_end in front_ends))
