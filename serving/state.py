"""A host's hold on the folder of what outlives a restart, and its choice of versions there."""

import contextlib
import fcntl
import os
import sqlite3
from pathlib import Path
from typing import Any

from silvergrace.serving.databases import STATE, check_versions, open_database, reading, unusable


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
        with reading(self.folder / STATE):
            return [] if self._database is None else self._database.execute(query, values).fetchall()

    def writable(self) -> sqlite3.Connection:
        """`with` it for a transaction."""
        if self._database is None:
            if os.path.exists(self.folder / STATE):  # this host has not followed what is in it
                raise unusable(self.folder, "another host has made it since this one started")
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
                raise unusable(self.folder, reason) from None
            with contextlib.suppress(OSError):  # SQLite syncs the folder but not its entry, and also only if it can
                held.callback(os.close, parent := os.open(self.folder.parent, os.O_RDONLY))
                os.fsync(parent)
            check_versions(self.folder)
            database = open_database(self.folder / STATE)
            held.callback(database.close)
            self._held = held.pop_all()
        return database
