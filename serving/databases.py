"""The state's format: four SQLite files, so that no writer waits for another's commit.

They share one version, which each holds as its `user_version`. It also covers the JSON in them, and the keys and arms
of `experiments.assignment`. A released schema never changes: a later one converts it, and tests/released/ has each.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from silvergrace.errors import InputError

SCHEMA_VERSION = 1
STATE, PAUSES, EDITS, EXPERIMENTS = "state.db", "pauses.db", "edits.db", "experiments.db"

SCHEMAS = {
    # A definition is an `Experiment` as JSON.
    STATE: """
CREATE TABLE loaded (name TEXT, version TEXT, PRIMARY KEY (name, version));
CREATE TABLE defaults (name TEXT PRIMARY KEY, version TEXT NOT NULL);
CREATE TABLE experiments (id INTEGER PRIMARY KEY, definition TEXT NOT NULL);
""",
    # A field is one of `Names`.
    PAUSES: "CREATE TABLE pauses (model TEXT, field TEXT, id TEXT, PRIMARY KEY (model, field, id)) WITHOUT ROWID;",
    # `at` is in Unix microseconds. A row is a `Row` as JSON, or null for a delete.
    EDITS: """
CREATE TABLE edits (model TEXT, item_id TEXT, at INTEGER NOT NULL, row TEXT, PRIMARY KEY (model, item_id));
CREATE INDEX edits_by_time ON edits (model, at);
""",
    # A user is a `user_key`, and an arm or a period is its position. An exposure is the user's first.
    EXPERIMENTS: """
CREATE TABLE exposures (experiment INT, user INT, period INT, arm INT, PRIMARY KEY (experiment, user)) WITHOUT ROWID;
CREATE TABLE counts (
    experiment INT, arm INT, name TEXT, bucket INT, count INT, PRIMARY KEY (experiment, arm, name, bucket)
) WITHOUT ROWID;
CREATE TABLE metrics (id INTEGER PRIMARY KEY, experiment INT, name TEXT, UNIQUE (experiment, name));
CREATE TABLE outcomes (metric INT, user INT, total REAL, PRIMARY KEY (metric, user)) WITHOUT ROWID;
CREATE TABLE outcome_ids (metric INT, user INT, id TEXT, PRIMARY KEY (metric, user, id)) WITHOUT ROWID;
""",
}


def unusable(folder: Path, reason: object) -> InputError:
    return InputError(
        f"cannot keep state in {folder}: {reason}. Give --state a writable folder that no other host uses."
    )


def version_of(database: sqlite3.Connection) -> int:
    """0 until it has its tables."""
    return database.execute("PRAGMA user_version").fetchone()[0]


def check_versions(folder: Path) -> None:
    """Before any file is made or changed, and of them all, as a later schema may keep a table in another."""
    for path in filter(Path.exists, (folder / file for file in SCHEMAS)):
        with reading(path), snapshot(path) as database:
            if (found := version_of(database)) > SCHEMA_VERSION:
                raise InputError(
                    f"{path} has schema version {found}, which is newer than the {SCHEMA_VERSION} that this "
                    "silvergrace reads. Upgrade silvergrace, or give a copy of the state from before its upgrade."
                )


def open_database(path: Path) -> sqlite3.Connection:
    """For the one writer, which may be any thread, once the folder is checked. A new file gets its schema."""
    try:
        with contextlib.ExitStack() as on_failure:
            database = sqlite3.connect(path, check_same_thread=False)
            on_failure.callback(database.close)
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not version_of(database):
                database.executescript(f"BEGIN; {SCHEMAS[path.name]} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")
            on_failure.pop_all()
    except sqlite3.Error as error:
        raise unusable(path.parent, error) from None
    return database


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """For a command that finds the file damaged."""
    try:
        yield
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Check that its folder is writable, or restore the whole folder."
        ) from None


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """For any thread or process. It sees one moment, and neither waits for the writer nor holds it up."""
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        database.execute("BEGIN")
        yield database
