"""A child process: its parent's handle on it, and the code that it runs first."""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, Self, get_type_hints

import msgspec
import uvloop

from silvergrace.serving.monitoring.logs import log, log_as_json
from silvergrace.serving.monitoring.shared_metrics import CHILDREN, count_in
from silvergrace.serving.rpc.channel import Channel, Failure, Handler
from silvergrace.serving.rpc.sockets import open_channel

_STOPS = (signal.SIGINT, signal.SIGTERM)


def stop_signal() -> asyncio.Task[Any]:
    """A task that ends at SIGINT or SIGTERM, for a process that has children to stop in order."""
    signalled = asyncio.Event()
    for number in _STOPS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return asyncio.create_task(signalled.wait())


async def _spawn(*command: str, **options: Any) -> asyncio.subprocess.Process:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # the child inherits this, for the time of its imports
    try:
        return await asyncio.create_subprocess_exec(*command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


class Child:
    """A child process and the channel to it. `start` makes one, and the end of an `async with` stops it."""

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel, metrics: int) -> None:
        self.pid, self.channel, self.call = process.pid, channel, channel.call
        self.aborted: Failure | None = None  # why, after `abort`
        self._process = process
        self._metrics: int | None = metrics

    @classmethod
    async def start(
        cls, module: str, files: Sequence[int] = (), handler: Handler | None = None, **arguments: Any
    ) -> "Child":
        """Calls the module's `run` in a new process, with its end of the channel and `arguments`.

        `handler` takes the child's own calls.
        """
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            # Nothing is awaited once the process exists, or a cancellation would leave it with no owner.
            channel = await open_channel(ours, handler)
            on_failure.callback(channel.close)
            on_failure.callback(CHILDREN.close, block := CHILDREN.open())
            spawn = _spawn(
                *(sys.executable, "-P", "-m", __name__, module),
                *(str(theirs.fileno()), str(block), json.dumps(arguments)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), block, *files],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            try:
                process = await asyncio.shield(spawning := asyncio.ensure_future(spawn))
            except asyncio.CancelledError:  # left to itself, uvloop would not wait for the process to end
                (process := await spawning).kill()
                await process.wait()
                raise
            on_failure.pop_all()
        return cls(process, channel, block)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    def abort(self, reason: Failure) -> None:
        """Kills the process, and keeps the first reason for whoever awaits its load."""
        self.aborted = self.aborted or reason
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def ended(self) -> int:
        status = await self._process.wait()
        if self._metrics is not None:
            CHILDREN.close(self._metrics)
            self._metrics = None
        return status

    async def stop(self, patience: float = 0) -> None:
        """Ends the process, and waits for that even if the caller is cancelled meanwhile.

        A child takes the end of its channel as the sign to finish, so none outlives a supervisor that is killed.
        """
        self.channel.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), patience)
        finally:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            try:
                await self.ended()
            except asyncio.CancelledError:
                await self.ended()
                raise


def _main(module: str, control: str, block: str, arguments: str) -> None:
    # A terminal and systemd signal every process at once, but they must stop in the supervisor's order.
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    logging.captureWarnings(True)
    log_as_json("silvergrace", "py.warnings")
    try:
        count_in(int(block))
        run = importlib.import_module(f"silvergrace.serving.{module}").run
        kinds = get_type_hints(run)
        typed = {name: msgspec.convert(value, kinds[name]) for name, value in json.loads(arguments).items()}
        uvloop.run(run(socket.socket(fileno=int(control)), **typed))
    except Exception as error:
        log("process failed", logging.ERROR, error, process=module)
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
