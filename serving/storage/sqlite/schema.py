"""The state's format: one SQLite file for each partition, so that no writer waits for another's commit.

They share one version, which each holds as its `user_version`. It also covers the JSON in them, and the keys and arms
of `experiments.assignment`. A released schema never changes: `upgrades` converts it, and tests/released/ has each.
"""

import sqlite3

from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, PAUSES, STATE

SCHEMA_VERSION = 2

# Every file has this table, with one row: the state's random id, and the number of the file's commits.
COMMITS = "CREATE TABLE commits (state TEXT NOT NULL, count INTEGER NOT NULL);"

# A table with a `model` column must be listed in `models.TABLES`, by which its rows are moved and dropped.
# `postgres/schema.py` translates these statements.
SCHEMAS = {
    # A definition is an `Experiment` as JSON. `began` is when the call came that last set the model's default,
    # or 0 for a model that a host has only served.
    STATE: """
CREATE TABLE loaded (model TEXT, version TEXT, PRIMARY KEY (model, version));
CREATE TABLE defaults (model TEXT PRIMARY KEY, version TEXT NOT NULL);
CREATE TABLE experiments (id INTEGER PRIMARY KEY, definition TEXT NOT NULL);
CREATE TABLE switches (model TEXT PRIMARY KEY, began INT NOT NULL);
""",
    # A field is one of `Names`. `listed` says that the table of a default version has had the field's column.
    # `pause_log` has the latest pauses and resumes of all models, each with its model's name and its `Names` as JSON.
    PAUSES: """
CREATE TABLE pauses (model TEXT, field TEXT, id TEXT, listed INT, PRIMARY KEY (model, field, id)) WITHOUT ROWID;
CREATE TABLE pause_log (number INTEGER PRIMARY KEY, name TEXT, paused INT, names BLOB);
""",
    # An edit is an `Edit` as JSON, and `settled` is what its method of that name gives. `at` is when the row was
    # written, in Unix microseconds. It rises with each of a model's commits. A row of `number_edits` is a `Page` of
    # the column `name`, and an item's whole edit is its row of `edits` with its cells from those.
    EDITS: """
CREATE TABLE edits (model TEXT, item_id TEXT, at INT NOT NULL, settled INT, edit TEXT, PRIMARY KEY (model, item_id));
CREATE INDEX edits_by_time ON edits (model, at);
CREATE TABLE number_edits (
    model TEXT, bucket INT, name TEXT, at INT, records BLOB, ids BLOB, replaced BLOB,
    PRIMARY KEY (model, bucket, name, at)
);
CREATE INDEX number_edits_by_time ON number_edits (model, at);
""",
    # A user is a `user_key`, and an arm or a period is its position. An exposure is the user's first. A row of
    # `outcomes` has the sum of some and the number that are not 0, and counts unless its `at` is before the exposure's.
    # Times are Unix microseconds by the state's clock. Outcomes that are known to count share a row for each period.
    # `senders` has the `first` of each sender's latest `Exposures`, so that none is counted twice.
    EXPERIMENTS: """
CREATE TABLE exposures (
    experiment INT, user INT, period INT, arm INT, at INT, PRIMARY KEY (experiment, user)
) WITHOUT ROWID;
CREATE TABLE counts (
    experiment INT, arm INT, name TEXT, bucket INT, count INT, PRIMARY KEY (experiment, arm, name, bucket)
) WITHOUT ROWID;
CREATE TABLE metrics (id INTEGER PRIMARY KEY, experiment INT, name TEXT, UNIQUE (experiment, name));
CREATE TABLE outcomes (
    metric INT, user INT, at INT, total REAL, count INT, PRIMARY KEY (metric, user, at)
) WITHOUT ROWID;
CREATE TABLE outcome_ids (metric INT, user INT, id TEXT, PRIMARY KEY (metric, user, id)) WITHOUT ROWID;
CREATE TABLE senders (id INTEGER PRIMARY KEY, latest INT NOT NULL);
""",
}


def version_of(database: sqlite3.Connection) -> int:
    """The schema version of a database, which is 0 until it has its tables."""
    return database.execute("PRAGMA user_version").fetchone()[0]


def execute_all(database: sqlite3.Connection, script: str) -> None:
    """Runs statements within the open transaction, which `executescript` would commit."""
    for statement in script.split(";"):
        database.execute(statement)
