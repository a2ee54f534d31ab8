"""Tables whose cells carry their own types: JSON Lines and DataFrames. One column may mix several."""

import dataclasses
import io
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from silvergrace.catalog.reader.cells import TEXT, as_keys, is_list
from silvergrace.catalog.reader.table import BATCH_ROWS, ROW_BYTES, Column, Sheet, place_among, sheet_of
from silvergrace.errors import InputError
from silvergrace.rules.canonical import canonicalize
from silvergrace.text.json_lines import decode_object
from silvergrace.text.messages import shown

_LISTS = (list, np.ndarray)
_JSON = {str, int, float, bool, list, dict}


def read_json_lines(data: bytes, name: str, place: Callable[[int], str]) -> Sheet:
    """Reads JSON Lines. `data` is UTF-8, and `place` names its lines from 0."""
    lines = pc.split_pattern(pa.array([data], pa.large_binary()), b"\n").flatten()
    numbers = np.flatnonzero(pc.match_substring_regex(lines, r"\S").to_numpy(zero_copy_only=False))
    del lines
    table = uniform_json(data, len(numbers))
    if table is not None:
        return sheet_of(table, name, place_among(place, numbers))
    rows, faults = [], {}
    for index, line in enumerate(filter(bytes.strip, data.split(b"\n"))):
        try:
            rows.append(decode_object(line))
        except InputError as error:
            faults[index] = str(error)
    sheet = sheet_of_objects(rows, name, place_among(place, np.delete(numbers, list(faults))))
    sheet.problems.note_messages(place_among(place, numbers), "", faults.items())
    return sheet


def sheet_of_objects(rows: list[dict[str, Any]], name: str, place: Callable[[int], str]) -> Sheet:
    """Dicts as a Sheet. A column that a row lacks is null in it."""
    headers = list({header: None for row in rows for header in row})
    return _sheet(name, headers, len(rows), lambda position: [row.get(headers[position]) for row in rows], place)


def sheet_in_memory(source: Any, name: str, place: Callable[[int], str]) -> Sheet | None:
    """A DataFrame or an Arrow table as a Sheet, and None for anything else."""
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _read_frame(source, name, place)
    if hasattr(source, "__arrow_c_stream__"):  # also record batches, Polars and DuckDB
        return sheet_of(source if isinstance(source, pa.Table) else pa.table(source), name, place)
    return None


def _read_frame(frame: Any, name: str, place: Callable[[int], str]) -> Sheet:
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index()

    def cells(position: int) -> pa.ChunkedArray | list[Any]:
        series = frame.iloc[:, position]
        if series.dtype != object:
            try:
                return pa.table([pa.array(series, from_pandas=True)], ["cells"]).column(0)
            except pa.ArrowException:  # such as categories of several types
                series = series.astype(object)
        return series.where(series.notna(), None).tolist()

    headers = [str(header) for header in frame.columns]
    return _sheet(name, headers, len(frame), cells, place)


def uniform_json(data: bytes, rows: int) -> pa.Table | None:
    """Arrow's own, fast reading of JSON Lines; None where a column mixes types or that reading would lose digits."""
    options = pyarrow.json.ReadOptions(block_size=ROW_BYTES)
    try:
        table = pyarrow.json.read_json(io.BytesIO(data), options)
        # Arrow takes text that looks like a date for one, and forgets how it was written.
        dates = [field for field in table.schema if "timestamp" in str(field.type)]
        if dates:
            schema = pa.schema((field.name, pa.list_(TEXT) if field.type.num_fields else TEXT) for field in dates)
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(io.BytesIO(data), options, parsing).select(table.column_names)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    for column in table.columns:
        for chunk in column.chunks:
            cells = chunk.flatten() if is_list(chunk) else chunk
            if cells.type == pa.float64() and (pc.max(pc.abs(cells)).as_py() or 0) >= 2**53:
                return None
    return table if table.num_rows == rows else None


