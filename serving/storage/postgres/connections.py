"""Connections to PostgreSQL that take SQLite's queries and values, and that give up on a server which falls silent."""

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Format, TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper

from silvergrace.errors import InputError
from silvergrace.serving.storage.location import DatabaseUrl

SILENT_SECONDS = 5.0  # after which a short query fails
LOCK_SECONDS = 1  # that one attempt at a lock waits, so that a connection which waits is not silent

_MOST_IDLE = 6
_DEFAULTS = {  # of libpq's parameters, each with the variable that overrides it
    ("connect_timeout", "PGCONNECT_TIMEOUT"): "5",
    ("target_session_attrs", "PGTARGETSESSIONATTRS"): "primary",  # a standby may lack a pause
}
# A cached plan may date from when a table was empty. A 200 promises that the change is durable, whatever the default.
_SETTINGS = f"""
SET search_path = silvergrace; SET plan_cache_mode = force_custom_plan; SET jit = off;
SET default_transaction_isolation = 'read committed'; SET lock_timeout = '{LOCK_SECONDS}s';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_TEXT = psycopg.postgres.types["text"].oid
_ESCAPED = re.compile("\1(.)")


class _TextDumper(Dumper):
    """Escapes NUL, which an id may hold and PostgreSQL's text may not. Texts keep their order."""

    format, oid = Format.BINARY, _TEXT

    def dump(self, text: str) -> bytes:
        return text.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


class _TextLoader(Loader):
    """The reverse of `_TextDumper`."""

    format = Format.BINARY

    def load(self, data: Any) -> str:
        text = str(data, "utf-8")
        return _ESCAPED.sub(lambda match: chr(ord(match[1]) - 1), text) if "\1" in text else text


class TimedConnection(psycopg.Connection[tuple[Any, ...]]):
    """A connection that breaks itself after `patience` seconds of silence.

    TCP's own timeouts would miss a server or a proxy that has stopped while its kernel goes on answering.
    """

    patience = SILENT_SECONDS

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._timed(gen), *args, **options)

    def _timed(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard, ready = time.monotonic(), None
        while True:
            try:
                wanted = steps.send(ready)
            except StopIteration as end:
                return end.value
            if ready := (yield wanted):
                heard = time.monotonic()
            elif time.monotonic() - heard > self.patience:
                with socket.socket(fileno=os.dup(self.pgconn.socket)) as ours, contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)


class Queries:
    """The storage's `Connection`, over one of psycopg's."""

    def __init__(self, connection: TimedConnection) -> None:
        self.connection = connection

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Any:
        return psycopg.RawCursor(self.connection).execute(_numbered(query), values, binary=True)

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> None:
        psycopg.RawCursor(self.connection).executemany(_numbered(query), rows)

    def run(self, script: str) -> Any:
        """Runs statements that have no values, in one exchange. The cursor is at the last one's result."""
        cursor = self.connection.execute(script.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor


def _numbered(query: str) -> bytes:
    first, *others = query.split("?")
    return "".join([first, *(f"${number}{part}" for number, part in enumerate(others, 1))]).encode()


class Connections:
    """Lends connections to any thread, and keeps a few for the next."""

    def __init__(self, url: DatabaseUrl) -> None:
        try:
            given = conninfo_to_dict(url.secret)
        except (psycopg.Error, UnicodeError):  # whose message may quote the password
            raise InputError(
                f"libpq cannot read the URL of {url}. Check its parameters, and write % in a password as %25."
            ) from None
        defaults = {name: value for (name, variable), value in _DEFAULTS.items() if variable not in os.environ}
        self._parameters: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}
        self._idle: list[Queries] | None = []  # None once closed
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, None
        for queries in idle or ():
            queries.connection.close()

    def connect(self) -> Queries:
        connection = TimedConnection.connect(autocommit=True, **self._parameters)
        connection.adapters.register_dumper(str, _TextDumper)
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        connection.adapters.register_loader(_TEXT, _TextLoader)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            (queries := Queries(connection)).run(_SETTINGS)
            on_failure.pop_all()
        return queries

    @contextlib.contextmanager
    def borrow(self, first: str = "") -> Iterator[Queries]:
        """A connection that has run `first`, which must be safe to run twice. What is left open is rolled back."""
        with self._lock:
            queries = self._idle.pop() if self._idle else None
        try:
            try:
                if queries is not None:
                    queries.run(first)
            except psycopg.Error:
                assert queries is not None
                if not queries.connection.broken:
                    raise
                self._take_back(queries)
                self._close_idle()  # it broke while it was idle, so the others have too
                queries = None
            if queries is None:
                (queries := self.connect()).run(first)
            yield queries
        finally:
            if queries is not None:
                self._take_back(queries)

    def _close_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().connection.close()

    def _take_back(self, queries: Queries) -> None:
        connection = queries.connection
        connection.patience = SILENT_SECONDS
        if connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            with contextlib.suppress(psycopg.Error):
                connection.rollback()
        with self._lock:
            is_sound = connection.info.transaction_status == TransactionStatus.IDLE
            if is_sound and self._idle is not None and len(self._idle) < _MOST_IDLE:
                self._idle.append(queries)
                return
        connection.close()
