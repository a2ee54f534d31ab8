"""The edits of numbers in a state, as pages of many items' records.

Items are dealt into buckets by their ids. A feed adds a page to each bucket that it touches, and reads nothing. Pages
are later merged, each time with ones of about their size, so that a bucket has few and a record is seldom rewritten.

The log takes about 50 bytes and the id for each edited cell, and 8 for each replaced value, and up to a few times that
between merges.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from silvergrace.catalog.reader.cells import TEXT
from silvergrace.live.number_edits import NumberEdits, Numbers, Page
from silvergrace.serving.storage.interface import Connection

BUCKETS = 1024  # a state depends on this, so it never changes
MOST_PAGES = 8  # a bucket merges at up to three times as many, each at its own count, so that few do at a time
_BYTES_AT_ONCE = 8 * 2**20
_BUCKETS_AT_ONCE = 500  # in a query
_SIZE = "length(records) + length(ids) + length(replaced)"


class NumberLog:
    """One model's pages, within a snapshot or a transaction."""

    def __init__(self, database: Connection, model: str) -> None:
        self._database, self._model = database, model

    def groups(self, since: int = 0) -> list[list[int]]:
        """The buckets with a page that was written after `since`, in groups that are small enough to read at once."""
        query = "SELECT DISTINCT bucket FROM number_edits WHERE model = ? AND at > ?"
        return self._grouped(sorted(bucket for (bucket,) in self._database.execute(query, (self._model, since))))

    def read(self, buckets: Sequence[int], ids: pa.Array | None = None) -> Numbers:
        """The cells of all the items in some buckets, or of those among `ids`."""
        pages: dict[str, list[Page]] = {}
        for name, *page in self._select("name, records, ids, replaced", buckets, "ORDER BY bucket, name, at"):
            pages.setdefault(name, []).append(Page(*page))
        numbers = Numbers()
        for name, some in pages.items():
            edits = NumberEdits.of(some)
            edits = (edits if ids is None else edits.where(edits.among(ids))).latest()
            if not edits.records["gone"].all():
                numbers[name] = edits.where(~edits.records["gone"])
        return numbers

    def read_since(self, buckets: Sequence[int], since: int) -> Numbers:
        """Each item's last record in the pages written after `since`. It may be `gone`, or lack what it replaced."""
        pages: dict[str, list[Page]] = {}
        ending = f"AND at > {since:d} ORDER BY bucket, name, at"
        for name, *page in self._select("name, records, ids, replaced", buckets, ending):
            pages.setdefault(name, []).append(Page(*page))
        return {name: NumberEdits.of(some).latest() for name, some in pages.items()}

    def read_items(self, ids: Sequence[str]) -> Iterator[Numbers]:
        wanted = pa.array(ids, TEXT)
        buckets = _buckets(wanted)
        for group in self._grouped(np.unique(buckets).tolist()):
            yield self.read(group, wanted.filter(np.isin(buckets, group)))

    def columns_near(self, ids: Sequence[str]) -> set[str]:
        """The columns in which these items may have records."""
        return {name for (name,) in self._select("DISTINCT name", np.unique(_buckets(pa.array(ids, TEXT))).tolist())}

    def append(self, numbers: Numbers, at: int) -> int:
        """Adds records that are later than all others, and returns their size in bytes."""
        return sum(self._insert(name, edits, lambda *_: at) for name, edits in numbers.items())

    def replace(self, buckets: Sequence[int], numbers: Numbers, at: int) -> None:
        query = "DELETE FROM number_edits WHERE model = ? AND bucket = ?"
        self._database.executemany(query, [(self._model, bucket) for bucket in buckets])
        self.append(numbers, at)

    def crowded(self) -> list[tuple[int, str]]:
        """The buckets and columns that have too many pages, the fullest first."""
        query = """
        SELECT bucket, name FROM number_edits WHERE model = ? GROUP BY bucket, name
        HAVING count(*) > ? + bucket % ? ORDER BY count(*) DESC
        """
        return self._database.execute(query, (self._model, MOST_PAGES, 2 * MOST_PAGES)).fetchall()

    def merge(self, budget: int) -> None:
        """Merges the latest pages of crowded buckets, until it has read about `budget` bytes. No cell changes."""
        where, taken = "FROM number_edits WHERE model = ? AND bucket = ? AND name = ?", 0
        pages: dict[str, list[Page]] = {}
        times: dict[tuple[int, str], int] = {}
        for bucket, name in self.crowded():
            key = (self._model, bucket, name)
            written, sizes = zip(*self._database.execute(f"SELECT at, {_SIZE} {where} ORDER BY at", key))
            later = [*itertools.accumulate(sizes[:0:-1])][::-1]
            first = next((at for at, size in enumerate(later) if sizes[at] <= size), max(len(sizes) - 2, 0))
            query = f"SELECT records, ids, replaced {where} AND at >= ? ORDER BY at"
            pages.setdefault(name, []).extend(self._database.execute(query, (*key, written[first])))
            self._database.execute(f"DELETE {where} AND at >= ?", (*key, written[first]))
            times[bucket, name] = written[-1]
            if (taken := taken + sum(sizes[first:])) >= budget:
                break
        for name, some in pages.items():
            self._insert(name, NumberEdits.of(some).latest(), lambda *key: times[key])

    def _insert(self, name: str, edits: NumberEdits, time_of: Callable[[int, str], int]) -> int:
        buckets = _buckets(edits.ids)
        order = np.argsort(buckets, kind="stable")
        used, starts = np.unique(buckets[order], return_index=True)
        pages = edits.take(order).pages(np.append(starts, len(order)))
        rows = [(self._model, bucket, name, time_of(bucket, name), *page) for bucket, page in zip(used.tolist(), pages)]
        self._database.executemany("INSERT INTO number_edits VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        return sum(len(field) for page in pages for field in page)

    def _grouped(self, buckets: Sequence[int]) -> list[list[int]]:
        groups, room = list[list[int]](), 0
        for bucket, size in self._select(f"bucket, sum({_SIZE})", buckets, "GROUP BY bucket ORDER BY bucket"):
            if room < size:
                groups.append([])
                room = _BYTES_AT_ONCE
            groups[-1].append(bucket)
            room -= size
        return groups

    def _select(self, fields: str, buckets: Sequence[int], ending: str = "") -> Iterator[tuple[Any, ...]]:
        for first in range(0, len(buckets), _BUCKETS_AT_ONCE):
            some = buckets[first : first + _BUCKETS_AT_ONCE]
            where = f"WHERE model = ? AND bucket IN ({', '.join('?' * len(some))})"
            yield from self._database.execute(
                f"SELECT {fields} FROM number_edits {where} {ending}", (self._model, *some)
            )


def _buckets(ids: pa.Array) -> np.ndarray:
    encoded = ids.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return (np.fromiter(map(zlib.crc32, encoded), np.uint32, len(ids)) % BUCKETS).astype(np.uint16)
