"""The edits of one column of numbers in many items, as arrays. This needs no torch.

Each is a `Cell`, and follows the rules of `edits.py`, which this restates for the simple case of an item that is served
from a version's table. A feed adds records without reading the earlier ones, and `latest` later joins each item's.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from silvergrace.catalog.feed import number_value, value_number
from silvergrace.catalog.reader.cells import TEXT, flags, offsets_from, offsets_of, repeats, rows_of
from silvergrace.live.edits import (
    ABSENT,
    FOLDED_OVER,
    MOST_REPLACED,
    NUMBER_MASK,
    Cell,
    Edit,
    digest,
    latest_replaced,
)
from silvergrace.live.times import VersionTimes

NEVER = np.iinfo(np.int64).max
NULL = digest(None)

# A host's state holds these, so a field never changes its meaning.
RECORD = np.dtype(
    [
        ("value", "<f8"),  # NaN for null
        ("at", "<i8"),
        ("settled", "<i8"),  # or NEVER
        ("seen", "<i8"),  # as an `Edit` has it
        ("linked", "?"),  # it goes on from the cell before it, and has replaced all that that one had
        ("first", "?"),  # earlier records are void, so the cell before it is in the item's `Edit`
        ("gone", "?"),  # it is no cell, and only voids the earlier ones
        ("replaced", "u1"),  # in a page, the number of its digests
        ("length", "<u4"),  # and that of its id's bytes
    ]
)
_SPREAD = np.int64(0x1E37_79B9_7F4A_7C15)  # makes one key of an item's number and a digest


class Page(NamedTuple):
    """Some `NumberEdits` as bytes. Pages are joined by joining each field."""

    records: bytes
    ids: bytes
    replaced: bytes


class NumberEdits(NamedTuple):
    """Records of one column, each with its item's id and the digests that it replaced."""

    records: np.ndarray
    ids: pa.LargeStringArray
    replaced: pa.LargeListArray

    @classmethod
    def of(cls, pages: Iterable[Page]) -> "NumberEdits":
        packed, text, digests = map(b"".join, zip(*pages))
        records = np.frombuffer(packed, RECORD)
        starts = pa.py_buffer(offsets_from(records["length"]))
        ids = pa.LargeStringArray.from_buffers(len(records), starts, pa.py_buffer(text))
        return cls(records, ids, digest_lists(records["replaced"], np.frombuffer(digests, "<i8")))

    def pages(self, bounds: np.ndarray) -> list[Page]:
        """The records from each of `bounds` to the next."""
        records, starts = self.records.copy(), offsets_of(self.replaced)
        records["replaced"], records["length"] = np.diff(starts), pc.binary_length(self.ids)
        text = pc.binary_join(pa.LargeListArray.from_arrays([0, len(records)], self.ids), pa.scalar("", TEXT))
        fields = (
            (records.tobytes(), RECORD.itemsize * bounds),
            (text[0].as_buffer().to_pybytes(), offsets_from(records["length"])[bounds]),
            (self._digests().astype("<i8").tobytes(), 8 * starts[bounds]),
        )
        return list(map(Page, *([data[a:b] for a, b in zip(at.tolist(), at[1:].tolist())] for data, at in fields)))

    def page(self) -> Page:
        return self.pages(np.array([0, len(self.ids)]))[0]

    def id_list(self) -> list[str]:
        return self.ids.to_numpy(zero_copy_only=False).tolist()

    def take(self, places: np.ndarray) -> "NumberEdits":
        return NumberEdits(self.records.take(places), self.ids.take(places), self.replaced.take(places))

    def where(self, chosen: np.ndarray) -> "NumberEdits":
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def among(self, ids: pa.Array) -> np.ndarray:
        return flags(pc.is_in(self.ids, ids))

    def latest(self) -> "NumberEdits":
        """One record for each item, which means what all of its own do. They are in the order of their writing."""
        items = self.ids.dictionary_encode().indices.to_numpy()
        if (count := int(items.max(initial=-1)) + 1) == len(items):
            return self
        order = np.argsort(items, kind="stable")
        items, (first, linked) = items[order], (self.records[name][order] for name in ("first", "linked"))
        starts = np.searchsorted(items, np.arange(count))
        heads = np.maximum(np.maximum.reduceat(np.arange(len(items)) * (first | ~linked), starts), starts)
        records = self.records.take(order[np.append(starts[1:], len(items)) - 1])
        records["first"], records["linked"] = first[heads], linked[heads]
        chained = np.arange(len(items)) >= heads[items]
        records["seen"] = np.maximum.reduceat(self.records["seen"][order] * chained, starts)
        chains = self.replaced.take(order[chained])
        owners = items[chained].repeat(np.diff(offsets_of(chains)))
        replaced = _latest_replaced(owners, chains.flatten().to_numpy(), records["linked"])
        return NumberEdits(records, self.ids.take(order[starts]), replaced)

    def concerning(self, version: VersionTimes) -> np.ndarray:
        """Which were not over before the version was published."""
        return (self.records["at"] > version.after) | (self.records["settled"] >= version.published)

    def holding(self, table: np.ndarray, version: VersionTimes) -> np.ndarray:
        """Which hold for a version whose table has the items, with these digests."""
        if (recent := self.records["at"] > version.after).all() or version.as_of_given:
            return recent
        starts = offsets_of(self.replaced)
        is_replaced = rows_of(starts, self._digests() == table.repeat(np.diff(starts)))
        is_open = self.records["settled"] > version.published
        return recent | (is_open & is_replaced & (table != number_digests(self.records["value"])))

    def overridden(self, table: np.ndarray, version: VersionTimes) -> np.ndarray:
        """Of those that do not hold, which it is this version's table that overrode."""
        older = self.concerning(version) & (self.records["at"] <= version.after)
        return older & (table != number_digests(self.records["value"]))

    def awaiting(self, version: VersionTimes) -> np.ndarray:
        """Which `settle` may change."""
        seen, older = self.records["seen"], self.records["at"] <= version.after
        rolled_back = (seen > version.published) & older & (self.records["settled"] > version.published)
        return self.concerning(version) & ((seen < version.published) | rolled_back)

    def settle(self, table: np.ndarray, version: VersionTimes, chosen: np.ndarray) -> "NumberEdits":
        """The records once `version` is the default. Only the `chosen` change, and `table` has digests for all."""
        records, holds = self.records.copy(), self.holding(table, version) & (table != ABSENT)
        ended = chosen & ~holds & (records["at"] <= version.after)
        records["settled"][ended] = records["settled"][ended].clip(max=version.published)
        is_newest = chosen & (records["seen"] <= version.published)
        records["seen"][is_newest] = version.published
        starts, witnesses = offsets_of(self.replaced), np.flatnonzero(is_newest & holds)
        owners = np.insert(np.arange(len(records)).repeat(np.diff(starts)), starts[witnesses + 1], witnesses)
        digests = np.insert(self._digests(), starts[witnesses + 1], table[witnesses])
        return NumberEdits(records, self.ids, _latest_replaced(owners, digests, records["linked"]))

    def _digests(self) -> np.ndarray:
        return self.replaced.flatten().to_numpy()


