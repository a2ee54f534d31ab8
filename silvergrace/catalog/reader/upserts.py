"""An upsert's rows, read by the same readers as a table's. A row says nothing of the columns that it leaves out."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from silvergrace.catalog.column_names import CONTENT_COLUMNS, OWNERS, column_name
from silvergrace.catalog.feed import Feed
from silvergrace.catalog.reader.feeds import read_feed
from silvergrace.catalog.reader.items import read_columns, read_content
from silvergrace.catalog.reader.objects import sheet_in_memory, sheet_of_objects
from silvergrace.catalog.reader.table import Column, Sheet, find_columns, folded_names, place_among, sheet_of
from silvergrace.catalog.rows import CONTENT, PRESENCE, ItemContent, Row, contents_of, values_of
from silvergrace.catalog.settings import Columns
from silvergrace.errors import InputError
from silvergrace.request.values import read_id, read_text
from silvergrace.text.messages import shown

_NAME = "items"


def read_upserts(items: Any, settings: Columns, known: Collection[str] = ()) -> list[Row]:
    """Reads dicts, an Arrow table or a DataFrame. The catalog has the attributes `known`, so none is a near miss."""
    return _read_rows(*_find_columns(items, settings), settings, known)


def read_feed_or_rows(items: Any, settings: Columns, known: Collection[str]) -> Feed | list[Row]:
    """As `read_upserts`, but it gives a feed as one."""
    table, given = _find_columns(items, settings)
    is_even = bool(table) and all(name in row for row in given or () for name in table)
    return (read_feed(table, _numeric(known, settings)) if is_even else None) or _read_rows(
        table, given, settings, known
    )


def _read_rows(
    table: dict[str, Column], given: list[Collection[str]] | None, settings: Columns, known: Collection[str]
) -> list[Row]:
    if not table:
        return []
    sheet = table["item_id"].sheet
    contents = _read_contents({name: table.pop(name) for name in CONTENT_COLUMNS if name in table}, sheet)
    checked = read_columns(table, settings, known=[*known, *folded_names(settings.items)])
    columns = table.keys() - {CONTENT, PRESENCE}
    rows = zip(checked.ids.to_pylist(), values_of(checked, np.arange(sheet.rows)), given or [columns] * sheet.rows)
    return [
        Row(item_id, {name: value for name, value in values.items() if name in sent and name in columns}, content)
        for (item_id, values, sent), content in zip(rows, contents)
    ]


def read_as_feed(items: pa.Table, settings: Columns, known: Collection[str]) -> Feed | None:
    """The table as a feed, or None if it is not one."""
    table, _ = _find_columns(items, settings)
    return read_feed(table, _numeric(known, settings)) if table else None


def _numeric(known: Collection[str], settings: Columns) -> list[str]:
    """The attributes that a feed may have."""
    return [name for name in known if settings.types().get(name, "number") == "number"]


def _find_columns(items: Any, settings: Columns) -> tuple[dict[str, Column], list[Collection[str]] | None]:
    """The columns by our names, of which there are none without a row, and each row's own where they may differ."""
    renames = folded_names(settings.items)
    given: list[Collection[str]] | None = None
    if (sheet := sheet_in_memory(items, _NAME, _place)) is None:
        named = _by_our_names(items, {theirs: name for name, theirs in renames.items()})
        sheet, given, renames = sheet_of_objects(named, _NAME, _place), list(named), {}
    if not sheet.rows:
        return {}, None
    headers = set(map(column_name, sheet.headers))
    sheet = dataclasses.replace(sheet, is_upsert=True)
    renames = {name: one for name, one in renames.items() if one in headers}
    return find_columns(sheet, "items", ["item_id"], renames, settings.marks(settings.items)), given


def _place(row: int) -> str:
    return f"{_NAME}[{row}]"


def _by_our_names(items: Any, ours: Mapping[str, str]) -> list[dict[str, Any]]:
    """The rows with our names for their columns, which each may write differently."""
    if isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable):
        raise InputError(f'items: expected a list of rows such as [{{"item_id": "sku-4"}}], not {shown(items)}.')

    @lru_cache(1024)
    def names_of(headers: tuple[Any, ...]) -> list[str]:
        for header in headers:
            if not isinstance(header, str) or not header.strip():
                raise InputError(f"a column's name must be text, not {shown(header)}.")
        names = [ours.get(name := column_name(read_text(header, shown(header))), name) for header in headers]
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(f"field {shown(name)} is given twice, as names ignore case and spaces. Keep one.")
        return names

    rows = []
    for index, item in enumerate(items):
        try:
            if not isinstance(item, Mapping):
                raise InputError(f'expected an object such as {{"item_id": "sku-4"}}, not {shown(item)}.')
            rows.append(row := {"item_id": None} | dict(zip(names_of(tuple(item)), item.values())))
            for name in ("item_id", *OWNERS):  # among text, Arrow's column would take 1.5 or True for text too
                if isinstance(cell := row.get(name), bool) or (isinstance(cell, float | np.floating) and cell == cell):
                    read_id(cell, name)
        except InputError as error:
            raise InputError(f"{_place(index)}, {error}") from None
    return rows


def _read_contents(columns: dict[str, Column], sheet: Sheet) -> list[ItemContent | None]:
    """Each row's content. A table has an embedding or a SID in all rows or none, so like rows are read together."""
    contents: list[ItemContent | None] = [None] * sheet.rows
    cells = {name: column.read() for name, column in columns.items()}
    nulls_of = [one.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).tolist() for one in cells.values()]
    alike = defaultdict(list)
    for row, nulls in enumerate(zip(*nulls_of)):
        alike[nulls].append(row)
    for nulls, rows in alike.items():
        if names := [name for name, null in zip(cells, nulls) if not null]:
            table = pa.table([cells[name].take(rows) for name in names], [columns[name].header for name in names])
            part = sheet_of(table, _NAME, place_among(_place, rows))
            found = {name: Column(part, position, columns[name].mark) for position, name in enumerate(names)}
            content = read_content(found, lambda _: "the item", part)
            part.raise_problems()
            for row, one in zip(rows, contents_of(content, np.arange(len(rows)))):
                contents[row] = one
    return contents
