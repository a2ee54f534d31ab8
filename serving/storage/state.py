"""The way into a state. Only this module chooses an implementation of the storage, and only it has threads to write."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from silvergrace.errors import InputError
from silvergrace.serving.storage.interface import PARTITIONS, Connection, Reader, Storage
from silvergrace.serving.storage.location import DatabaseUrl, Location, parse_location
from silvergrace.serving.storage.sqlite.folder import SqliteStorage
from silvergrace.serving.storage.sqlite.snapshots import SqliteReader

T = TypeVar("T")


def open_reader(given: Location | str | bytes) -> Reader:
    if isinstance(location := parse_location(given), Path):
        return SqliteReader(location)
    _check_extra(location)
    from silvergrace.serving.storage.postgres.reader import PostgresReader

    return PostgresReader(location)


def _open_storage(location: Location, lazy: bool, must_exist: bool) -> Storage:
    if isinstance(location, Path):
        return SqliteStorage(location, lazy, must_exist)
    _check_extra(location)
    from silvergrace.serving.storage.postgres.storage import PostgresStorage

    return PostgresStorage(location, must_exist)


def _check_extra(url: DatabaseUrl) -> None:
    if find_spec("psycopg") is None:
        raise InputError(f"a state in {url} needs psycopg. Install it: pip install 'silvergrace[postgres]'")


class State:
    """An open state: its storage, and the ways to use that without holding up an event loop."""

    def __init__(self, location: Location | str, lazy: bool = False, must_exist: bool = False) -> None:
        """A state that does not exist is made now, or if it is a folder and `lazy`, at the first change."""
        self.location = parse_location(location)
        self.storage = _open_storage(self.location, lazy, must_exist)
        self._writers = {partition: ThreadPoolExecutor(1) for partition in PARTITIONS}

    def close(self) -> None:
        """Waits for the commits that are queued."""
        for writer in self._writers.values():
            writer.shutdown()
        self.storage.close()

    def transaction(self, partition: str) -> contextlib.AbstractContextManager[Connection]:
        """A transaction on this thread, for a program that has no event loop."""
        return self.storage.transaction(partition)

    def commit(self, partition: str, change: Callable[[Connection], T]) -> asyncio.Future[T]:
        """Queues a transaction on the partition's thread, so that no pause waits for a large upsert.

        `change` must return no cursor, as another thread that frees one disturbs the next transaction.
        """

        def run() -> T:
            with self.transaction(partition) as database:
                return change(database)

        return asyncio.wrap_future(self._writers[partition].submit(run))

    def read(self, partition: str, query: Callable[[Connection], T]) -> asyncio.Future[T]:
        """Queues a short snapshot behind the partition's commits, on a thread that nothing else can hold up."""

        def run() -> T:
            with self.storage.snapshot(partition) as database:
                return query(database)

        return asyncio.wrap_future(self._writers[partition].submit(run))

    @contextlib.asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[None]:
        """Keeps other hosts out of their blocks of this name, while this one's event loop runs and stays in touch."""
        thread, held = ThreadPoolExecutor(1), contextlib.ExitStack()

        async def keep(renew: Callable[[], None]) -> None:
            while True:
                await asyncio.sleep(1)
                await asyncio.wrap_future(thread.submit(renew))

        with contextlib.ExitStack() as stack:
            stack.callback(thread.shutdown, wait=False)
            stack.callback(thread.submit, held.close)
            renew = await asyncio.wrap_future(thread.submit(held.enter_context, self.storage.exclusive(name)))
            stack.callback(asyncio.create_task(keep(renew)).cancel)
            yield
