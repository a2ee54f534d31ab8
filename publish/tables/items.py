"""The items table."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.items.names import RESERVED, column_name
from silvergrace.items.records import Items
from silvergrace.messages import shown
from silvergrace.publish.tables.attributes import read_attribute
from silvergrace.publish.tables.ids import read_ids, refuse_repeats
from silvergrace.publish.tables.near_misses import refuse_near_misses
from silvergrace.publish.tables.source import Source, open_table
from silvergrace.publish.tables.spreadsheets import refuse_total_row
from silvergrace.publish.tables.table import TEXT, Column, Problems, is_list
from silvergrace.publish.tables.times import read_times
from silvergrace.publish.tables.vectors import read_embedding, read_sids

_COLUMNS_AT_ONCE = 6
_SERIAL_DAYS = (36_526, 73_051)  # the years 2000 and 2100, as a spreadsheet counts


def read_items(source: Source, columns: Mapping[str, str] | None = None) -> Items:
    """Read and check the catalog. `columns` maps our column names to the table's own."""
    table = open_table(source, "items", ["item_id"], columns)
    sheet = table["item_id"].sheet
    names = [name for name in table if name not in RESERVED]
    configured = {column_name(name) for name in columns or {}}
    filled = {name: table[name] for name in RESERVED[1:] if name in table and not table[name].is_empty()}
    problems = Problems()
    with problems.noted():
        refuse_near_misses(table, names, configured)
    ids = None
    with problems.noted():
        ids = read_ids(table["item_id"])
        refuse_total_row(table["item_id"], ids)

    def item(row: int) -> str:
        return "the item" if ids is None else f"item {shown(ids[row].as_py())}"

    with ThreadPoolExecutor(_COLUMNS_AT_ONCE) as pool:
        tasks: list[Callable[[], Any]] = [
            lambda: None if ids is None else refuse_repeats(table["item_id"], ids),
            lambda: _content([filled[name] for name in ("title", "text") if name in filled]),
            lambda: read_embedding(filled["embedding"], item) if "embedding" in filled else None,
            lambda: read_sids(filled["sid"], item) if "sid" in filled else None,
            lambda: _targeting(table["targeting"]) if "targeting" in table else None,
            lambda: _flights(filled.get("start"), filled.get("end"), sheet.rows, item),
            *(partial(read_attribute, name, table[name]) for name in names),
        ]
        results = []
        for future in [pool.submit(task) for task in tasks]:
            with problems.noted():
                results.append(future.result())
    problems.raise_any()

    _, text, embedding, sid, targeting, (start, end), *read = results
    attributes = dict(zip(names, read))
    locate = _locator(sheet.place, {name: column.header for name, column in table.items()})
    return Items(ids, text, embedding, sid, targeting, start, end, attributes, sheet.name, locate)


def _locator(place: Callable[[int], str], headers: dict[str, str]) -> Callable[[int, str], str]:
    return lambda row, field: f"{place(row)}, field {headers.get(field, field)}"


def _content(columns: list[Column]) -> pa.LargeStringArray | None:
    """The title, then the text."""
    space = pa.scalar(" ", TEXT)
    parts = []
    for column in columns:
        cells = column.read()
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), pa.scalar(None, cells.type), cells)
        try:
            text = pc.binary_join(cells.cast(pa.large_list(TEXT)), space) if is_list(cells) else cells.cast(TEXT)
        except pa.ArrowException:
            raise column.error(f"expected text, not {cells.type}. Write it as text, or leave it out.") from None
        parts.append(text.fill_null(""))
    if len(parts) == 2:
        return pc.ascii_trim_whitespace(pc.binary_join_element_wise(*parts, space))
    return parts[0] if parts else None


def _targeting(column: Column) -> pa.LargeStringArray:
    cells = column.read()
    if pa.types.is_boolean(cells.type):  # TRUE and FALSE are rules, and a spreadsheet takes them for booleans
        cells = cells.cast(TEXT)
    if cells.type != TEXT:
        column.refuse(
            pc.invert(pc.is_null(cells, nan_is_null=True)),
            lambda row: f"{shown(cells[row].as_py())} is not a rule. Write it as text, such as country = 'US'.",
        )
        return pa.nulls(len(cells), TEXT)
    blank = pc.utf8_is_space(cells)
    return pc.if_else(blank, pa.scalar(None, TEXT), cells) if blank.true_count else cells


def _flights(
    starts: Column | None, ends: Column | None, rows: int, item: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray]:
    start, end = _bound(starts, rows, -np.inf), _bound(ends, rows, np.inf)
    if blamed := ends or starts:
        blamed.refuse(
            start >= end,
            lambda row: (
                f"{item(row)} could never be served, as its end is not after its start. The end is exclusive, "
                "so a flight of one day ends on the next day."
            ),
        )
    return start, end


def _bound(column: Column | None, rows: int, open_value: float) -> np.ndarray:
    if column is None:
        return np.full(rows, open_value)
    seconds = read_times(column)
    serial = (seconds >= _SERIAL_DAYS[0]) & (seconds <= _SERIAL_DAYS[1])
    if serial.sum() == np.isfinite(seconds).sum():
        column.refuse(
            serial,
            lambda row: (
                f"{seconds[row]:g} looks like a spreadsheet's count of days, and as Unix seconds it falls in 1970. "
                "Format the column as dates such as 2026-03-01."
            ),
        )
    return np.where(np.isnan(seconds), open_value, seconds)
