"""The supervisor's front ends and workers, each restarted when it dies."""

import asyncio
import contextlib
import logging
import shlex
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from prometheus_client import Counter

from silvergrace.artifact import read_manifest, shards
from silvergrace.errors import InputError
from silvergrace.live.times import VersionTimes
from silvergrace.serving import limits
from silvergrace.serving.frontend import statistics
from silvergrace.serving.frontend.routes import Routes
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.monitoring.shared_metrics import CHILDREN
from silvergrace.serving.rpc.channel import DISCONNECTED, Caller, Failure
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.rpc.sockets import new_address
from silvergrace.serving.storage.model_repository import ModelRepository, age_of
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.worker.commands import Load, Loaded

RESTARTS = Counter("silvergrace_restarts", "Processes that died and were started again.", ["process"], registry=None)

_LONGEST_PAUSE = 30.0  # seconds between attempts to restart


def torchrun_advice(ranks: int, served: Path) -> str:
    return f"Run: torchrun --nproc-per-node {ranks} --master-port 29500 -m silvergrace serve {shlex.quote(str(served))}"


class SupervisedProcess:
    """A process that is started again until `stop`."""

    role: str
    child: Child
    _monitor: asyncio.Task[None] | None = None
    _restarted: Callable[[], Awaitable[None]] | None = None  # called after each restart

    async def start(self) -> None:
        await self._launch()
        self._monitor = asyncio.create_task(self._restart_when_dead())

    async def stop(self, patience: float = 0) -> None:
        if self._monitor is not None:
            await self.stop_restarting()
            await self.child.stop(patience)

    async def stop_restarting(self) -> None:
        if self._monitor is not None:
            self._monitor.cancel()
            await asyncio.wait([self._monitor])

    async def _launch(self) -> None:
        """Starts `child`, and returns when it serves. If it raises, it leaves no process."""
        raise NotImplementedError

    async def _restart_when_dead(self) -> None:
        while True:
            status = await self.child.ended()
            log("process died", logging.ERROR, process=self.role, child=self.child.pid, status=status)
            RESTARTS.labels(self.role).inc()
            pause = 0.5
            while True:
                try:
                    await self._launch()
                    break
                except (HttpError, InputError, OSError) as error:
                    log("restart failed", logging.ERROR, process=self.role, reason=str(error))
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            if self._restarted is not None:
                await asyncio.shield(self._restarted())


def _report(caller: Caller, command: statistics.ReadStatistics) -> None:
    report = asyncio.to_thread(lambda: statistics.report(CHILDREN.collect(), command.versions))
    caller.send_when_done(asyncio.create_task(report))


class FrontEnd(SupervisedProcess):
    """A front end's process. The supervisor holds its socket, so connections wait there during a restart."""

    role = "front_end"

    def __init__(self, listener: socket.socket, exposures_address: str, exposures_folder: Path) -> None:
        self._arguments = {"listener": listener.fileno(), "exposures_address": exposures_address}
        self._arguments["exposures_folder"] = str(exposures_folder)
        self._listener, self._routes = listener, Routes({}, starting=True)
        self._ready_until = 0.0
        self._updating = asyncio.Lock()

    async def follow(self, routes: Routes) -> None:
        """Gives it new routes, and returns once no request can follow earlier ones."""
        self._routes = routes
        async with self._updating:
            await self._send_routes()

    def extend(self, until: float) -> asyncio.Future[Failure | None]:
        """Lets it answer requests until then, by `limits.uptime`. It stops by itself, whatever has become of us."""
        self._ready_until = until
        return self.child.call(msgspec.structs.replace(self._routes, ready_until=until))

    async def _send_routes(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * limits.PATIENCE_SECONDS):
                return await self.extend(self._ready_until) is not DISCONNECTED
        await self.child.stop()
        return False

    async def _launch(self) -> None:
        async with self._updating:
            self.child = await Child.start("frontend.process", [self._listener.fileno()], _report, **self._arguments)
            try:
                if not await self._send_routes():
                    raise HttpError(500, "A front end failed to start. The log says why.")
            except BaseException:
                await self.child.stop()
                raise


class Worker(SupervisedProcess):
    """The process that holds one version."""

    role = "worker"
    loaded: Loaded
    address: str
    times: VersionTimes
    _file: BinaryIO  # open from the first load, so a restart gets the same weights whatever has become of the name

    def __init__(
        self,
        repository: ModelRepository,
        name: str,
        version: str,
        device: str | None,
        coordinator: EditCoordinator,
        restarted: Callable[[], Awaitable[None]],
    ) -> None:
        """`restarted` is called after a restart, which changes `address`."""
        self._repository, self._name, self._version = repository, name, version
        self._device, self._coordinator, self._restarted = device, coordinator, restarted

    @property
    def ready(self) -> bool:
        return not self.child.channel.closed.done()

    async def start(self, after: int | None = None) -> None:
        """`after` is that of the version's times on other replicas, whose copies of the file arrived at other times."""
        self._path = self._repository.file(self._name, self._version)
        self._check(manifest := read_manifest(self._path))  # most bad files are refused without starting a process
        now = await asyncio.to_thread(self._coordinator.edit_log.storage.now)
        times = VersionTimes.of(manifest, now / 10**6 - age_of(self._path))
        self.times = times if after is None else times._replace(after=after)
        self._file = self._path.open("rb")
        try:
            await super().start()
        except BaseException:
            self._release()
            raise

    async def stop(self, patience: float = 0) -> None:
        try:
            await super().stop(patience)
        finally:
            self._release()

    def _release(self) -> None:
        self._file.close()

    def _check(self, manifest: dict[str, Any]) -> None:
        if (shard := manifest.get("shard")) is None:
            return
        if shards.NAME.fullmatch(f"{self._version}.pt"):  # the set lies where the store has a model's versions
            folder = self._repository.root / self._name
            raise InputError(
                f"{folder} is a set of shards, and in a store a set is the folder <name>/<version>.pt. Move it there, "
                f"or serve it alone. {torchrun_advice(shard['count'], folder)}"
            )
        reason = f"The file is shard {shard['index']} of {shard['count']}, and holds only a part of the catalog."
        log("serving one shard", logging.WARNING, model=self._name, version=self._version, reason=reason)

    async def _spawn(self) -> Child:
        return await Child.start("worker.process", [self._file.fileno()], device=self._device)

    async def _launch(self) -> None:
        path, alias, address = self._path, f"/dev/fd/{self._file.fileno()}", new_address()
        await asyncio.to_thread(self._coordinator.edit_log.storage.verify)  # it would be refused after its load
        log("loading", model=self._name, version=self._version)
        child = await self._spawn()
        try:
            load = Load(self._name, self._version, alias, self.times, self._coordinator.edit_log.location, address)
            reply = await child.call(load)
            if (reply := child.aborted or reply) is DISCONNECTED:
                raise HttpError(500, f"The process that was loading {path} died, with status {await child.ended()}.")
            if isinstance(reply, Failure):
                raise HttpError(reply.status, reply.message.replace(alias, str(path)))
            if self._monitor is not None and reply.model_version != self.loaded.model_version:
                raise InputError(f"{path} was overwritten in place. Copy it back, or switch to another version.")
            await self._coordinator.add_worker(self._version, child, self.times, reply.owners)
        except BaseException:
            await child.stop()
            raise
        self.child, self.loaded, self.address = child, reply, address
        log("loaded", model=self._name, version=self._version, model_version=reply.model_version, device=reply.device)
