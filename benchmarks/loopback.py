"""A server in a process of its own, on free ports of this machine. The tests start theirs this way too."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

HOST = "127.0.0.1"
_START_SECONDS = 300
_STOP_SECONDS = 20


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def call(port: int, path: str, body: bytes | None = None, method: str = "POST") -> tuple[int, bytes]:
    """The status and the body that answer a GET, or a call with JSON."""
    with closing(http.client.HTTPConnection(HOST, port, timeout=120)) as connection:
        connection.request("GET" if body is None else method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving(command: Sequence[Any], port: int, path: str, body: bytes | None = None, **options: Any) -> Iterator[int]:
    """Yields the server's process id once `call` gets a 200, and ends its process group after. Options are Popen's."""
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
        try:
            _await_ready(server, port, path, body)
            yield server.pid
        except Exception as error:
            output.seek(max(os.fstat(output.fileno()).st_size - 4000, 0))
            error.add_note(f"The server's output ends:\n{output.read().decode(errors='replace')}")
            raise
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _await_ready(server: subprocess.Popen[bytes], port: int, path: str, body: bytes | None) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            if call(port, path, body)[0] == 200:
                return
        time.sleep(0.2)
    raise RuntimeError("The server did not become ready.")
