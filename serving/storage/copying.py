"""Copying a state that no host is using to an empty folder or database, whole or not at all."""

import contextlib
import fcntl
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from silvergrace.errors import InputError
from silvergrace.machine.durable import put_in_place
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, PARTITIONS, PAUSES, STATE, Connection
from silvergrace.serving.storage.location import DatabaseUrl, Location
from silvergrace.serving.storage.models import check_stopped
from silvergrace.serving.storage.pause_log import restart_log
from silvergrace.serving.storage.sqlite.folder import LOCK
from silvergrace.serving.storage.sqlite.schema import SCHEMAS
from silvergrace.serving.storage.state import State, open_reader

ROWS_AT_ONCE, PAGES_AT_ONCE = 2000, 32

Snapshots = dict[str, Connection]  # by partition


class _Table(NamedTuple):
    partition: str
    name: str
    columns: list[str]
    key: list[int]  # the places of the primary key's columns


def copy_state(source: Location, target: Location) -> dict[str, int]:
    """Copies every table, and returns the number of rows in each. The source is only read, whatever its schema."""
    unused = _unused_folder(source) if isinstance(source, Path) else _unused_database(source)
    with unused as check_unchanged, contextlib.closing(open_reader(source)) as reader, contextlib.ExitStack() as stack:
        snapshots = {partition: stack.enter_context(reader.checked_snapshot(partition)) for partition in PARTITIONS}

        def finish() -> None:
            stack.close()  # which may yet find fault with what was read
            check_unchanged()

        if isinstance(target, Path):
            return _to_folder(snapshots, target, finish)
        return _to_database(snapshots, target, finish)


def _in_use(source: Location) -> InputError:
    return InputError(f"a host is using {source}, and a copy would lack its later pauses. Stop it, and copy again.")


@contextlib.contextmanager
def _unused_folder(folder: Path) -> Iterator[Callable[[], None]]:
    """Keeps hosts out of a folder without writing to it. It yields a check that none has started."""
    path, has_lock = folder / LOCK, (folder / LOCK).exists()

    def check() -> None:
        if path.exists() != has_lock:
            raise _in_use(folder)

    with path.open("rb") if has_lock else contextlib.nullcontext() as lock:
        if lock is not None:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(folder) from None
        yield check


@contextlib.contextmanager
def _unused_database(url: DatabaseUrl) -> Iterator[Callable[[], None]]:
    """Refuses a database with live hosts. It yields a check that none has come, and that nothing has changed."""
    with contextlib.closing(State(url, must_exist=True)) as state:
        numbers = state.storage.roster().numbers

        def check() -> None:
            check_stopped(state)
            if state.storage.roster().numbers != numbers:
                raise _in_use(url)

        check()
        yield check


def _to_folder(snapshots: Snapshots, target: Path, finish: Callable[[], None]) -> dict[str, int]:
    """Makes the state beside the folder, and renames it."""
    folder, counts = target.resolve(), {}
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{target} is not empty. Give a new folder.")
    if os.path.ismount(folder):
        raise InputError(f"{target} is a mount point, which a finished copy cannot replace. Give a new folder in it.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
        with contextlib.closing(State(partial := Path(scratch, folder.name))) as state:
            for table in _tables():
                with state.transaction(table.partition) as database:
                    counts[table.name] = _copy(table, snapshots[table.partition], database)
        finish()
        put_in_place(partial, folder)
    return counts


def _to_database(snapshots: Snapshots, url: DatabaseUrl, finish: Callable[[], None]) -> dict[str, int]:
    """Writes in one transaction, which in a database reaches the tables of every partition."""
    with contextlib.closing(State(url)) as state:
        with state.transaction(STATE) as database:
            check_stopped(state)
            if any(database.execute(f"SELECT 1 FROM {table.name} LIMIT 1").fetchone() for table in _tables()):
                raise InputError(
                    f"{url} holds a state already. Give an empty database, or drop its schema silvergrace."
                )
            counts = {table.name: _copy(table, snapshots[table.partition], database) for table in _tables()}
            restart_log(database)
            finish()
            check_stopped(state)
        for partition in (PAUSES, EDITS):  # for a host that was starting just now, and follows by their numbers
            with contextlib.suppress(HttpError), state.transaction(partition):
                pass
    return counts


def _tables() -> Iterator[_Table]:
    """The tables that hold the state. The log of pauses only repeats some of them, for this state's own followers."""
    for partition, schema in SCHEMAS.items():
        with contextlib.closing(sqlite3.connect(":memory:")) as empty:
            empty.executescript(schema)
            for (name,) in empty.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'pause_log'"):
                columns = empty.execute("SELECT name FROM pragma_table_info(?)", (name,))
                key = empty.execute("SELECT cid FROM pragma_table_info(?) WHERE pk ORDER BY pk", (name,))
                yield _Table(partition, name, [f'"{column}"' for (column,) in columns], [place for (place,) in key])


def _copy(table: _Table, source: Connection, target: Connection) -> int:
    """Copies some rows at a time, in the order of their keys, as a query's whole result comes into memory."""
    columns, key = ", ".join(table.columns), ", ".join(table.columns[place] for place in table.key)
    most, count = PAGES_AT_ONCE if table.name == "number_edits" else ROWS_AT_ONCE, 0
    insert = f"INSERT INTO {table.name} ({columns}) VALUES ({', '.join('?' * len(table.columns))})"
    after, last = "", list[Any]()
    while rows := source.execute(
        f"SELECT {columns} FROM {table.name} {after} ORDER BY {key} LIMIT {most}", last
    ).fetchall():
        target.executemany(insert, rows)
        count, last = count + len(rows), [rows[-1][place] for place in table.key]
        after = f"WHERE ({key}) > ({', '.join('?' * len(last))})"
    return count
