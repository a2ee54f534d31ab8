"""Reading a state's folder from any process, and checking it for damage."""

import contextlib
import sqlite3
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PAUSES, STATE, Connection, Reader
from silvergrace.serving.storage.sqlite.errors import damaged, reading
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS, version_of
from silvergrace.serving.storage.sqlite.upgrades import upgrade
from silvergrace.serving.storage.sqlite.witness import WITNESS, Mark, read_marks

_SECTOR = 512
_INDEX = struct.Struct("=14xHI76xI")  # of a -shm file: the page size, the log's frames, and those checkpointed
_LOG_HEADER, _FRAME_HEADER = 32, 24


class SqliteReader(Reader):
    """Reads the databases of a folder, without its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def snapshot(self, partition: str) -> Iterator[Connection]:
        path = self.folder / partition
        try:
            if not (marks := read_marks(self.folder)):
                if _version(path) == 1:
                    raise InputError(f"{self.folder} has schema 1. Start a host of this release on it, to upgrade it.")
                raise damaged(self.folder / WITNESS, "is missing")
            _check_present(path)
            with reading(path), read_only(path) as database:
                _check_commits(path, database, marks[partition])
                yield database
        except InputError as error:  # which is no fault of the caller's
            raise HttpError(500, str(error)) from None

    def checked_snapshot(self, partition: str) -> contextlib.AbstractContextManager[Connection]:
        check_exists(self.folder)
        return read_upgraded(self.folder / partition, check(self.folder)[partition])

    def now(self) -> int:
        return time.time_ns() // 1000

    def watch(self, wake: Callable[[str], object]) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        pass


def check_exists(folder: Path) -> None:
    """Refuses a folder that no host has used, which a mistyped path would otherwise pass for."""
    if not (folder / WITNESS).exists() and not any(_size(folder / file) for file in SCHEMAS):
        raise InputError(f"{folder} is not the state of a host. Give the folder that `serve --state` names.")


def check(folder: Path) -> dict[str, int]:
    """Each file's schema version, which is 0 for one yet to be made. Raises if any is newer, damaged or missing."""
    if not (folder / WITNESS).exists():
        for file in SCHEMAS:
            _check_log_against_index(folder / file)
    versions = {file: _version(folder / file) for file in SCHEMAS}
    if marks := read_marks(folder):
        needed = [file for file, mark in marks.items() if mark.version]
    elif max(versions.values()) > 1:
        raise damaged(folder / WITNESS, "is missing")
    else:
        needed = _made_under_schema_1(folder, versions)
    for file, version in versions.items():
        if version or file in needed:
            _check_file(folder / file, marks.get(file))
    return versions


@contextlib.contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """One moment of a database, unchecked."""
    # A file with no log has no writer. To read it the usual way would make a log, and need a writable folder.
    written, alone = path.stat().st_mtime_ns, not _log_of(path).exists()
    with contextlib.closing(connect(path, "immutable=1" if alone else "mode=ro")) as database:
        database.execute("BEGIN")
        yield database
    if alone and path.stat().st_mtime_ns != written:
        raise InputError(f"a host started, and changed {path} while it was read. Try again.")


def connect(path: Path, access: str) -> sqlite3.Connection:
    """A connection for any thread, which begins no transaction by itself and needs no temporary file."""
    uri = f"{path.absolute().as_uri()}?{access}"
    database = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    database.execute("PRAGMA temp_store = MEMORY")
    return database


@contextlib.contextmanager
def read_upgraded(path: Path, version: int) -> Iterator[sqlite3.Connection]:
    """One moment of a database, in the present schema. An older one, or one yet to be made, is upgraded in a copy."""
    with reading(path), read_only(path) if version else contextlib.nullcontext() as found:
        if found is not None and version_of(found) == SCHEMA_VERSION:
            yield found
            return
        # Without a name, SQLite moves it to a temporary file only if it outgrows the cache.
        with contextlib.closing(sqlite3.connect("", isolation_level=None)) as copy:
            if found is not None:
                found.backup(copy)
            copy.execute("BEGIN")
            upgrade(copy, path.name)
            copy.execute("PRAGMA query_only = ON")
            yield copy


