"""The way into a state. Only this module chooses an implementation of the storage, and only it has threads to write."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from silvergrace.serving.storage.interface import PARTITIONS, STATE, Connection, Reader, Storage
from silvergrace.serving.storage.sqlite.folder import SqliteStorage
from silvergrace.serving.storage.sqlite.snapshots import SqliteReader

T = TypeVar("T")

UNLOADED = ""  # as a default: the model's last version was unloaded
_SET_DEFAULT = "INSERT INTO defaults VALUES (?, ?) ON CONFLICT (model) DO UPDATE SET version = ?"


def open_reader(location: Path | bytes) -> Reader:
    return SqliteReader(Path(os.fsdecode(location)))


class State:
    """An open state: its storage, the two ways to change that, and the host's choice of versions."""

    def __init__(self, location: Path, lazy: bool = False, must_exist: bool = False) -> None:
        """A state that does not exist is made now, or with `lazy` at the first change."""
        self.location = location
        self.storage: Storage = SqliteStorage(location, lazy, must_exist)
        self._writers = {partition: ThreadPoolExecutor(1) for partition in PARTITIONS}

    def close(self) -> None:
        """Waits for the commits that are queued."""
        for writer in self._writers.values():
            writer.shutdown()
        self.storage.close()

    def transaction(self, partition: str) -> AbstractContextManager[Connection]:
        """A transaction on this thread, for a small change that no other task may come between."""
        return self.storage.transaction(partition)

    def commit(self, partition: str, change: Callable[[Connection], T]) -> asyncio.Future[T]:
        """Queues a transaction on the partition's thread, so that no pause waits for a large upsert.

        `change` must return no cursor, as another thread that frees one disturbs the next transaction.
        """

        def run() -> T:
            with self.transaction(partition) as database:
                return change(database)

        return asyncio.wrap_future(self._writers[partition].submit(run))

    def loaded(self) -> list[tuple[str, str]]:
        return self.storage.read(STATE, "SELECT model, version FROM loaded")

    def defaults(self) -> dict[str, str]:
        return dict(self.storage.read(STATE, "SELECT model, version FROM defaults"))

    def remember(self, name: str, version: str, as_default: bool) -> None:
        with self.transaction(STATE) as database:
            database.execute("INSERT INTO loaded VALUES (?, ?) ON CONFLICT DO NOTHING", (name, version))
            if as_default:
                database.execute(_SET_DEFAULT, (name, version, version))

    def forget(self, name: str, version: str, is_last: bool = False) -> None:
        with self.transaction(STATE) as database:
            database.execute("DELETE FROM loaded WHERE model = ? AND version = ?", (name, version))
            if is_last:
                database.execute(_SET_DEFAULT, (name, UNLOADED, UNLOADED))
