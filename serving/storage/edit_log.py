"""The pauses and edits in a state: the supervisor writes them, and workers and `publish --fold` read them."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.reader.cells import TEXT
from silvergrace.live.edits import Change, Edit, HostEdits, awaits_settling
from silvergrace.live.number_edits import Numbers, concat_numbers, ids_in, split_items, with_numbers, without_numbers
from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.serving.storage.interface import EDITS, PAUSES, Connection, Reader
from silvergrace.serving.storage.number_log import NumberLog
from silvergrace.serving.storage.state import State, open_reader

_IDS_AT_ONCE = 500  # in a query
_MERGED_BYTES, _MERGED_PER_BYTE = 16 * 2**20, 8  # of pages after one call, and for each byte that it added
_LAST_WRITTEN = """
SELECT coalesce(max(at), 0) FROM (
    SELECT max(at) AS at FROM edits WHERE model = ? UNION ALL SELECT max(at) FROM number_edits WHERE model = ?
) AS tables
"""
_CONCERNING = "FROM edits WHERE model = ? AND at > ? AND (at > ? OR settled IS NULL OR settled >= ?)"
_WRITE_EDIT = """
INSERT INTO edits VALUES (?, ?, ?, ?, ?)
ON CONFLICT (model, item_id) DO UPDATE SET at = excluded.at, settled = excluded.settled, edit = excluded.edit
"""
_REWRITE_EDIT = "UPDATE edits SET at = ?, settled = ?, edit = ? WHERE model = ? AND item_id = ?"
_edits = msgspec.json.Decoder(Edit)


def _concerning(database: Connection, name: str, version: VersionTimes, since: int) -> Iterator[Change]:
    """The edits written after `since`, but for those that were over before the version was published."""
    query = f"SELECT item_id, edit {_CONCERNING}"
    for item_id, text in database.execute(query, (name, since, version.after, version.published)):
        yield Change(item_id, _edits.decode(text))


def _concerning_ids(database: Connection, name: str, version: VersionTimes, since: int = 0) -> pa.Array:
    rows = database.execute(f"SELECT item_id {_CONCERNING}", (name, since, version.after, version.published))
    return pa.array([item_id for (item_id,) in rows], TEXT)


def _stored(database: Connection, name: str, ids: Sequence[str]) -> dict[str, Edit]:
    """The items' rows of `edits`, which lack their cells in `number_edits`."""
    found: dict[str, Edit] = {}
    for first in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[first : first + _IDS_AT_ONCE]
        query = f"SELECT item_id, edit FROM edits WHERE model = ? AND item_id IN ({', '.join('?' * len(some))})"
        found |= {id: _edits.decode(text) for id, text in database.execute(query, (name, *some))}
    return found


def _split_mixed(numbers: Numbers, concerning: pa.Array) -> tuple[Numbers, Numbers]:
    """The cells of the items whose rows of `edits` matter to a version too, and those that say all by themselves."""
    linked = [edits.ids.filter(edits.records["linked"]) for edits in numbers.values()]
    return split_items(numbers, pa.concat_arrays([concerning, *linked]))


def _last_written(database: Connection, name: str) -> int:
    return database.execute(_LAST_WRITTEN, (name, name)).fetchone()[0]


def edits_since(
    state: Reader, name: str, version: VersionTimes, since: int, take: Callable[[Numbers], object]
) -> tuple[list[Change], int]:
    """What a version has to apply of the edits written after `since`, and when the last of all was written.

    The items that have only numbers edited may be millions, so `take` is given those instead, some at a time.
    """
    with state.snapshot(EDITS) as database:
        edits, log = (
            dict(change[:2] for change in _concerning(database, name, version, since)),
            NumberLog(database, name),
        )
        if groups := log.groups(since):
            concerning = _concerning_ids(database, name, version)
        for buckets in groups:
            mixed, plain = _split_mixed(log.read(buckets), concerning)
            edits |= with_numbers(_stored(database, name, ids_in(mixed)), mixed)
            # After the first time, one that is over may have been applied and must be undone.
            plain = {column: one if since else one.where(one.concerning(version)) for column, one in plain.items()}
            if plain := {column: one for column, one in plain.items() if len(one.ids)}:
                take(plain)
        return [Change(*change) for change in edits.items()], _last_written(database, name)


