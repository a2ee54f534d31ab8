"""The edits in a state: supervisors write them, and workers and `publish --fold` read them.

An item has one row, with the time of its last writing. So the tables are their own log, compacted, and one who
follows them by that time is never too far behind.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from silvergrace.catalog.reader.cells import TEXT
from silvergrace.live.edits import Change, Edit, HostEdits, awaits_settling
from silvergrace.live.feeds import BY_ROW
from silvergrace.live.number_edits import Numbers, concat_numbers, ids_in, split_items, with_numbers, without_numbers
from silvergrace.live.times import VersionTimes
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, Connection, Reader
from silvergrace.serving.storage.location import Location, encode_location
from silvergrace.serving.storage.number_log import NumberLog
from silvergrace.serving.storage.state import State, open_reader

CellStates = Callable[[list[str], list[str]], np.ndarray]  # as `LiveCatalog.cell_states`

_FEW = 2000  # items, which are read sooner as whole edits than by column
_IDS_AT_ONCE = 500  # in a query
_MERGED_BYTES, _MERGED_PER_BYTE = 16 * 2**20, 8  # of pages after one call, and for each byte that it added
_LAST_WRITTEN = """
SELECT coalesce(max(at), 0) FROM (
    SELECT max(at) AS at FROM edits WHERE model = ? AND at > 0
    UNION ALL SELECT max(at) FROM number_edits WHERE model = ?
) AS tables
"""
# For `item_id IN`, PostgreSQL reads all of a model's edits until it has analysed a table that has grown.
_EDIT_OF = "SELECT edit FROM edits WHERE model = ? AND item_id = column1"
_CONCERNING = "FROM edits WHERE model = ? AND at > ? AND (at > ? OR settled IS NULL OR settled >= ?)"
_WRITE_EDIT = """
INSERT INTO edits VALUES (?, ?, ?, ?, ?)
ON CONFLICT (model, item_id) DO UPDATE SET at = excluded.at, settled = excluded.settled, edit = excluded.edit
"""
_REWRITE_EDIT = "UPDATE edits SET at = ?, settled = ?, edit = ? WHERE model = ? AND item_id = ?"
_edits = msgspec.json.Decoder(Edit)


def _concerning(database: Connection, name: str, version: VersionTimes) -> Iterator[Change]:
    """The edits, but for those that were over before the version was published."""
    query = f"SELECT item_id, edit {_CONCERNING}"
    for item_id, text in database.execute(query, (name, 0, version.after, version.published)):
        yield Change(item_id, _edits.decode(text))


def _concerning_ids(database: Connection, name: str, version: VersionTimes, since: int = 0) -> pa.Array:
    rows = database.execute(f"SELECT item_id {_CONCERNING}", (name, since, version.after, version.published))
    return pa.array([item_id for (item_id,) in rows], TEXT)


def _stored(database: Connection, name: str, ids: Sequence[str]) -> dict[str, Edit]:
    """The items' rows of `edits`, which lack their cells in `number_edits`."""
    found: dict[str, Edit] = {}
    for first in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[first : first + _IDS_AT_ONCE]
        query = f"SELECT column1, ({_EDIT_OF}) FROM (VALUES {', '.join(['(?)'] * len(some))}) AS ids"
        found |= {id: _edits.decode(text) for id, text in database.execute(query, (name, *some)) if text is not None}
    return found


def _split_mixed(numbers: Numbers, concerning: pa.Array) -> tuple[Numbers, Numbers]:
    """The cells of the items whose rows of `edits` matter to a version too, and those that say all by themselves."""
    linked = [edits.ids.filter(edits.records["linked"]) for edits in numbers.values()]
    return split_items(numbers, pa.concat_arrays([concerning, *linked]))


def last_written(database: Connection, name: str) -> int:
    return database.execute(_LAST_WRITTEN, (name, name)).fetchone()[0]


def whole_edits(database: Connection, name: str, ids: Sequence[str]) -> dict[str, Edit]:
    edits = _stored(database, name, ids)
    for numbers in NumberLog(database, name).read_items(ids) if ids else ():
        edits |= with_numbers(edits, numbers)
    return edits


def edits_since(
    state: Reader,
    name: str,
    version: VersionTimes,
    since: int,
    take: Callable[[Numbers], object],
    cell_states: CellStates,
) -> tuple[list[Change], int]:
    """What a version that has the edits until `since` has to apply, and when the last of all was written.

    The items that have only numbers edited may be millions, so `take` is given those instead, some at a time.
    """
    with state.snapshot(EDITS) as database:
        if (last := last_written(database, name)) <= since:
            return [], last
        if since:
            edits = _read_recent(database, name, version, since, take, cell_states)
        else:
            edits = _read_all(database, name, version, take)
    return [Change(*change) for change in edits.items()], last


def _read_all(
    database: Connection, name: str, version: VersionTimes, take: Callable[[Numbers], object]
) -> dict[str, Edit]:
    edits, log = dict(change[:2] for change in _concerning(database, name, version)), NumberLog(database, name)
    concerning = pa.array(list(edits), TEXT)
    for buckets in log.groups():
        mixed, plain = _split_mixed(log.read(buckets), concerning)
        edits |= with_numbers(_stored(database, name, ids_in(mixed)), mixed)
        plain = {column: one.where(one.concerning(version)) for column, one in plain.items()}
        if plain := {column: one for column, one in plain.items() if len(one.ids)}:
            take(plain)
    return edits