def _log_of(path: Path) -> Path:
    return Path(f"{path}-wal")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _version(path: Path) -> int:
    if _size(path) < _SECTOR:  # SQLite would delete the log of an empty file
        return 0
    with reading(path), read_only(path) as database:
        if (found := version_of(database)) > SCHEMA_VERSION:
            raise InputError(
                f"{path} has schema version {found}, which is newer than the {SCHEMA_VERSION} that this "
                "silvergrace reads. Upgrade silvergrace, or give a copy of the state from before its upgrade."
            )
    return found


def _check_present(path: Path) -> None:
    if _size(path) < _SECTOR:
        raise damaged(path, "has been emptied" if path.exists() else "is missing")


def _check_commits(path: Path, database: sqlite3.Connection, mark: Mark | None) -> None:
    version = version_of(database)
    state, commits = database.execute("SELECT * FROM commits").fetchone() if version > 1 else (None, 0)
    if mark and state not in (None, mark.state):
        raise damaged(path, f"belongs to another state than the file {WITNESS} beside it")
    if not version or (mark and (version < mark.version or commits < mark.commits)):
        raise damaged(path, f"lacks changes that were acknowledged: it or {path.name}-wal is older, cut short or gone")


def _check_file(path: Path, mark: Mark | None) -> None:
    _check_present(path)
    with reading(path), read_only(path) as database:
        _check_commits(path, database, mark)
        # SQLite reads zeros past the end. A checkpoint on a full disk may leave part of a page, which its log mends.
        if _size(_log_of(path)):
            is_short = _size(path) < mark.size if mark else _size(path) % _SECTOR
        else:
            is_short = _size(path) % database.execute("PRAGMA page_size").fetchone()[0]
        if is_short:
            raise damaged(path, "has been cut short")
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise damaged(path, "cannot be read: its pages are damaged")
    if mark and mark.checkpointed:  # the log has the latest count, and would hide an older file beneath it
        with reading(path), contextlib.closing(connect(path, "immutable=1")) as bare:
            bare.execute("PRAGMA writable_schema = ON")  # so as to read a file that is half way through a checkpoint
            state, commits = bare.execute("SELECT * FROM commits").fetchone()
        if state != mark.state or commits < mark.checkpointed:
            raise damaged(path, "lacks changes that were acknowledged: it is an older copy, or another state's")


def _check_log_against_index(path: Path) -> None:
    """Refuses a log that is shorter than its -shm file says, which is the only sign of loss under schema 1."""
    if _size(index := Path(f"{path}-shm")) >= _INDEX.size:
        page, frames, checkpointed = _INDEX.unpack_from(index.read_bytes())
        if frames > checkpointed and _size(_log_of(path)) < _LOG_HEADER + frames * (_FRAME_HEADER + page):
            raise damaged(_log_of(path), "is missing or cut short")


def _made_under_schema_1(folder: Path, versions: dict[str, int]) -> list[str]:
    """The files that a folder with no witness must have, to judge by the others.

    A host made the first three at its start, and experiments.db before its first experiment. Only where an experiment
    was the first change beside a single file did it make that and state.db alone.
    """
    traces = {file for file in SCHEMAS for end in ("", "-wal", "-shm") if (folder / f"{file}{end}").exists()}
    if not versions[STATE]:
        return [STATE] if traces - {STATE} else []
    with reading(folder / STATE), read_only(folder / STATE) as database:
        loaded, tested = (database.execute(f"SELECT 1 FROM {table}").fetchone() for table in ("loaded", "experiments"))
    lazy = traces == {STATE, EXPERIMENTS} and not loaded and folder.name != ".state"  # which is a store's
    return [STATE, *([] if lazy else [PAUSES, EDITS]), *([EXPERIMENTS] if tested else [])]