Numbers = dict[str, NumberEdits]  # by column


def number_digests(numbers: np.ndarray) -> np.ndarray:
    """The `digest` of each cell of a feed."""
    return np.where(np.isnan(numbers), NULL, np.ascontiguousarray(numbers).view(np.int64) ^ NUMBER_MASK)


def digest_numbers(digests: np.ndarray) -> np.ndarray:
    """The number of which each is the digest, or NaN."""
    return (digests ^ NUMBER_MASK).view(np.float64)


def digest_lists(counts: np.ndarray, digests: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets_from(counts), pa.array(digests, pa.int64()))


def ids_in(numbers: Numbers) -> list[str]:
    return list(dict.fromkeys(item_id for edits in numbers.values() for item_id in edits.id_list()))


def concat_numbers(parts: Iterable[Numbers]) -> Numbers:
    joined = Numbers()
    for name, edits in (pair for part in parts for pair in part.items()):
        joined[name] = NumberEdits.of([joined[name].page(), edits.page()]) if name in joined else edits
    return joined


def split_items(numbers: Numbers, ids: pa.Array) -> tuple[Numbers, Numbers]:
    """The records of the items `ids`, and the others. A column that has none is left out."""
    named, others = Numbers(), Numbers()
    for name, edits in numbers.items():
        among = edits.among(ids)
        for part, chosen in ((named, among), (others, ~among)):
            if chosen.any():
                part[name] = edits.where(chosen)
    return named, others


