"""What outlives a restart, in SQLite. A change is on disk once committed, and other processes may read meanwhile."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from silvergrace.errors import InputError

FILE, SCHEMA_VERSION = "state.db", 1
_SCHEMA = """
CREATE TABLE loaded (name TEXT, version TEXT, PRIMARY KEY (name, version));
CREATE TABLE defaults (name TEXT PRIMARY KEY, version TEXT NOT NULL);
CREATE TABLE experiments (id INTEGER PRIMARY KEY, definition TEXT NOT NULL);
"""


def _unusable(folder: Path, reason: object) -> InputError:
    return InputError(
        f"cannot keep state in {folder}: {reason}. Give --state a writable folder that no other host uses."
    )


def open_database(path: Path, schema: str, version: int) -> sqlite3.Connection:
    """For the one writer, which may be any thread. A new file gets `schema`."""
    try:
        with contextlib.ExitStack() as on_failure:
            database = sqlite3.connect(path, check_same_thread=False)
            on_failure.callback(database.close)
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > version:
                raise InputError(f"{path} was written by a newer silvergrace. Upgrade, or give another --state.")
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not found:
                database.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
            on_failure.pop_all()
    except sqlite3.Error as error:
        raise _unusable(path.parent, error) from None
    return database


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """For any thread or process. It sees one moment, and neither waits for the writer nor holds it up."""
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        database.execute("BEGIN")
        yield database


class State:
    """One host at a time holds a folder. A `lazy` one that does not exist is made at the first change."""

    def __init__(self, folder: Path, lazy: bool = False) -> None:
        self.folder = folder
        self._held = contextlib.ExitStack()
        self._database: sqlite3.Connection | None = None
        if not lazy or os.path.exists(folder):
            self._database = self._open()

    @property
    def is_made(self) -> bool:
        return self._database is not None

    def close(self) -> None:
        self._held.close()

    def read(self, query: str, *values: Any) -> list[Any]:
        return [] if self._database is None else self._database.execute(query, values).fetchall()

    def writable(self) -> sqlite3.Connection:
        """`with` it for a transaction."""
        if self._database is None:
            if os.path.exists(self.folder / FILE):  # this host has not followed what is in it
                raise _unusable(self.folder, "another host has made it since this one started")
            self._database = self._open()
        return self._database

    def loaded(self) -> list[tuple[str, str]]:
        return self.read("SELECT name, version FROM loaded")

    def defaults(self) -> dict[str, str]:
        return dict(self.read("SELECT name, version FROM defaults"))

    def remember(self, name: str, version: str, as_default: bool) -> None:
        with self.writable() as database:
            database.execute("INSERT OR IGNORE INTO loaded VALUES (?, ?)", (name, version))
            if as_default:
                database.execute("INSERT OR REPLACE INTO defaults VALUES (?, ?)", (name, version))

    def forget(self, name: str, version: str) -> None:
        with self.writable() as database:
            database.execute("DELETE FROM loaded WHERE name = ? AND version = ?", (name, version))

    def _open(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # The kernel drops the lock with the process, and no child inherits the file.
                fcntl.flock(held.enter_context((self.folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                reason = "another host holds it" if isinstance(error, BlockingIOError) else error.strerror
                raise _unusable(self.folder, reason) from None
            with contextlib.suppress(OSError):  # SQLite syncs the folder but not its entry, and also only if it can
                held.callback(os.close, parent := os.open(self.folder.parent, os.O_RDONLY))
                os.fsync(parent)
            database = open_database(self.folder / FILE, _SCHEMA, SCHEMA_VERSION)
            held.callback(database.close)
            self._held = held.pop_all()
        return database
