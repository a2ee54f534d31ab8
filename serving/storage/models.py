"""What a state holds under a model's name: finding it, moving it to another name, and dropping it.

Each partition changes in one transaction, and the pauses go last. A move or a drop that was killed is finished by
running it again, and until then the old name still keeps a host that lacks that model from starting.
"""

import contextlib
import shlex
from collections.abc import Collection, Iterator

import msgspec

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, PAUSES, STATE, Reader
from silvergrace.serving.storage.location import Location
from silvergrace.serving.storage.pause_log import restart_log
from silvergrace.serving.storage.state import State
from silvergrace.text.messages import shown

# The tables whose first column is `model`, by partition and in the order of their change, with their other columns.
TABLES = {
    STATE: {"loaded": "version", "defaults": "version", "switches": "began"},
    EDITS: {"edits": "item_id, at, settled, edit", "number_edits": "bucket, name, at, records, ids, replaced"},
    PAUSES: {"pauses": "field, id, listed"},
}


def check_served(state: State, served: Collection[str]) -> None:
    """Refuses a state with pauses or edits for another model, which may be one of these under an earlier name."""
    if others := sorted(_names(state, EDITS, PAUSES) - set(served)):
        folder, old = shlex.quote(str(state.location)), shlex.quote(others[0])
        new = shlex.quote(next(iter(served))) if len(served) == 1 else "NEW_NAME"
        raise InputError(
            f"{state.location} holds pauses or edits for {', '.join(map(shown, others))}, and the host has no such "
            "model, so the ads that they stop could serve. "
            f"If it was renamed, run `silvergrace state move {folder} {old} {new}`. "
            f"If it is gone for good, run `silvergrace state drop {folder} {old}`."
        )


def note_served(state: State, name: str) -> None:
    """Records a model's name before its first change, so that a follower can tell it from a misspelt one."""
    with contextlib.suppress(HttpError):  # a full disk is no reason not to serve
        if state.storage.is_made and not state.storage.read(STATE, "SELECT 1 FROM switches WHERE model = ?", name):
            with state.transaction(STATE) as database:
                database.execute("INSERT INTO switches VALUES (?, 0) ON CONFLICT DO NOTHING", (name,))


def known_names(reader: Reader) -> Iterator[str]:
    """The models that a state knows, with repeats. Each partition is read only once the last one's have been taken."""
    for partition, tables in TABLES.items():
        queries = [f"SELECT DISTINCT model FROM {table}" for table in tables]
        queries += ["SELECT DISTINCT name FROM pause_log WHERE name IS NOT NULL"] * (partition == PAUSES)
        with reader.snapshot(partition) as database:
            names = [one for query in queries for (one,) in database.execute(query)]
        yield from names


def check_name(reader: Reader, location: Location, name: object) -> str:
    """Refuses a name that the state does not know, which would pass for a model with no pauses."""
    if isinstance(name, str) and name in known_names(reader):
        return name
    known = set(known_names(reader))
    problem = "name is missing" if name is None else f"name: {location} knows no model {shown(name)}"
    listed = ", ".join(map(shown, sorted(known))) or "none"
    raise InputError(f"{problem}. Give the name under which a host serves this model. The state knows: {listed}.")


def move(state: State, old: str, new: str) -> None:
    """Gives a model's pauses, edits, choice of versions and experiments to another name."""
    stored = state.storage.read(STATE, "SELECT id, definition FROM experiments")
    experiments = {id: msgspec.json.decode(text) for id, text in stored}
    tested = {one["model"] for one in experiments.values()}
    _check_known(state, old, _names(state, *TABLES) | tested)
    if new == old or not new or "/" in new or new != new.encode(errors="replace").decode():
        raise InputError(
            f"{shown(new)} is no new name for the model. Give its folder in the store, or its file's stem."
        )
    for kind, names in (("experiments", tested), ("edits", _names(state, EDITS))):
        if {old, new} <= names:
            raise InputError(
                f"{shown(old)} and {shown(new)} both have {kind}, which cannot be merged. Nothing has changed. "
                "Drop one of the two, or serve the model under a third name and move one to that."
            )
    for partition, tables in TABLES.items():
        with state.transaction(partition) as database:
            for table, columns in tables.items():  # where both names have a row with the same key, the new name's stays
                copy = f"INSERT INTO {table} SELECT ?, {columns} FROM {table} WHERE model = ? ON CONFLICT DO NOTHING"
                database.execute(copy, (new, old))
                database.execute(f"DELETE FROM {table} WHERE model = ?", (old,))
            if partition == PAUSES:
                restart_log(database)
            if partition == STATE:
                renamed = {id: one | {"model": new} for id, one in experiments.items() if one["model"] == old}
                rows = [(msgspec.json.encode(one).decode(), id) for id, one in renamed.items()]
                database.executemany("UPDATE experiments SET definition = ? WHERE id = ?", rows)


def drop(state: State, name: str) -> None:
    """Forgets a model's pauses, edits and choice of versions. Its experiments' results stay."""
    _check_known(state, name, _names(state, *TABLES))
    for partition, tables in TABLES.items():
        with state.transaction(partition) as database:
            for table in tables:
                database.execute(f"DELETE FROM {table} WHERE model = ?", (name,))
            if partition == PAUSES:
                restart_log(database)


def check_stopped(state: State) -> None:
    """Refuses a state that a host may be serving from."""
    if live := [one.id for one in state.storage.roster().contacts if one.live]:
        raise InputError(
            f"hosts are using {state.location}: {', '.join(live)}. Stop them first. One that was killed counts until "
            "its --max-stale has passed."
        )


def _check_known(state: State, name: str, known: set[str]) -> None:
    check_stopped(state)
    if name not in known:
        listed = ", ".join(map(shown, sorted(known))) or "none"
        raise InputError(f"{state.location} holds nothing for {shown(name)}. The models that it knows: {listed}.")


def _names(state: State, *partitions: str) -> set[str]:
    queries = [(one, f"SELECT DISTINCT model FROM {table}") for one in partitions for table in TABLES[one]]
    return {name for partition, query in queries for (name,) in state.storage.read(partition, query)}
