"""The pauses in a state, and the numbered log by which other processes follow them.

The log is short. One who has fallen behind it reads all the pauses again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from silvergrace.catalog.column_names import OWNERS
from silvergrace.live.pauses import Names
from silvergrace.serving.storage.interface import PAUSES, Connection, Reader
from silvergrace.serving.storage.state import State

KEPT = 1000  # entries
KEPT_LARGE, LARGE_BYTES = 8, 2**16

_IDS_AT_ONCE = 500  # in a query
_WHERE = "FROM pauses WHERE model = ? AND field = ?"
_names = msgspec.json.Decoder(Names)


class PauseChanges(NamedTuple):
    """What brings a follower up to date: first `paused`, and then `resumed`."""

    number: int  # of the last entry that it covers
    paused: Names
    resumed: Names | None  # None for every pause but `paused`
    columns: dict[str, bool]  # that pauses name, and whether the table of a default version has had each since


def pauses_since(state: Reader, name: str, since: int | None = None) -> PauseChanges:
    """A model's changes after the entry `since`, or without that all its pauses."""
    with state.snapshot(PAUSES) as database:
        return _changes(database, name, since)


def read_pauses(state: Reader, name: str, most: int) -> tuple[Names, dict[str, int]]:
    """Up to `most` paused ids of each field, and how many each has."""
    with state.snapshot(PAUSES) as database:
        count = f"SELECT count(*) {_WHERE}"
        counts = {field: database.execute(count, (name, field)).fetchone()[0] for field in Names._fields}
        return _paused(database, name, most), counts


def paused_columns(database: Connection, name: str) -> dict[str, bool]:
    """The columns that pauses name, and whether the table of a default version has had each since."""
    query = f"SELECT max(listed) {_WHERE}"
    found = {column: database.execute(query, (name, f"{column}s")).fetchone()[0] for column in OWNERS}
    return {column: bool(listed) for column, listed in found.items() if listed is not None}


def restart_log(database: Connection) -> None:
    """Has every follower read all the pauses again, after a change that no entry describes."""
    number = _last(database) + 2
    database.execute("DELETE FROM pause_log")
    database.execute("INSERT INTO pause_log (number) VALUES (?)", (number,))


def _last(database: Connection) -> int:
    return database.execute("SELECT coalesce(max(number), 0) FROM pause_log").fetchone()[0]


def _paused(database: Connection, name: str, most: int | None = None) -> Names:
    query = f"SELECT id {_WHERE}" + ("" if most is None else f" ORDER BY id LIMIT {most:d}")
    return Names(*([id for (id,) in database.execute(query, (name, field))] for field in Names._fields))


def _chunks(names: Names) -> Iterator[tuple[str, list[str]]]:
    """Some of a field's ids at a time, in order."""
    for field, ids in zip(Names._fields, map(sorted, names)):
        for first in range(0, len(ids), _IDS_AT_ONCE):
            yield field, ids[first : first + _IDS_AT_ONCE]


def _run_on(database: Connection, verb: str, name: str, field: str, ids: list[str]) -> Any:
    """Runs a statement on the pauses of a chunk.

    Until PostgreSQL has analysed a table that has grown, it reads all of a field for each list of ids. The range
    makes that one pass for all the chunks.
    """
    query = f"{verb} {_WHERE} AND id BETWEEN ? AND ? AND id IN ({', '.join('?' * len(ids))})"
    return database.execute(query, (name, field, ids[0], ids[-1], *ids))


def _among(database: Connection, name: str, names: Names) -> Names:
    """Those of the names that are paused."""
    found = {field: set[str]() for field in Names._fields}
    for field, ids in _chunks(names):
        found[field].update(id for (id,) in _run_on(database, "SELECT id", name, field, ids))
    return names.without(names.without(found.values()))


