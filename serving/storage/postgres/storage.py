"""A host's access to a state in PostgreSQL, which is the replicas' log and their lock.

A commit takes its number under a row lock, as a sequence's numbers would commit out of order. Pauses, edits and the
choice of versions each have their own row, so a pause waits for no edit.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psycopg

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.interface import FOLLOWED, PAUSES, STATE, Connection, Contact, Roster, Storage
from silvergrace.serving.storage.location import DatabaseUrl
from silvergrace.serving.storage.postgres import schema
from silvergrace.serving.storage.postgres.connections import Queries
from silvergrace.serving.storage.postgres.history import Head
from silvergrace.serving.storage.postgres.reader import BULKY, BULKY_SECONDS, CHANNEL, PostgresReader

STALLED_SECONDS = 10  # after which a host that holds a lock and says nothing loses it
RESOLVING_SECONDS = 5  # for which a host tries to learn what became of a commit

_UNCHANGED = " Nothing has changed."
_CHECK_IN = """
INSERT INTO replicas VALUES (?, clock_timestamp(), ?, ?)
ON CONFLICT (id) DO UPDATE SET contact = excluded.contact, status = excluded.status
"""
_AGE = "extract(epoch FROM clock_timestamp() - contact)::float8"
_LISTED = f"{_AGE} < max_stale + 3600"  # so that one which died can be seen for an hour
# The server's own timeout misses a host that stops in the middle of a pipeline.
_EVICT = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_xid IN (SELECT xmax FROM commits WHERE partition = ?) AND wait_event IN ('ClientRead', 'ClientWrite')
    AND extract(epoch FROM clock_timestamp() - greatest(query_start, state_change)) > ?
"""


def _begin(stalled: float) -> str:
    return f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = {round(1000 * stalled)}"


class PostgresStorage(PostgresReader, Storage):
    """One of the writers of a database."""

    is_shared = True

    def __init__(self, url: DatabaseUrl, must_exist: bool) -> None:
        super().__init__(url)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._open(must_exist)
            except HttpError as error:
                raise InputError(str(error)) from None
            on_failure.pop_all()
        name = f"silvergrace-{os.geteuid()}-{self._history.heads[STATE].state}"
        self.local_folder = Path(os.environ.get("TMPDIR") or "/tmp", name)  # `tempfile` fails if that is full

    @property
    def is_made(self) -> bool:
        return True

    def read(self, partition: str, query: str, *values: Any) -> list[Any]:
        with self.snapshot(partition) as database:
            return database.execute(query, values).fetchall()

    def verify(self) -> None:
        with self._session() as database:
            self._history.check(database)

    def number(self, partition: str) -> int:
        return self._history.heads[partition].count

    @contextlib.contextmanager
    def transaction(self, partition: str) -> Iterator[Connection]:
        with self._session(outcome=_UNCHANGED) as database:
            head = self._lock(database, partition).next()
            if partition in BULKY:
                database.connection.patience = BULKY_SECONDS
            yield database
            query = "UPDATE commits SET count = ?, tokens = ? WHERE partition = ?"
            database.execute(query, (head.count, head.tokens, partition))
            # Commits that notify take turns, so this one may wait for another's to reach the disk.
            news = f"SET LOCAL lock_timeout = 0; NOTIFY {CHANNEL}, '{partition}'; " if partition in FOLLOWED else ""
            try:
                database.run(f"{news}COMMIT")
            except psycopg.Error:
                if not database.connection.broken or not self._was_committed(partition, head):
                    raise
        self._history.note(partition, head)

    @contextlib.contextmanager
    def exclusive(self, name: str) -> Iterator[Callable[[], None]]:
        def keep() -> None:
            with contextlib.suppress(psycopg.Error):
                database.run("SELECT")

        with self._session(outcome=_UNCHANGED) as database:
            self._take_turn(database, name, limits.HUNG_SECONDS)
            yield keep
            with contextlib.suppress(psycopg.Error):
                database.run("COMMIT")

    def check_in(self, id: str, max_stale: float, status: bytes, news: str | None = None) -> None:
        with self._session(f"SET application_name = '{self._history.claim()}'") as database:
            database.execute(_CHECK_IN, (id, float(max_stale), status))
            if news:
                database.execute("SELECT pg_notify(?, ?)", (CHANNEL, news))

    def check_out(self, id: str) -> None:
        with self._session() as database:
            database.execute(f"DELETE FROM replicas WHERE id = ? OR NOT {_LISTED}", (id,))
            database.run(f"NOTIFY {CHANNEL}, '{STATE}'")

    def roster(self) -> Roster:
        with self._session() as database:
            heads = self._history.check(database)
            # The margin is for a clock that runs at another rate than the host's.
            query = f"SELECT id, {_AGE}, max_stale * 1.01 - {_AGE}, status FROM replicas WHERE {_LISTED} ORDER BY id"
            contacts = [Contact(*row) for row in database.execute(query)]
        return Roster({partition: heads[partition].count for partition in FOLLOWED}, contacts)

    def _open(self, must_exist: bool) -> None:
        with self._session() as database:
            self._take_turn(database, "schema", limits.PATIENCE_SECONDS)
            self._history.check_claims(database, is_made := schema.is_made(database, self.url))
            if not is_made:
                if must_exist:
                    raise self._absent()
                schema.make(database)
            elif not must_exist:  # or hosts that are only ever killed would pile up
                database.execute(f"DELETE FROM replicas WHERE NOT {_LISTED}")
            database.run("COMMIT")
            self._history.check(database)

    def _take_turn(self, database: Queries, name: str, seconds: float) -> None:
        def lock() -> None:
            database.run(_begin(STALLED_SECONDS))
            database.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (f"silvergrace {name}",))

        self._until_locked(database, lock, seconds)

    def _lock(self, database: Queries, partition: str) -> Head:
        """Begins a transaction, and returns once those before it have ended."""
        locked = [PAUSES, STATE] if partition == STATE else [partition]
        stalled = limits.PATIENCE_SECONDS if partition in BULKY else STALLED_SECONDS
        locks = "".join(f"; SELECT FROM commits WHERE partition = '{one}' FOR UPDATE" for one in locked)

        def evict() -> None:
            database.executemany(_EVICT, [(one, stalled) for one in locked])

        self._until_locked(database, lambda: database.run(_begin(stalled) + locks), 4 * stalled, evict)
        return self._history.check(database, partition)[partition]

    def _until_locked(
        self, database: Queries, lock: Callable[[], object], seconds: float, meanwhile: Callable[[], None] | None = None
    ) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                lock()
                return
            except psycopg.errors.LockNotAvailable:
                if time.monotonic() > deadline:
                    raise
            database.connection.rollback()
            if meanwhile:
                meanwhile()

    def _was_committed(self, partition: str, head: Head) -> bool:
        """Learns what became of a commit whose answer was lost. Its lock is free only once that is settled."""
        deadline, found = time.monotonic() + RESOLVING_SECONDS, None
        while time.monotonic() < deadline:
            with contextlib.suppress(HttpError), self._session() as database:
                found = self._lock(database, partition).includes(head)
                break
            time.sleep(0.1)
        if found is None:
            log("commit unconfirmed", logging.ERROR, partition=partition)
            raise HttpError(
                503,
                f"{self.url} was lost before it confirmed the change, which takes effect whole on every replica or not "
                "at all. Send it again.",
            )
        return found
