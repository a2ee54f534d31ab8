"""Merges the edits of numbers with one version's table, many items at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.catalog.reader.cells import TEXT
from silvergrace.live.edits import ABSENT, Change, digest_in
from silvergrace.live.in_place import InPlaceColumns
from silvergrace.live.number_edits import NULL, Numbers, digest_numbers, number_digests, with_numbers
from silvergrace.live.published import PublishedItems
from silvergrace.live.times import VersionTimes


class MergedColumn(NamedTuple):
    """What a version serves in one column of some of its published items, and what became of their edits."""

    name: str
    rows: np.ndarray
    numbers: np.ndarray
    held: np.ndarray
    overridden: np.ndarray
    dropped: list[str]  # the items whose edits its table overrode by lacking them


def table_digests(
    items: PublishedItems, columns: InPlaceColumns, ids: list[str], rows: np.ndarray, name: str
) -> np.ndarray:
    """The digest of each item's cell in the version's table. `rows` has -1 for those that its file lacks."""
    digests, found = np.full(len(ids), ABSENT, np.int64), np.flatnonzero(rows >= 0)
    if (column := columns.published(name)) is not None:
        digests[found] = number_digests(column.cells(rows[found]))
    elif name in items.columns:
        return np.array([digest_in(row.table, name) for row in items.published_rows(ids)], np.int64)
    else:
        digests[found] = NULL
    for place, table in items.folded_tables(ids):
        digests[place] = digest_in(table, name)
    return digests


def merge_numbers(
    items: PublishedItems, columns: InPlaceColumns, numbers: Numbers, version: VersionTimes
) -> tuple[list[MergedColumn], Sequence[Change]]:
    """The cells to write in place, and the whole edits of the items that have a cell which cannot be."""
    tables, unfit = {}, [pa.array([], TEXT)]
    for name, edits in numbers.items():
        if columns.published(name) is None:
            unfit.append(edits.ids)
            continue
        rows = items.rows(ids := edits.id_list())
        table = table_digests(items, columns, ids, rows, name)
        held = edits.holding(table, version) & (rows >= 0)
        cells = np.where(held, edits.records["value"], digest_numbers(table))
        unfit.append(edits.ids.filter(~held & (rows >= 0) & np.isnan(cells) & (table != NULL)))  # under a folded edit
        tables[name] = rows, cells, held, edits.overridden(table, version) & ~held
    merged, by_row, unfit_ids = [], Numbers(), pa.concat_arrays(unfit)
    for name, edits in numbers.items():
        fit = ~edits.among(unfit_ids)
        by_row[name] = edits.where(~fit)
        if name in tables:
            rows, _, _, overridden = fields = tables[name]
            dropped = edits.ids.filter(fit & overridden & (rows < 0)).to_pylist()
            rows, cells, held, overridden = (field[fit & (rows >= 0)] for field in fields)
            merged.append(MergedColumn(name, rows, cells, held, overridden, dropped))
    return merged, [Change(*change) for change in with_numbers({}, by_row).items()]
