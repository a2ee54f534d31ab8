"""The writer of one database. A commit is durable and witnessed, or it is an error that never takes effect."""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.sqlite.errors import reading, replaced
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, version_of
from silvergrace.serving.storage.sqlite.snapshots import connect
from silvergrace.serving.storage.sqlite.upgrades import upgrade
from silvergrace.serving.storage.sqlite.witness import Witness

CHECKPOINT_BYTES = 4 * 2**20  # of the log

# Checkpoints are ours, as the witness must know of each. A log shrinks after one, so that its size tells of the next.
_SETTINGS = f"""
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {CHECKPOINT_BYTES // 4};
"""


class Stamp(NamedTuple):
    """A file's inode, size and time, which tell that it was replaced or written to."""

    inode: int = 0
    size: int = 0
    written: int = 0

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        try:
            found = os.stat(path)
        except OSError:
            return cls()
        return cls(found.st_ino, found.st_size, found.st_mtime_ns)


class Database:
    """One SQLite file, with its log and the log's index."""

    def __init__(self, path: Path, witness: Witness) -> None:
        """Makes or upgrades the file, in a folder that is locked and checked."""
        self._path, self._log, self._index = path, Path(f"{path}-wal"), Path(f"{path}-shm")
        self._witness, self._mark = witness, witness.marks[path.name]
        self._lock, self._reading = threading.Lock(), threading.Lock()
        with contextlib.ExitStack() as on_failure:
            self._writer = on_failure.enter_context(contextlib.closing(connect(path, "mode=rwc")))
            self._writer.executescript(_SETTINGS)
            if version_of(self._writer) < SCHEMA_VERSION:
                self._writer.execute("BEGIN IMMEDIATE")
                upgrade(self._writer, path.name)
                first = "INSERT INTO commits SELECT ?, 1 WHERE NOT EXISTS (SELECT * FROM commits)"
                self._writer.execute(first, (self._mark.state,))
                self._writer.commit()
            self._reader = on_failure.enter_context(contextlib.closing(connect(path, "mode=ro")))
            ((commits,),) = self.read("SELECT count FROM commits")
            self._mark = self._mark._replace(version=SCHEMA_VERSION, commits=commits)
            self._stamps = {one: Stamp.of(one) for one in (path, self._log, self._index)}
            self._checkpoint()
            witness.write(self._mark)
            on_failure.pop_all()

    @property
    def commits(self) -> int:
        return self._mark.commits

    def close(self) -> None:
        # The writer checkpoints if it closes last, which would pass off a file that was overwritten as up to date.
        with self._lock:
            stamps = [(Stamp.of(path), self._stamps[path]) for path in (self._path, self._log)]
            overwritten = any(found.inode == kept.inode and found != kept for found, kept in stamps)
            for connection in (self._writer, self._reader) if overwritten else (self._reader, self._writer):
                connection.close()

    def read(self, query: str, *values: Any) -> list[Any]:
        # Queries that overlap on a connection share the moment of the first, and would miss a commit since.
        with self._reading, reading(self._path):
            return self._reader.execute(query, values).fetchall()

    def verify(self) -> None:
        """Raises unless the folder has the files as they were left. It does not wait for a transaction."""
        idle = self._lock.acquire(blocking=False)
        try:
            self._verify(idle)
        finally:
            if idle:
                self._lock.release()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._verify(idle=True)
            try:
                self._witness.write(self._mark)  # if the last one could not be written
                try:
                    self._writer.execute("BEGIN IMMEDIATE")
                    yield self._writer
                    self._verify(idle=False)
                    self._commit()
                finally:
                    self._writer.rollback()
                    self._restamp(self._log)
            except (sqlite3.Error, OSError) as error:
                file = self._path.name
                log("commit failed", logging.ERROR, file=file, reason=str(error))
                raise HttpError(
                    500, f"Nothing has changed, as {file} in the state cannot be written: {error}."
                ) from None
            self._verify(idle=True)
            if self._stamps[self._log].size > CHECKPOINT_BYTES:
                self._checkpoint()
            try:
                self._witness.write(self._mark)
            except OSError as error:  # The change is on disk and will take effect, so an error would be untrue.
                log("commit not witnessed", logging.ERROR, file=self._path.name, reason=str(error))

    def _commit(self) -> None:
        try:
            self._count_and_commit()
        except sqlite3.Error:
            # If only the sync failed, the log has the whole commit, and a recovery would apply it. An empty commit
            # overwrites its start, which voids it even if that one fails in the same way.
            self._writer.rollback()
            with contextlib.suppress(sqlite3.Error):
                self._count_and_commit()
            raise

    def _count_and_commit(self) -> None:
        mark = self._mark._replace(commits=self._mark.commits + 1)
        self._writer.execute("UPDATE commits SET count = ?", (mark.commits,))
        self._writer.commit()
        self._mark = mark

    def _checkpoint(self) -> None:
        """Moves the log's commits into the file, unless a reader or a full disk prevents it."""
        with contextlib.suppress(sqlite3.Error):
            busy, frames, moved = self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            if not busy and frames == moved:
                self._mark = self._mark._replace(checkpointed=self._mark.commits, size=Stamp.of(self._path).size)
        self._restamp(self._path)

    def _restamp(self, path: Path) -> None:
        if (found := Stamp.of(path)).inode == self._stamps[path].inode:
            self._stamps[path] = found

    def _verify(self, idle: bool) -> None:
        # Readers write to the index, and a transaction to the others, so then only the inode can be compared.
        for path, kept in self._stamps.items():
            found = Stamp.of(path)
            if found.inode != kept.inode or (idle and path != self._index and found != kept):
                raise replaced(path)
