"""A feed as edits, from what the loaded versions say of its items. This does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.reader.cells import TEXT
from silvergrace.catalog.rows import Row
from silvergrace.live.changes import Upserts
from silvergrace.live.edits import ABSENT
from silvergrace.live.number_edits import NEVER, RECORD, NumberEdits, Numbers, digest_lists
from silvergrace.live.times import VersionTimes

# How a version takes a number: it lacks the item; it writes the number in place; or it needs the item's whole edit.
LACKING, IN_PLACE, BY_ROW = range(3)

# What a version knows of one cell. Arrays of these are [items, columns].
CELL_STATE = np.dtype(
    [
        ("kind", "i1"),
        ("held", "?"),  # whether an edit of it holds
        ("table", "<i8"),  # the digest of its table's value
        ("served", "<i8"),  # and of the one that it serves, if that is in place
    ]
)


class FeedPlan(NamedTuple):
    """An upsert, parted into the numbers that are written in place and the rows that are edited one by one."""

    rows: Sequence[Row]
    places: Sequence[int]  # of those rows in the call
    numbers: Numbers
    skipped: int

    @classmethod
    def of_rows(cls, rows: Sequence[Row]) -> "FeedPlan":
        return cls(rows, range(len(rows)), {}, 0)

    def joined(self, upserts: Upserts) -> Upserts:
        """The whole call's upserts, from those of `rows`."""
        changes = [change._replace(number=self.places[change.number]) for change in upserts.changes]
        in_place = max((len(edits.ids) for edits in self.numbers.values()), default=0)
        return Upserts(changes, upserts.created, upserts.skipped + self.skipped, in_place)


def plan_feed(
    feed: Feed,
    cells: np.ndarray,
    version: VersionTimes,
    at: int,
    create: bool,
    others: Sequence[tuple[np.ndarray, VersionTimes]] = (),
) -> FeedPlan:
    """Plans a feed, given the states of its `cells` in the default `version` and in the `others` that are loaded."""
    in_place = (cells["kind"] == IN_PLACE).all(1)
    for theirs, _ in others:
        in_place &= (theirs["kind"] != BY_ROW).all(1)
    skipped = (cells["kind"][:, 0] == LACKING) & (not create)
    places, chosen = np.flatnonzero(~in_place & ~skipped).tolist(), np.flatnonzero(in_place)
    newer = [theirs["table"] for theirs, times in others if times.published > version.published]
    ids, numbers = pa.array(feed.ids, TEXT).take(chosen), Numbers()
    for column, (name, values) in enumerate(feed.numbers.items() if len(chosen) else ()):
        records = np.zeros(len(chosen), RECORD)
        records["value"], records["linked"] = values[chosen], cells["held"][chosen, column]
        records["at"], records["settled"], records["seen"] = at, NEVER, version.published
        replaced = np.stack([digests[chosen, column] for digests in (cells["table"], cells["served"], *newer)], 1)
        kept = replaced != ABSENT
        numbers[name] = NumberEdits(records, ids, digest_lists(kept.sum(1), replaced[kept]))
    return FeedPlan(feed.rows(places), places, numbers, int(skipped.sum()))