def _changes(database: Connection, name: str, since: int | None) -> PauseChanges:
    last, columns = _last(database), paused_columns(database, name)
    query = "SELECT paused, CASE WHEN name = ? THEN names END FROM pause_log WHERE number > ? ORDER BY number"
    if since is None or len(entries := database.execute(query, (name, since)).fetchall()) != last - since:
        return PauseChanges(last, _paused(database, name), None, columns)
    # Only an id's last entry counts, so an ad that was resumed and paused again never serves meanwhile.
    latest: list[dict[str, bool]] = [{} for _ in Names._fields]
    for is_paused, text in entries:
        for states, ids in zip(latest, _names.decode(text) if text else ()):
            states.update(dict.fromkeys(ids, bool(is_paused)))
    paused = Names(*([id for id, is_paused in states.items() if is_paused] for states in latest))
    return PauseChanges(last, paused, Names(*map(list, latest)).without(paused), columns)


class PauseLog:
    """The supervisor's access to one model's pauses. It must apply each `PauseChanges`, in the order of its calls."""

    def __init__(self, state: State, name: str) -> None:
        self.name, self._state = name, state
        self.number: int | None = None  # of the last entry that it has given out
        self.columns: dict[str, bool] = {}  # as in `PauseChanges`

    async def begin(self) -> None:
        """Follows from now on, for workers that will read the earlier pauses themselves."""
        if self.number is None:
            self.number, self.columns = await self._state.read(
                PAUSES, lambda database: (_last(database), paused_columns(database, self.name))
            )

    async def follow(self) -> PauseChanges:
        """What other hosts have changed."""
        return self._note(await self._state.read(PAUSES, self._changes))

    async def pause(self, names: Names, judge: Callable[[], Sequence[str]] = tuple) -> PauseChanges:
        """Stores pauses. `judge` runs in the transaction. It may refuse, and gives the default table's columns."""

        def write(database: Connection) -> PauseChanges:
            listed = judge()
            for field, ids in _chunks(names):  # all other pauses wait, and a statement for each id is much slower
                rows = f"SELECT ?, ?, column1, ? FROM (VALUES {', '.join(['(?)'] * len(ids))}) AS ids WHERE true"
                values = self.name, field, int(field.removesuffix("s") in listed), *ids
                database.execute(f"INSERT INTO pauses {rows} ON CONFLICT DO NOTHING", values)
            return self._append(database, names, True)

        return self._note(await self._state.commit(PAUSES, write))

    async def resume(self, names: Names) -> tuple[Names, PauseChanges]:
        """Lifts pauses. It also returns those of the names that were paused."""

        def write(database: Connection) -> tuple[Names, PauseChanges]:
            lifted = _among(database, self.name, names)
            for field, ids in _chunks(lifted):
                _run_on(database, "DELETE", self.name, field, ids)
            return lifted, self._append(database, lifted, False)

        lifted, changes = await self._state.commit(PAUSES, write)
        return lifted, self._note(changes)

    async def note_listed(self, columns: Sequence[str]) -> None:
        """Notes in the pauses that the default version's table has these columns."""

        def write(database: Connection) -> None:
            rows = [(self.name, f"{column}s") for column in unnoted]
            database.executemany("UPDATE pauses SET listed = 1 WHERE model = ? AND field = ?", rows)

        if unnoted := [column for column, listed in self.columns.items() if column in columns and not listed]:
            await self._state.commit(PAUSES, write)
            self.columns = {column: listed or column in unnoted for column, listed in self.columns.items()}

    def paused_among(self, names: Names) -> Names:
        """The names that are paused, among a few. Call it in a thread."""
        with self._state.storage.snapshot(PAUSES) as database:
            return _among(database, self.name, names)

    def _append(self, database: Connection, names: Names, paused: bool) -> PauseChanges:
        number = _last(database) + 1
        entry = number, self.name, int(paused), msgspec.json.encode(names)
        database.execute("INSERT INTO pause_log VALUES (?, ?, ?, ?)", entry)
        database.execute("DELETE FROM pause_log WHERE number <= ?", (number - KEPT,))
        large = "DELETE FROM pause_log WHERE number = ? AND length(names) > ?"
        database.execute(large, (number - KEPT_LARGE, LARGE_BYTES))
        return self._changes(database)

    def _changes(self, database: Connection) -> PauseChanges:
        return _changes(database, self.name, self.number)

    def _note(self, changes: PauseChanges) -> PauseChanges:
        self.number, self.columns = changes.number, changes.columns
        return changes
