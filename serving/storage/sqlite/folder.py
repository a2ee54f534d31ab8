"""A host's hold on a state's folder: locking it, making it, checking it and upgrading it."""

import contextlib
import fcntl
import os
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from silvergrace.machine.durable import sync
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.interface import FOLLOWED, STATE, Connection, Contact, Roster, Storage
from silvergrace.serving.storage.sqlite.database import Database, Stamp
from silvergrace.serving.storage.sqlite.errors import replaced, unusable
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS
from silvergrace.serving.storage.sqlite.snapshots import SqliteReader, check, check_exists, read_only, read_upgraded
from silvergrace.serving.storage.sqlite.witness import WITNESS, Mark, Witness, create_marks

LOCK = "lock"


class SqliteStorage(SqliteReader, Storage):
    """The writer of a folder, which one process at a time may be. So it is its own only replica."""

    is_shared = False

    def __init__(self, folder: Path, lazy: bool, must_exist: bool) -> None:
        super().__init__(folder)
        self.local_folder = folder / "waiting"
        self._held, self._making = contextlib.ExitStack(), threading.Lock()
        self._lock: TextIO | None = None
        self._databases: dict[str, Database] = {}
        self._contacts: list[Contact] = []
        if must_exist:
            check_exists(folder)
        if not lazy or os.path.exists(folder):
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._take_lock()
                self._open()
                on_failure.pop_all()

    @property
    def is_made(self) -> bool:
        return bool(self._databases)

    def close(self) -> None:
        self._held.close()

    def read(self, partition: str, query: str, *values: Any) -> list[Any]:
        if self.is_made:
            return self._databases[partition].read(query, *values)
        with self.snapshot(partition) as empty:
            return empty.execute(query, values).fetchall()

    def snapshot(self, partition: str) -> contextlib.AbstractContextManager[Connection]:  # type: ignore[override]
        return super().snapshot(partition) if self.is_made else read_upgraded(self.folder / partition, 0)

    def transaction(self, partition: str) -> contextlib.AbstractContextManager[Connection]:
        with self._making:
            if self._lock is None:
                if os.path.exists(self.folder / STATE):  # this host has not followed what is in it
                    raise unusable(self.folder, "another host has made it since this one started")
                self._take_lock()
            if not self.is_made:
                self._open()
        self.verify()
        return self._databases[partition].transaction()

    def number(self, partition: str) -> int:
        return self._databases[partition].commits if self.is_made else 0

    def exclusive(self, name: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
        return contextlib.nullcontext(lambda: None)

    def check_in(self, id: str, max_stale: float, status: bytes, news: str | None = None) -> None:
        self._contacts = [Contact(id, 0, max_stale, status)]

    def check_out(self, id: str) -> None:
        self._contacts = []

    def roster(self) -> Roster:
        return Roster({partition: self.number(partition) for partition in FOLLOWED}, self._contacts)

    def verify(self) -> None:
        if self.is_made and self._lock is not None:
            for database in self._databases.values():
                database.verify()
            self._witness.verify()
            if Stamp.of(self.folder / LOCK).inode != os.fstat(self._lock.fileno()).st_ino:
                raise replaced(self.folder / LOCK)

    def _take_lock(self) -> None:
        with contextlib.ExitStack() as on_failure:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # The kernel drops the lock with the process, and no child inherits the file.
                lock = on_failure.enter_context((self.folder / LOCK).open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                reason = "another host holds it" if isinstance(error, BlockingIOError) else error.strerror
                raise unusable(self.folder, reason) from None
            self._held.push(on_failure.pop_all())
        self._lock = lock
        with contextlib.suppress(OSError):  # SQLite syncs the folder but not its entry, and also only if it can
            sync(self.folder.parent)

    def _open(self) -> None:
        """Checks, upgrades and opens the files. Each step leaves a sound state, so a start may die anywhere."""
        with contextlib.ExitStack() as held:
            try:
                versions = check(self.folder)
                found = set(versions.values()) - {0}
                if len(found) == 1 and SCHEMA_VERSION not in found:  # with two, an upgrade is under way and has a copy
                    _keep_copy(self.folder, [file for file in versions if versions[file]], *found)
                if not (self.folder / WITNESS).exists():
                    state = secrets.token_hex(8)
                    create_marks(self.folder, [Mark(file, state, version) for file, version in versions.items()])
                self._witness = held.enter_context(contextlib.closing(Witness(self.folder)))
                self._databases = {
                    file: held.enter_context(contextlib.closing(Database(self.folder / file, self._witness)))
                    for file in SCHEMAS
                }
            except (sqlite3.Error, OSError) as error:
                raise unusable(self.folder, error) from None
            self._held.push(held.pop_all())


def _keep_copy(folder: Path, files: list[str], version: int) -> None:
    """Copies the state to a subfolder, on which the earlier release can start."""
    kept, partial = folder / f"schema-{version}", folder / f"schema-{version}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for file in files:
        with read_only(folder / file) as source, contextlib.closing(sqlite3.connect(partial / file)) as copy:
            source.backup(copy)
    if version > 1:
        sync(Path(shutil.copy(folder / WITNESS, partial)))
    sync(partial)
    shutil.rmtree(kept, ignore_errors=True)  # of an upgrade that died before it changed a database
    partial.rename(kept)
    sync(folder)
    log("upgrading the state", schema=version, copy=str(kept))