def from_objects(cells: list[Any]) -> tuple[pa.Array, np.ndarray]:
    """One Arrow column, and which cells could not be read and are null in it.

    Where types are mixed, each value becomes the text that rules take as equal to it.
    """
    unread = np.zeros(len(cells), bool)
    if not (kinds := set(map(type, cells)) - {type(None)}) <= _JSON:
        cells = list(map(_plain, cells))
        kinds = set(map(type, cells)) - {type(None)}
    listed = any(issubclass(kind, _LISTS) for kind in kinds)
    if any(issubclass(kind, datetime) for kind in kinds):  # Arrow would give them all the first one's zone
        kinds |= {object} if len({getattr(cell, "tzinfo", None) for cell in cells if cell is not None}) > 1 else set()
    if kinds == {list}:
        kinds = {type(value) for cell in cells if cell for value in cell}
    elif listed and (kinds != {np.ndarray} or len({cell.dtype for cell in cells if cell is not None}) > 1):
        kinds = {object}
    if object not in kinds and (len(kinds) <= 1 or kinds == {int, float}):
        try:
            return pa.table([pa.array(cells)], ["cells"]).column(0).combine_chunks(), unread
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass  # the loop below keeps every digit, and finds the row at fault

    keys: list[Any] = []
    for row, cell in enumerate(cells):
        try:
            if (
                cell is None
                or (isinstance(cell, float) and cell != cell)
                or (isinstance(cell, str) and not cell.strip())
            ):
                keys.append(None)
            elif listed:
                keys.append([_text(value) for value in (cell if isinstance(cell, _LISTS) else [cell])])
            else:
                keys.append(_text(cell))
        except (TypeError, ValueError):
            keys.append(None)
            unread[row] = True
    return pa.array(keys, pa.large_list(TEXT) if listed else TEXT), unread


def _plain(cell: Any) -> Any:
    """A cell of pandas, numpy or torch, or a collection, in a type that Arrow knows."""
    if hasattr(cell, "detach"):  # a tensor, perhaps on a GPU or in a type that numpy lacks
        cell = cell.detach().cpu()
        cell = np.asarray(cell.float() if cell.is_floating_point() and cell.element_size() < 4 else cell)
    if isinstance(cell, UUID):
        return str(cell)
    if isinstance(cell, np.ndarray) and not cell.ndim:
        cell = cell[()]
    if isinstance(cell, np.datetime64):  # one of whole days becomes a date
        cell = cell.astype("datetime64[D]" if np.datetime_data(cell.dtype)[0] == "D" else "datetime64[us]").item()
    # pandas' NaT is a date that differs from itself, and its NA cannot be compared at all.
    if type(cell).__name__ == "NAType" or (isinstance(cell, float | np.floating | date) and cell != cell):
        return None
    return list(cell) if isinstance(cell, tuple | set | frozenset) else cell


def _text(value: Any) -> str | None:
    """The key that the value would have in a column of its own type."""
    if isinstance(value, np.float32 | np.float16):  # 19.9 must not widen to 19.899999618530273
        value = float(str(np.float32(value)))
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str):
        return value and value.encode().decode()  # which refuses half a surrogate pair
    if isinstance(value, int | float):
        return canonicalize(value)
    if isinstance(value, date | time | Decimal):
        return as_keys(pa.array([value]))[0].as_py()
    raise TypeError


def _has_fraction(cell: Any) -> bool:
    values = cell if isinstance(cell, list | tuple | set | np.ndarray) else [cell]
    return any(isinstance(value, float | np.floating | Decimal) and float(value) % 1 > 0 for value in values)


def _sheet(name: str, headers: list[str], rows: int, cells: Callable[[int], Any], place: Callable[[int], str]) -> Sheet:
    """A Sheet that converts each column when it is read, so one that nothing reads cannot be refused."""

    @lru_cache(maxsize=None if rows <= BATCH_ROWS else 1)
    def column(position: int) -> Sheet:
        found = converted = cells(position)
        if isinstance(found, list):
            converted, unread = from_objects(found)
            advice = "Give text, a finite number, a boolean, or a flat list of them."
            Column(sheet, position).note(unread, lambda row: f"{shown(found[row])} cannot be read.", advice)
            if converted.type == TEXT and float in set(map(type, found)):
                sheet.rounded[position] = np.array([type(cell) is float and abs(cell) >= 2**53 for cell in found])
            if converted.type in (TEXT, pa.large_list(TEXT)) and set(map(type, found)) - {str, type(None)}:
                sheet.fractions[position] = np.array(list(map(_has_fraction, found)), bool)
        return sheet_of(pa.table([converted], ["cells"]), name)

    # The two share their notes. One would be in a cycle with `column`, which keeps the cells long after their use.
    sheet = Sheet(name, headers, rows, lambda position: iter(()), place)
    return dataclasses.replace(sheet, chunks=lambda position: column(position).chunks(0))