def with_numbers(edits: Mapping[str, Edit], numbers: Numbers) -> dict[str, Edit]:
    """The whole edit of each item that has a record: its cells in `numbers`, over what `edits` has of it."""
    joined: dict[str, Edit] = {}
    for name, (records, ids, lists) in numbers.items():
        fields = records[["value", "at", "settled", "seen", "linked"]].tolist()
        for item_id, (value, at, settled, seen, linked), replaced in zip(ids.to_pylist(), fields, lists.to_pylist()):
            edit = joined.get(item_id) or edits.get(item_id) or Edit()
            if linked and name in edit.cells:
                replaced = [*edit.cells[name].replaced, *replaced]
            cell = Cell(number_value(value), at, latest_replaced(replaced), None if settled == NEVER else settled)
            joined[item_id] = replace(
                edit,
                cells=edit.cells | {name: cell},
                rest={column: one for column, one in edit.rest.items() if column != name},
                seen=max(seen, edit.seen if item_id in joined or edit.settled() is None else 0),
            )
    return joined


def without_numbers(edits: Mapping[str, Edit], columns: Iterable[str]) -> tuple[dict[str, Edit], Numbers]:
    """The reverse of `with_numbers`, for these columns. A cell that stays in its edit gets a record that is `gone`."""
    left, numbers = dict(edits), Numbers()
    for name in columns:
        ids = [item_id for item_id, edit in edits.items() if name in edit.cells]
        fields, lists = [], list[tuple[int, ...]]()
        for item_id in ids:
            edit, cell = left[item_id], left[item_id].cells[name]
            number, is_unsure = value_number(cell.value), any(0 <= one <= FOLDED_OVER for one in cell.replaced)
            if number is None or is_unsure or name in edit.rest or edit.whole_at:
                fields.append((np.nan, cell.at, NEVER, 0, True, True, True, 0, 0))
                lists.append(())
            else:
                fields.append((number, cell.at, cell.settled or NEVER, edit.seen, False, True, False, 0, 0))
                lists.append(cell.replaced)
                left[item_id] = replace(edit, cells={key: one for key, one in edit.cells.items() if key != name})
        if ids:
            replaced = pa.array(lists, pa.large_list(pa.int64()))
            numbers[name] = NumberEdits(np.array(fields, RECORD), pa.array(ids, TEXT), replaced)
    return left, numbers


def _latest_replaced(owners: np.ndarray, digests: np.ndarray, linked: np.ndarray) -> pa.LargeListArray:
    """What `latest_replaced` gives for each item. `owners` are sorted, and say whose each digest is.

    Other digests will come before those of an item that is `linked`, so it keeps all that may then be the latest.
    """
    count, starts = len(linked), offsets_from(np.bincount(owners, minlength=len(linked)))
    firsts, follows = starts[owners], linked[owners]
    keys = pa.array((digests + owners * _SPREAD)[::-1]).dictionary_encode().indices.to_numpy()
    kept = ~repeats(keys)[::-1] & (follows | (digests != digests[firsts]))
    before = offsets_from(kept)
    kept &= before[starts[1:]][owners] - before[:-1] < MOST_REPLACED + follows
    kept[firsts] = True
    return digest_lists(np.bincount(owners[kept], minlength=count), digests[kept])
