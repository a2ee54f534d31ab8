"""A real PostgreSQL in a temporary folder, on a free port of loopback. The tests use it too."""

import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psycopg


def programs() -> Path:
    """The folder of the server's programs, which Debian keeps out of the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        raise RuntimeError("PostgreSQL is not installed. Run `make postgres`, or put initdb in the PATH.")
    return Path(found).resolve().parent


class Postgres:
    """A server, for the time of a `with`. Unless `durable` it never syncs, which matters only if the machine fails."""

    def __init__(self, durable: bool = True) -> None:
        self.password, self._durable, self._numbers = secrets.token_hex(8), durable, itertools.count()
        self._programs, self._user = programs(), dict[str, Any]()
        if os.geteuid() == 0:  # as which it refuses to run
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))  # which that user can reach
        (self._folder / "password").write_text(self.password)
        for path in (self._folder, self._folder / "password") if self._user else ():
            os.chown(path, self._user["user"], self._user["group"])
        access = "--username=ads", "--auth=md5", "--pwfile=password"
        self._run("initdb", "--no-sync", "--encoding=UTF8", "--no-locale", *access, "data").wait()
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://ads:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, script: str, url: str | None = None) -> list[Any]:
        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(script.encode())
            return cursor.fetchall() if cursor.description else []

    def make_database(self, options: str = "") -> str:
        self.execute(f"CREATE DATABASE {(name := f'state{next(self._numbers)}')} {options}")
        return name

    def start(self) -> None:
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        settings |= {"fsync": self._durable, "max_connections": 200, "dynamic_shared_memory_type": "mmap"}
        self._server = self._run("postgres", "-D", "data", *(f"--{name}={value}" for name, value in settings.items()))
        while True:
            try:
                self.execute("SELECT")
                return
            except psycopg.OperationalError:
                if self._server.poll() is not None:
                    raise RuntimeError((self._folder / "log").read_text()) from None
                time.sleep(0.05)

    def stop(self) -> None:
        """Stops it as a crash would, so that the next start recovers from its log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def _run(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("a") as log:
            command = [str(self._programs / program), *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._user)
