"""The conversion of each earlier schema to the next.

A step changes one database, within a transaction that it must not end. It sees no other database, as any of them may
be converted already. It runs on the file when a host starts, and on a temporary copy for a reader.
"""

import base64
import json
import sqlite3
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa

from silvergrace.catalog.digests import content_digests
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PAUSES, STATE
from silvergrace.serving.storage.sqlite.schema import COMMITS, SCHEMA_VERSION, SCHEMAS, execute_all, version_of

Step = Callable[[sqlite3.Connection], None]

_VECTORS = (("embedding", np.float32), ("sid", np.int32))


def _count_commits(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE commits (state TEXT NOT NULL, count INTEGER NOT NULL)")


def _key_versions_by_model(database: sqlite3.Connection) -> None:
    for table in ("loaded", "defaults"):
        database.execute(f"ALTER TABLE {table} RENAME COLUMN name TO model")


def _time_switches(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE switches (model TEXT PRIMARY KEY, began INT NOT NULL)")


def _log_pauses(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE pause_log (number INTEGER PRIMARY KEY, name TEXT, paused INT, names BLOB)")


def _note_listed_columns(database: sqlite3.Connection) -> None:
    """Adds `listed` to the pauses, and trims their ids as those of requests and of format 1 files are trimmed."""
    database.create_function("trimmed", 1, str.strip)
    execute_all(
        database,
        """
ALTER TABLE pauses RENAME TO old;
CREATE TABLE pauses (model TEXT, field TEXT, id TEXT, listed INT, PRIMARY KEY (model, field, id)) WITHOUT ROWID;
INSERT OR IGNORE INTO pauses SELECT model, field, trimmed(id), 0 FROM old;
DROP TABLE old;
""",
    )


def _keep_edits_by_column(database: sqlite3.Connection) -> None:
    """Splits each edit into columns. Of two whose ids differ only by the spaces around them, the later is kept."""
    database.create_function("trimmed", 1, str.strip)
    database.create_function("by_column", 2, _by_column)
    execute_all(
        database,
        """
DROP INDEX edits_by_time;
ALTER TABLE edits RENAME TO old;
CREATE TABLE edits (model TEXT, item_id TEXT, at INT NOT NULL, settled INT, edit TEXT, PRIMARY KEY (model, item_id));
CREATE INDEX edits_by_time ON edits (model, at);
INSERT OR REPLACE INTO edits SELECT model, trimmed(item_id), at, NULL, by_column(row, at) FROM old ORDER BY at;
DROP TABLE old;
CREATE TABLE number_edits (
    model TEXT, bucket INT, name TEXT, at INT, records BLOB, ids BLOB, replaced BLOB,
    PRIMARY KEY (model, bucket, name, at)
);
CREATE INDEX number_edits_by_time ON number_edits (model, at);
""",
    )


def _by_column(text: str | None, at: int) -> str:
    """Converts a whole row, or a delete. What its cells replaced is learned from the first default that meets it."""
    if text is None:
        return json.dumps({"deleted": [[""], at]})
    row = json.loads(text)
    embedding, sid = (np.array([row[name]], kind) if row.get(name) else None for name, kind in _VECTORS)
    (digest,) = content_digests(1, pa.array([row.get("text", "")]), embedding, sid).tolist()
    content = {"digest": digest, "text": row.get("text", ""), "sid": row.get("sid")}
    content["embedding"] = None if embedding is None else base64.b64encode(embedding.tobytes()).decode()
    values = {"item_id": [""], "text": [str(digest)]}
    values |= {name: keys and [key.strip() for key in keys] for name, keys in row.get("attributes", {}).items()}
    values |= {"targeting": [rule]} if (rule := row.get("targeting", "").strip()) else {}
    values |= {name: [repr(float(row[name]))] for name in ("start", "end") if row.get(name) is not None}
    return json.dumps(
        {"cells": {name: [value, at] for name, value in values.items()}, "content": content, "whole_at": at}
    )


def _time_outcomes(database: sqlite3.Connection) -> None:
    """Dates every exposure before any outcome and every outcome after any exposure, so that all still count."""
    execute_all(
        database,
        """
ALTER TABLE exposures RENAME TO old;
CREATE TABLE exposures (
    experiment INT, user INT, period INT, arm INT, at INT, PRIMARY KEY (experiment, user)
) WITHOUT ROWID;
INSERT INTO exposures SELECT *, 0 FROM old;
DROP TABLE old;
ALTER TABLE outcomes RENAME TO old;
CREATE TABLE outcomes (
    metric INT, user INT, at INT, total REAL, count INT, PRIMARY KEY (metric, user, at)
) WITHOUT ROWID;
INSERT INTO outcomes SELECT metric, user, 1 << 62, total, total != 0 FROM old;
DROP TABLE old;
""",
    )


def _note_senders(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE senders (id INTEGER PRIMARY KEY, latest INT NOT NULL)")


def _place_undated_outcomes(database: sqlite3.Connection) -> None:
    """Notes each experiment's present period, by the end of which all its outcomes so far have happened."""
    for id, text in database.execute("SELECT id, definition FROM experiments").fetchall():
        definition = json.loads(text)
        definition["undated_period"] = len(definition["periods"]) - 1
        text = msgspec.json.encode(definition).decode()
        database.execute("UPDATE experiments SET definition = ? WHERE id = ?", (text, id))


# By the version that they convert, and then by file.
UPGRADES: dict[int, dict[str, list[Step]]] = {
    1: {
        STATE: [_count_commits, _key_versions_by_model, _time_switches, _place_undated_outcomes],
        PAUSES: [_count_commits, _note_listed_columns, _log_pauses],
        EDITS: [_count_commits, _keep_edits_by_column],
        EXPERIMENTS: [_count_commits, _time_outcomes, _note_senders],
    },
}


def upgrade(database: sqlite3.Connection, file: str) -> None:
    """Gives a new or an older database the present schema, within the open transaction."""
    if found := version_of(database):
        for version in range(found, SCHEMA_VERSION):
            for step in UPGRADES[version][file]:
                step(database)
    else:
        execute_all(database, COMMITS + SCHEMAS[file])
    database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
