"""The deleted and the withheld items, which no segment holds, with their last rows. Only listings read them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from silvergrace.catalog.columns import Items, join_items
from silvergrace.catalog.rows import Row, items_of, locator
from silvergrace.config import Config
from silvergrace.indexing.eligibility import build_eligibility, compile_rules
from silvergrace.indexing.strings import string_table
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.live.item_pages import DELETED, UNLISTED, WITHHELD
from silvergrace.runtime.encoding.filters import FilterPrograms
from silvergrace.runtime.encoding.text_index import TextIndex


class StoppedTable:
    """Some stopped items by column. It is indexed for filters when the first asks, on the CPU."""

    def __init__(self, items: Items, config: Config) -> None:
        self.items, self.config = dataclasses.replace(items, locate=locator(items.ids)), config
        self.positions = TextIndex(string_table(items.ids))

    @functools.cached_property
    def index(self) -> tuple[FilterPrograms, BloomIndex]:
        items, config = self.items, self.config
        built = build_eligibility(items, compile_rules(items, config), [np.arange(len(items.ids))], config)
        return FilterPrograms(built.encoder.compiler), built.views[0].bloom


# Tables of falling size, each with its items' statuses. It never changes, and an edit makes the next.
StoppedItems = Sequence[tuple[StoppedTable, np.ndarray]]


def stopped_after(
    earlier: StoppedItems, edited: list[str], deleted: list[Row], withheld: list[Row], config: Config
) -> StoppedItems:
    """The stopped items once the ids `edited` are no longer among them, and these rows are."""
    parts = []
    for table, statuses in earlier:
        if len(positions := table.positions.known(edited)):
            statuses = statuses.copy()
            statuses[positions] = UNLISTED
        parts.append((table, statuses))
    if rows := [*deleted, *withheld]:
        items = items_of(rows, dict.fromkeys(name for row in rows for name in row.attributes()))
        statuses = np.repeat(np.array([DELETED, WITHHELD], np.uint8), [len(deleted), len(withheld)])
        while parts and len(parts[-1][1]) <= 2 * len(statuses):
            table, before = parts.pop()
            statuses = np.concatenate([before, statuses])
            kept = np.flatnonzero(statuses != UNLISTED)
            items, statuses = (
                join_items(table.items, items, kept, table.items.attributes | items.attributes),
                statuses[kept],
            )
        parts.append((StoppedTable(items, config), statuses))
    return parts
