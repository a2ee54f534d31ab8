"""A table's cells as the values of requests. It converts a column at a time, and leaves every check to the parser."""

import dataclasses
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import TEXT, as_keys, flags, is_list, offsets_of, without_nan
from silvergrace.catalog.reader.table import Column
from silvergrace.errors import InputError
from silvergrace.request.parsing import Request
from silvergrace.text.json_lines import decode_value

USER_PREFIX = "user."  # of a column that is one attribute of the user

_TEXT_FIELDS = {field.name for field in dataclasses.fields(Request) if field.type in (str, str | None)} | {
    "time",
    "error",
}
_ID_LISTS = {field.name for field in dataclasses.fields(Request) if field.type in (list[str], list[str] | None)}


def field_values(name: str, column: Column) -> list[Any]:
    """Each row's value for a field, None where it has none, or the InputError of a cell that cannot be read."""
    cells = without_nan(column.read())
    if name == "time" and pa.types.is_timestamp(cells.type):
        return cells.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False).tolist()
    if name == "vector" and is_list(cells) and pa.types.is_floating(cells.type.value_type):
        return _lists(cells, cells.flatten().to_numpy(zero_copy_only=False))
    if name in _ID_LISTS and is_list(cells) and pa.types.is_integer(cells.type.value_type):
        return _lists(cells, _values(column, cells.flatten().cast(TEXT)))
    values = _values(column, cells)
    if cells.type != TEXT or name in _TEXT_FIELDS:
        return values
    if name.startswith(USER_PREFIX):
        arrays = pc.unique(cells.filter(pc.starts_with(pc.utf8_ltrim_whitespace(cells), "["))).to_pylist()
        decoded = {text: _decode_list(text) for text in arrays}
    else:
        decoded = {text: _decode(name, text) for text in set(values) if text is not None}
    return list(map(decoded.get, values, values)) if decoded else values


def _decode_list(text: str) -> Any:
    """An attribute's JSON array, as warehouses export lists. Other text, such as `[Sale]`, stays as it is."""
    try:
        return decode_value(text, "")
    except InputError:
        return text


def _decode(name: str, text: str) -> Any:
    if (word := text.strip().lower()) in ("true", "false", ""):  # as pandas and spreadsheets spell them too
        return word == "true" if word else None
    try:
        return decode_value(text, "Write the cell as JSON, with double quotes, or give the column a type.")
    except InputError as error:
        return InputError(f"field {name}: {error}")


def _values(column: Column, cells: pa.Array) -> list[Any]:
    """The cells in JSON's types. This is several times faster than `to_pylist`."""
    cells = column.plain(cells)
    kind = cells.type
    if pa.types.is_map(kind):
        pairs = cells.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        keys, items = (_values(column, part) for part in pairs.flatten().flatten()) if len(pairs) else ([], [])
        return [None if entries is None else _distinct(entries) for entries in _lists(pairs, list(zip(keys, items)))]
    if is_list(cells):
        return _lists(cells, _values(column, cells.flatten()))
    if pa.types.is_struct(kind):
        names, parts = [field.name for field in kind], [_values(column, without_nan(one)) for one in cells.flatten()]
        return _with_nulls(cells, [dict(zip(names, row)) for row in zip(*parts)] or [{}] * len(cells))
    if pa.types.is_decimal(kind):
        return [None if one is None else _number(one) for one in cells.to_pylist()]
    if pa.types.is_temporal(kind) and not pa.types.is_duration(kind):
        cells = as_keys(cells)  # as in the users table
    elif kind == pa.float32():  # 19.9 must stay 19.9, and not widen to 19.899999618530273
        cells = cells.cast(TEXT).cast(pa.float64())
    if cells.type == TEXT or not cells.null_count:
        return cells.to_numpy(zero_copy_only=False).tolist()
    return cells.to_pylist()


def _number(decimal: Decimal) -> int | float:
    return int(decimal) if decimal == decimal.to_integral_value() else float(decimal)


def _distinct(entries: list[tuple[Any, Any]]) -> Any:
    found = {key: None if value != value else value for key, value in entries if not isinstance(key, list | dict)}
    return found if len(found) == len(entries) else entries  # which the parser refuses


def _lists(cells: pa.Array, flat: Sequence[Any] | np.ndarray) -> list[Any]:
    return _with_nulls(cells, [flat[start:end] for start, end in pairwise(offsets_of(cells).tolist())])


def _with_nulls(cells: pa.Array, values: list[Any]) -> list[Any]:
    for row in np.flatnonzero(flags(pc.is_null(cells))).tolist():
        values[row] = None
    return values
