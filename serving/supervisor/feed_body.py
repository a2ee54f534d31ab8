"""Reads the body of a feed with Arrow, which makes no object for a row and leaves the GIL free."""

import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from silvergrace.catalog.column_names import column_name
from silvergrace.catalog.feed import Feed
from silvergrace.catalog.reader.table import folded_names
from silvergrace.catalog.reader.upserts import read_as_feed
from silvergrace.catalog.settings import Columns
from silvergrace.errors import InputError
from silvergrace.text.json_lines import decode_object

_FIRST_ROW = re.compile(rb'\s*\{(?:\s*"create"\s*:\s*\w+\s*,)?\s*"items"\s*:\s*\[\s*(\{[^\[{}]{1,100000}\})')
_END = re.compile(rb'\}\s*\]\s*(?:,\s*"create"\s*:\s*\w+\s*)?\}\s*')
_LONG_INTEGER = re.compile(rb":\s*-?\d{16,}\s*[,}]")


def parse_feed(text: bytes, settings: Columns, known: list[str]) -> tuple[Feed, bool] | None:
    """The feed and the field `create`. Any other body, or a bad one, gives None and is left to the reader of rows."""
    last = text.rfind(b"}", 0, text.rfind(b"]"))
    if not (first := _FIRST_ROW.match(text)) or not _END.fullmatch(text, last):
        return None
    try:
        create = decode_object(text[: first.start(1)] + text[last + 1 :]).get("create", True)
        schema = _schema(decode_object(first[1]), settings, known)
        table = None if schema is None else _read_rows(text[first.start(1) : last + 1], schema)
        feed = None if table is None else read_as_feed(table, settings, known)
    except (pa.ArrowException, UnicodeError, InputError):
        return None
    return (feed, create) if feed and isinstance(create, bool) else None


def _schema(row: dict[str, object], settings: Columns, known: list[str]) -> pa.Schema | None:
    """The types of a feed that begins with this row, or None if it has a column that no feed has."""
    renames = folded_names(settings.items)
    key = renames.get("item_id", "item_id")
    if not {*map(column_name, row)} <= {key, *(renames.get(name, name) for name in known)}:
        return None
    numbers = {name: pa.int64() if column_name(name) == key else pa.float64() for name in row}
    return pa.schema({name: pa.string() if isinstance(cell, str) else numbers[name] for name, cell in row.items()})


def _read_rows(text: bytes, schema: pa.Schema) -> pa.Table | None:
    """Reads objects with commas between them, or gives None where Arrow would lose something.

    It takes no long document, so each row becomes one. That is sound if the only braces are those of the rows.
    """
    rows, colons = text.count(b"{"), text.count(b":")
    if text.count(b"}") != rows or text.count(b"},") != rows - 1 or colons < rows * len(schema):
        return None
    table = pyarrow.json.read_json(
        pa.BufferReader(text.replace(b"},", b"}\n")),
        pyarrow.json.ReadOptions(use_threads=False),
        pyarrow.json.ParseOptions(schema, newlines_in_values=b"\n" in text, unexpected_field_behavior="error"),
    )
    table.validate(full=True)
    colons -= rows * "".join(schema.names).count(":")
    for column in table.columns:
        if column.type == pa.string():
            colons -= pc.sum(pc.count_substring(column, ":")).as_py() or 0
        elif column.type == pa.float64():  # for which it may take NaN, and rounds a long integer
            is_large = (pc.max(pc.abs(column)).as_py() or 0) >= 2**53
            if pc.any(pc.is_nan(column)).as_py() or (is_large and _LONG_INTEGER.search(text)):
                return None
    return table if (table.num_rows, colons) == (rows, rows * len(schema)) else None  # or a row left a field out
