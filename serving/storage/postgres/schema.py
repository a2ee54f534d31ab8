"""The state's tables in PostgreSQL: those of a folder, and two more. They lie in the schema `silvergrace`."""

import re
import secrets

from silvergrace.errors import InputError
from silvergrace.serving.storage.interface import PARTITIONS
from silvergrace.serving.storage.location import DatabaseUrl
from silvergrace.serving.storage.postgres.connections import Queries
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS

# `commits` has a `Head` for each partition, and a transaction locks that row. `replicas` has each host's last check-in.
_OWN = """
CREATE TABLE commits (partition TEXT PRIMARY KEY, version INT NOT NULL, state TEXT, count INT, tokens BLOB);
CREATE TABLE replicas (id TEXT PRIMARY KEY, contact TIMESTAMPTZ NOT NULL, max_stale REAL NOT NULL, status BLOB);
"""
_WORDS = {
    "INT": "BIGINT",
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "TEXT": 'TEXT COLLATE "C"',  # by bytes, as SQLite compares
    "BLOB": "BYTEA",
    "user": '"user"',
    "WITHOUT ROWID": "",
}
_UNCOMPRESSED = """
ALTER TABLE number_edits ALTER records SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL,
    ALTER replaced SET STORAGE EXTERNAL;
"""
# Being partial, it serves only queries by time. A model that the statistics lack would be searched for ids through it.
_BY_TIME = "DROP INDEX edits_by_time; CREATE INDEX edits_by_time ON edits (model, at) WHERE at > 0;"
_RELATIONS = "SELECT relname::text FROM pg_class WHERE relnamespace = to_regnamespace('silvergrace') ORDER BY 1"


def is_made(database: Queries, url: DatabaseUrl) -> bool:
    """Whether the database has a state. Raises if it has one that this release cannot read, or could not keep one."""
    if (encoding := database.connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise InputError(f"{url} has the encoding {encoding}, which cannot hold every id. Make a database in UTF8.")
    if not (found := [name for (name,) in database.execute(_RELATIONS)]):
        return False
    versions = []
    if "commits" in found:
        versions = [version for (version,) in database.execute("SELECT version FROM silvergrace.commits")]
    if (version := max(versions, default=0)) > SCHEMA_VERSION:
        raise InputError(
            f"{url} has schema version {version}, which is newer than the {SCHEMA_VERSION} that this silvergrace "
            "reads. Upgrade silvergrace, or give a copy of the state from before its upgrade."
        )
    if len(versions) != len(PARTITIONS) or not set(re.findall(r"CREATE TABLE (\w+)", _statements())) <= set(found):
        raise InputError(
            f"the schema silvergrace in {url} is not a whole state: it was emptied, or holds other tables. Restore it, "
            "or give another database. To start with no pauses, edits, defaults or experiments, drop that schema."
        )
    return True


def make(database: Queries) -> None:
    """Makes the tables, within the open transaction."""
    if database.execute("SELECT to_regnamespace('silvergrace') IS NULL").fetchone()[0]:
        database.run("CREATE SCHEMA silvergrace")  # IF NOT EXISTS needs the right to make one, even if it exists
    database.run(_statements() + _UNCOMPRESSED + _BY_TIME)
    state = secrets.token_hex(8)
    heads = [(partition, SCHEMA_VERSION, state, b"") for partition in PARTITIONS]
    database.executemany("INSERT INTO commits VALUES (?, ?, ?, 0, ?)", heads)


def _statements() -> str:
    return re.sub(rf"\b({'|'.join(_WORDS)})\b", lambda word: _WORDS[word[0]], "".join([_OWN, *SCHEMAS.values()]))