def read_edits(folder: Path) -> dict[str, HostEdits]:
    """The edits of each model that has any, whether or not the host is running."""
    now, found = time.time_ns() // 1000, {}
    with open_reader(folder).checked_snapshot(EDITS) as database:
        for (name,) in database.execute("SELECT model FROM edits UNION SELECT model FROM number_edits").fetchall():
            rows = database.execute("SELECT item_id, edit FROM edits WHERE model = ? ORDER BY at, item_id", (name,))
            edits, log = {id: _edits.decode(text) for id, text in rows}, NumberLog(database, name)
            for buckets in log.groups():
                edits |= with_numbers(edits, log.read(buckets))
            found[name] = HostEdits(edits, _last_written(database, name), now)
    return found


def read_pauses(state: Reader, name: str, most: int = 2**62) -> tuple[Names, dict[str, int]]:
    """Up to `most` paused ids of each field, and how many each has."""
    with state.snapshot(PAUSES) as database:
        where = "FROM pauses WHERE model = ? AND field = ?"
        ids, counts = [], {}
        for field in Names._fields:
            ids.append([id for (id,) in database.execute(f"SELECT id {where} LIMIT ?", (name, field, most))])
            (counts[field],) = database.execute(f"SELECT count(*) {where}", (name, field)).fetchone()
    return Names(*ids), counts


