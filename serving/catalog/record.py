"""Pauses and edits on disk. Each has a file and a thread of its own, so that no pause waits for a large commit."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec

from silvergrace.errors import InputError
from silvergrace.live.edits import Names, Row
from silvergrace.serving.databases import (
    EDITS,
    PAUSES,
    STATE,
    check_versions,
    open_database,
    reading,
    snapshot,
    version_of,
)
from silvergrace.serving.limits import Refusal
from silvergrace.serving.logs import log
from silvergrace.serving.state import State

_PAUSE = "INSERT OR IGNORE INTO pauses VALUES (?, ?, ?)"
_RESUME = "DELETE FROM pauses WHERE model = ? AND field = ? AND id = ?"
_rows = msgspec.json.Decoder(Row)


class Edit(NamedTuple):
    """An item's last one."""

    item_id: str
    at: int  # Unix microseconds. A batch has one time, which is later than that of the model's batch before.
    row: Row | None  # None for a delete


def microseconds(catalog_as_of: str) -> int:
    """A manifest's time as an edit's."""
    return (datetime.fromisoformat(catalog_as_of) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _edits(database: sqlite3.Connection, name: str, after: int) -> list[Edit]:
    found = database.execute(
        "SELECT item_id, at, row FROM edits WHERE model = ? AND at > ? ORDER BY at, rowid", (name, after)
    )
    return [Edit(item_id, at, None if row is None else _rows.decode(row)) for item_id, at, row in found]


def edits_after(folder: Path, name: str, after: int) -> list[Edit]:
    with snapshot(folder / EDITS) as database:
        return _edits(database, name, after)


def read_edits(folder: Path) -> dict[str, list[Edit]]:
    """Of each model in a host's state, oldest first. The host may be running."""
    check_versions(folder)
    if not (path := folder / EDITS).exists():
        if not (folder / STATE).exists():
            raise InputError(f"{folder} is not the state of a host. Give the folder that `serve --state` names.")
        return {}
    with reading(path), snapshot(path) as database:
        names = database.execute("SELECT DISTINCT model FROM edits").fetchall() if version_of(database) else []
        return {name: _edits(database, name, 0) for (name,) in names}


def read_pauses(folder: Path, name: str, most: int = -1) -> tuple[Names, dict[str, int]]:
    """Up to `most` ids of each field, and how many each has."""
    with snapshot(folder / PAUSES) as database:
        where = "FROM pauses WHERE model = ? AND field = ?"
        ids, counts = [], {}
        for field in Names._fields:
            ids.append([id for (id,) in database.execute(f"SELECT id {where} LIMIT ?", (name, field, most))])
            (counts[field],) = database.execute(f"SELECT count(*) {where}", (name, field)).fetchone()
    return Names(*ids), counts


def paused_models(folder: Path) -> list[str]:
    if not (folder / PAUSES).exists():
        return []
    with reading(folder / PAUSES), snapshot(folder / PAUSES) as database:
        return [name for (name,) in database.execute("SELECT DISTINCT model FROM pauses")]


class Record:
    """The writer. `folder` is None until the state has been made."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.folder: str | None = None
        self._databases: dict[str, sqlite3.Connection] = {}
        self._threads = {file: ThreadPoolExecutor(1) for file in (PAUSES, EDITS)}
        if state.is_made:
            self._open()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        for database in self._databases.values():
            database.close()

    async def pause(self, name: str, names: Names, paused: bool) -> None:
        def write() -> None:
            rows = ((name, field, id) for field, ids in names._asdict().items() for id in ids)
            with self._transaction(PAUSES) as database:
                database.executemany(_PAUSE if paused else _RESUME, rows)

        await self._run(PAUSES, write)

    async def edit(self, name: str, batch: Iterable[tuple[str, str | None]], after: int) -> None:
        """`batch` has each item's id and row. Its time is later than `after`, whatever the clock says."""

        def write() -> None:
            with self._transaction(EDITS) as database:
                (last,) = database.execute("SELECT max(at) FROM edits WHERE model = ?", (name,)).fetchone()
                at = max(time.time_ns() // 1000, after + 1, (last or 0) + 1)
                rows = ((name, item_id, at, row) for item_id, row in batch)
                database.executemany("INSERT OR REPLACE INTO edits VALUES (?, ?, ?, ?)", rows)

        await self._run(EDITS, write)

    def _open(self) -> None:
        self._state.writable()
        for file in self._threads.keys() - self._databases.keys():
            self._databases[file] = open_database(self._state.folder / file)
        self.folder = str(self._state.folder)

    async def _run(self, file: str, write: Callable[[], None]) -> None:
        self._open()
        await asyncio.wrap_future(self._threads[file].submit(write))

    @contextlib.contextmanager
    def _transaction(self, file: str) -> Iterator[sqlite3.Connection]:
        try:
            with self._databases[file] as database:
                yield database
        except sqlite3.Error as error:
            log("commit failed", logging.ERROR, file=file, reason=str(error))
            raise Refusal(500, f"Nothing has changed, as {file} in the state cannot be written: {error}.") from None