def _read_recent(
    database: Connection,
    name: str,
    version: VersionTimes,
    since: int,
    take: Callable[[Numbers], object],
    cell_states: CellStates,
) -> dict[str, Edit]:
    """Reads only the new pages of a feed, as its writer applied only those. An edit that is over must be undone."""
    query, log = "SELECT item_id FROM edits WHERE model = ? AND at > ?", NumberLog(database, name)
    whole = [item_id for (item_id,) in database.execute(query, (name, since))]
    rewritten, concerning = pa.array(whole, TEXT), None
    for buckets in log.groups(since):
        _, recent = split_items(log.read_since(buckets, since), rewritten)
        unsure = [pa.array([], TEXT)]
        for column, one in recent.items():
            by_row = cell_states(one.id_list(), [column])["kind"][:, 0] == BY_ROW
            unsure.append(one.ids.filter(by_row | one.records["gone"] | (one.records["at"] <= version.after)))
        ids = pa.concat_arrays(unsure).unique()
        if fed := split_items(recent, ids)[1]:
            take(fed)
        if len(ids) > _FEW:
            concerning = _concerning_ids(database, name, version) if concerning is None else concerning
            if plain := _split_mixed(log.read(buckets, ids), concerning)[1]:
                take(plain)
                ids = pa.array(set(ids.to_pylist()).difference(ids_in(plain)), TEXT)
        whole += ids.to_pylist()
    return whole_edits(database, name, whole)


def read_edits(location: Location | str) -> dict[str, HostEdits]:
    """The edits of each model that has any, whether or not the host is running."""
    now, found = time.time_ns() // 1000, {}
    with contextlib.closing(open_reader(location)) as reader, reader.checked_snapshot(EDITS) as database:
        for (name,) in database.execute("SELECT model FROM edits UNION SELECT model FROM number_edits").fetchall():
            rows = database.execute("SELECT item_id, edit FROM edits WHERE model = ? ORDER BY at, item_id", (name,))
            edits, log = {id: _edits.decode(text) for id, text in rows}, NumberLog(database, name)
            for buckets in log.groups():
                edits |= with_numbers(edits, log.read(buckets))
            found[name] = HostEdits(edits, last_written(database, name), now)
    return found


class EditLog:
    """The supervisor's access to one model's edits."""

    def __init__(self, state: State, name: str) -> None:
        self.name, self._state, self.storage = name, state, state.storage
        self._concerning: dict[VersionTimes, tuple[pa.Array, int]] = {}  # as `numbers_in` last found them, and when

    @property
    def location(self) -> bytes | None:
        """Where workers read the state, or None until it has been made."""
        return encode_location(self._state.location) if self.storage.is_made else None

    def edits_of(self, ids: Sequence[str]) -> dict[str, Edit]:
        """The edits of those items that have one. Call it in a thread, as they may be many."""
        if not ids:
            return {}
        with self.storage.snapshot(EDITS) as database:
            return whole_edits(database, self.name, ids)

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
            self._concerning = {earliest: (ids, last_written(database, self.name))}
            return _split_mixed(NumberLog(database, self.name).read(buckets), ids)

    def unsettled(self, version: VersionTimes, folded: list[str]) -> list[str]:
        """The items whose edits a version may change by being the default, and those of `folded` that have none.

        Call it in a thread.
        """
        with self.storage.snapshot(EDITS) as database:
            unknown = []
            for first in range(0, len(folded), _IDS_AT_ONCE):
                known = _stored(database, self.name, some := folded[first : first + _IDS_AT_ONCE])
                unknown += [id for id in some if id not in known]
            fed = {id for numbers in NumberLog(database, self.name).read_items(unknown) for id in ids_in(numbers)}
            unknown, changes = [id for id in unknown if id not in fed], _concerning(database, self.name, version)
            return unknown + [change.item_id for change in changes if awaits_settling(change.edit, version)]

    async def last_written(self) -> int:
        """When the model's last edit was written, by any host."""
        return await self._state.read(EDITS, lambda database: last_written(database, self.name))

    async def edit(self, changes: Sequence[Change], at: int, last: int, numbers: Numbers | None = None) -> None:
        """Stores the whole edits of some items, and a feed's `numbers` for others, unless one has followed `last`."""

        def write(database: Connection) -> tuple[bool, int]:
            self._check_latest(database, last)
            log, whole = NumberLog(database, self.name), dict(change[:2] for change in changes)
            # A column that feeds change stays with them, so that an item's other edits can end while its bids go on.
            edits, moved = without_numbers(whole, log.columns_near(list(whole)))
            rows = {id: (at, one.settled(), msgspec.json.encode(one).decode()) for id, one in edits.items()}
            emptied = {id: rows.pop(id) for id, one in edits.items() if whole[id].cells and not one.stamps()}
            database.executemany(_WRITE_EDIT, ((self.name, id, *row) for id, row in rows.items()))
            database.executemany(_REWRITE_EDIT, ((*row, self.name, id) for id, row in emptied.items()))
            added = log.append(concat_numbers([moved, numbers or {}]), at)
            return bool(added and log.crowded()), added

        crowded, added = await self._state.commit(EDITS, write)
        if crowded:  # after the reply and before the next edit. If it fails, that is logged, and the next tries again.
            budget = max(_MERGED_BYTES, _MERGED_PER_BYTE * added)
            merged = self._state.commit(EDITS, lambda database: NumberLog(database, self.name).merge(budget))
            merged.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def replace_numbers(self, buckets: Sequence[int], numbers: Numbers, at: int, last: int) -> None:
        def write(database: Connection) -> None:
            self._check_latest(database, last)
            NumberLog(database, self.name).replace(buckets, numbers, at)

        await self._state.commit(EDITS, write)

    def _check_latest(self, database: Connection, last: int) -> None:
        """Refuses an edit that was merged with rows which have changed, as when its host lost its turn unawares."""
        if last_written(database, self.name) != last:
            raise HttpError(503, "Nothing has changed, as another replica's edit came between. Send this one again.")