class EditLog:
    """The supervisor's access to one model's pauses and edits."""

    def __init__(self, state: State, name: str) -> None:
        self.name, self._state, self.storage = name, state, state.storage
        self._concerning: dict[VersionTimes, tuple[pa.Array, int]] = {}  # as `numbers_in` last found them, and when

    @property
    def location(self) -> bytes | None:
        """Where workers read the state, or None until it has been made. A path need not be UTF-8."""
        return os.fsencode(self._state.location) if self.storage.is_made else None

    async def pause(self, names: Names, listed: Sequence[str] = ()) -> None:
        """Stores pauses. `listed` are the columns that the default version's table has."""
        name, fields = self.name, names._asdict().items()
        rows = ((name, field, id, int(field.removesuffix("s") in listed)) for field, ids in fields for id in ids)
        await self._write_rows(PAUSES, "INSERT INTO pauses VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)

    async def resume(self, names: Names) -> Names:
        """Lifts pauses, and returns those of the names that were paused."""

        def write(database: Connection) -> Names:
            lift = "DELETE FROM pauses WHERE model = ? AND field = ? AND id = ?"
            lifted = (
                [id for id in ids if database.execute(lift, (self.name, field, id)).rowcount]
                for field, ids in names._asdict().items()
            )
            return Names(*lifted)

        return await self._state.commit(PAUSES, write)

    def paused_columns(self) -> dict[str, bool]:
        """The columns that pauses name, and whether the table of a default version has had each since."""
        query = "SELECT max(listed) FROM pauses WHERE model = ? AND field = ?"
        found = {column: self.storage.read(PAUSES, query, self.name, f"{column}s")[0][0] for column in OWNERS}
        return {column: bool(listed) for column, listed in found.items() if listed is not None}

    async def note_listed(self, columns: Sequence[str]) -> None:
        """Notes in the pauses that the default version's table has these columns."""
        unnoted = [column for column, listed in self.paused_columns().items() if column in columns and not listed]
        if rows := [(self.name, f"{column}s") for column in unnoted]:
            await self._write_rows(PAUSES, "UPDATE pauses SET listed = 1 WHERE model = ? AND field = ?", rows)

    def paused_among(self, names: Names) -> Names:
        """The names that are paused, among a few."""
        query = "SELECT 1 FROM pauses WHERE model = ? AND field = ? AND id = ?"
        name, fields = self.name, names._asdict().items()
        return Names(*([id for id in ids if self.storage.read(PAUSES, query, name, one, id)] for one, ids in fields))

    def edits_of(self, ids: Sequence[str]) -> dict[str, Edit]:
        """The edits of those items that have one. Call it in a thread, as they may be many."""
        if not ids:
            return {}
        with self.storage.snapshot(EDITS) as database:
            edits = _stored(database, self.name, ids)
            for numbers in NumberLog(database, self.name).read_items(ids):
                edits |= with_numbers(edits, numbers)
        return edits

    def number_groups(self) -> list[list[int]]:
        """The buckets that hold numbers, in groups for `numbers_in`. Call it in a thread."""
        with self.storage.snapshot(EDITS) as database:
            return NumberLog(database, self.name).groups()

    def numbers_in(self, buckets: Sequence[int], versions: Sequence[VersionTimes]) -> tuple[Numbers, Numbers]:
        """Some buckets' cells, parted by whether the item's other edits matter to a version. Call it in a thread."""
        earliest = VersionTimes(min(one.published for one in versions), min(one.after for one in versions))
        ids, since = self._concerning.get(earliest, (pa.array([], TEXT), 0))
        with self.storage.snapshot(EDITS) as database:
            ids = pa.concat_arrays([ids, _concerning_ids(database, self.name, earliest, since)]).unique()
            self._concerning = {earliest: (ids, _last_written(database, self.name))}
            return _split_mixed(NumberLog(database, self.name).read(buckets), ids)

    def unsettled(self, version: VersionTimes, folded: list[str]) -> list[str]:
        """The items whose edits a version may change by being the default, and those of `folded` that have none.

        Call it in a thread.
        """
        with self.storage.snapshot(EDITS) as database:
            query = "SELECT 1 FROM edits WHERE model = ? AND item_id = ?"
            unknown = [id for id in folded if not database.execute(query, (self.name, id)).fetchone()]
            fed = {id for numbers in NumberLog(database, self.name).read_items(unknown) for id in ids_in(numbers)}
            unknown, changes = [id for id in unknown if id not in fed], _concerning(database, self.name, version, 0)
            return unknown + [change.item_id for change in changes if awaits_settling(change.edit, version)]

    def next_time(self, floor: int) -> int:
        """A new edit's time: now, but later than `floor` and than the model's last edit, whatever the clock says."""
        ((last,),) = self.storage.read(EDITS, _LAST_WRITTEN, self.name, self.name)
        return max(time.time_ns() // 1000, floor + 1, last + 1)

    async def edit(self, changes: Sequence[Change], at: int, numbers: Numbers | None = None) -> None:
        """Stores the whole edits of some items, and a feed's `numbers` for others."""

        def write(database: Connection) -> tuple[list[tuple[int, str]], int]:
            log, whole = NumberLog(database, self.name), dict(change[:2] for change in changes)
            # A column that feeds change stays with them, so that an item's other edits can end while its bids go on.
            edits, moved = without_numbers(whole, log.columns_near(list(whole)))
            rows = {id: (at, one.settled(), msgspec.json.encode(one).decode()) for id, one in edits.items()}
            emptied = {id: rows.pop(id) for id, one in edits.items() if whole[id].cells and not one.stamps()}
            database.executemany(_WRITE_EDIT, ((self.name, id, *row) for id, row in rows.items()))
            database.executemany(_REWRITE_EDIT, ((*row, self.name, id) for id, row in emptied.items()))
            added = log.append(concat_numbers([moved, numbers or {}]), at)
            return log.crowded() if added else [], added

        crowded, added = await self._state.commit(EDITS, write)
        if crowded:  # after the reply and before the next edit. If it fails, that is logged, and the next tries again.
            budget = max(_MERGED_BYTES, _MERGED_PER_BYTE * added)
            merged = self._state.commit(EDITS, lambda database: NumberLog(database, self.name).merge(crowded, budget))
            merged.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def replace_numbers(self, buckets: Sequence[int], numbers: Numbers, at: int) -> None:
        await self._state.commit(EDITS, lambda database: NumberLog(database, self.name).replace(buckets, numbers, at))

    async def _write_rows(self, partition: str, query: str, rows: Iterable[Sequence[object]]) -> None:
        def write(database: Connection) -> None:
            database.executemany(query, rows)

        await self._state.commit(partition, write)
