"""Columns of attributes, as the keys that rules compare.

Delimited text has no types, so they are inferred for a column as a whole, the way its Parquet twin would hold it: all
numbers (`19.90` is 19.9), all booleans (`TRUE` is true), or else text (`007` makes a column text, and stays `007`).
Text is rewritten for each distinct value and not for each row.
"""

import json
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.errors import InputError
from silvergrace.items.names import OWNERS
from silvergrace.items.records import Attribute
from silvergrace.messages import shown
from silvergrace.publish.tables.ids import as_ids
from silvergrace.publish.tables.objects import from_objects, uniform_json
from silvergrace.publish.tables.spreadsheets import refuse_thousands_points, warn_of_numbers_as_text
from silvergrace.publish.tables.table import TEXT, Column, all_match, flags, is_list, matches, replaced
from silvergrace.rules.spelling import spell

_NUMBER = r"-?((0|[1-9]\d{0,99})(\.\d+)?|\.\d+)([eE]([-+]?\d\d?|-\d{3}))?"
_DECIMAL_COMMA = r"-?(0|[1-9]\d*)(,\d+)?([eE][-+]\d\d?)?"


def read_attribute(name: str, column: Column) -> Attribute:
    cells = column.read()
    if name in OWNERS and not is_list(cells) and not _arrays(column, cells).true_count:
        cells = as_ids(column, cells)
    elif column.sheet.delimiter:
        cells = _infer(column, cells)
    elif pa.types.is_floating(cells.type):  # NaN is how pandas writes null
        cells = pc.if_else(pc.is_nan(cells), pa.scalar(None, cells.type), cells)

    present = flags(cells.is_valid())
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy() if is_list(cells) else present
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    flat = column.plain(cells.flatten()) if is_list(cells) else cells.drop_null()

    def refuse(bad: pa.Array, advice: str) -> None:
        rows = np.zeros(len(cells), bool)
        rows[np.searchsorted(offsets, np.flatnonzero(flags(bad)), side="right") - 1] = True
        column.refuse(rows, lambda row: f"{shown(cells[row].as_py())} cannot be an attribute. {advice}")

    refuse(flat.is_null(), "Take the null out of the list.")
    if pa.types.is_floating(flat.type):
        refuse(pc.invert(pc.is_finite(flat)), "Numbers must be finite; leave the cell empty if it is unknown.")
    if pa.types.is_nested(flat.type):
        refuse(flat.is_valid(), "Give text, a number, a boolean or a flat list of them, or leave the column out.")
        flat = pa.array([], TEXT)
    try:
        written = flat.dictionary_encode()
        keys = _keys(written.dictionary).dictionary_encode()  # two spellings may give one key
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise column.error(f"{flat.type} cannot be an attribute. Write it as text, or leave it out.") from None
    return Attribute(keys.dictionary, keys.indices.take(written.indices).to_numpy().copy(), offsets, present)


def _keys(values: pa.Array) -> pa.LargeStringArray:
    """What `spell` gives for each value. Arrow does the usual ones."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return _plain_numbers(values.cast(TEXT), shortest=pa.types.is_floating(values.type))
    text = values.cast(TEXT)
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(text, r"\.0+($|[Z+-])", r"\1")  # the same text whatever its unit
    # Text made only of characters below the combining accents is in NFC already.
    accented = pc.match_substring_regex(text, r"[^\x00-\x{2ff}]")
    return replaced(text, accented, lambda some: [spell(value) for value in some.to_pylist()])


def _plain_numbers(text: pa.Array, shortest: bool = False) -> pa.LargeStringArray:
    """Integers keep every digit, and the rest are read as float64. `shortest` says that Arrow printed them."""
    if not shortest:
        text = pc.replace_substring_regex(text, r"\.0+$", "")
        text = replaced(text, pc.invert(matches(text, r"-?\d+")), _through_float)
    text = replaced(text, pc.match_substring(text, "e"), lambda some: [spell(float(one)) for one in some.to_pylist()])
    return pc.if_else(pc.equal(text, "-0"), pa.scalar("0", TEXT), text)


def _through_float(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^-?$", "0").cast(pa.float64()).cast(TEXT)  # ".0" has lost all its digits


def _arrays(column: Column, cells: pa.Array) -> pa.Array:
    """Which cells are written as JSON arrays. Text such as `[Sale] shoes` or `[none]` is not."""
    if not column.sheet.delimiter:
        return pa.array([], pa.bool_())
    return matches(cells, r"\[\s*([\x22'\x{201c}\x{2018}].*|(([-\d\[{]|true|false|null).*)?\])").fill_null(False)


def _infer(column: Column, cells: pa.Array) -> pa.Array:
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary

    def locate(index: int) -> str:
        return column.locate(pc.index(encoded.indices, index).as_py())

    arrays = _arrays(column, distinct)
    if not arrays.true_count:
        return _infer_scalars(column, distinct).take(encoded.indices)
    listed, single = np.flatnonzero(flags(arrays)), np.flatnonzero(~flags(arrays))
    lists = _parse_arrays(distinct.take(listed), lambda index: locate(int(listed[index])))
    scalars = pa.LargeListArray.from_arrays(np.arange(len(single) + 1), _infer_scalars(column, distinct.take(single)))
    order = pa.array(np.argsort(np.concatenate([listed, single])))
    return pa.concat_arrays([lists, scalars]).take(order.take(encoded.indices))


def _infer_scalars(column: Column, text: pa.Array) -> pa.Array:
    if all_match(text, "(?i:true|false)"):
        return pc.ascii_lower(text)
    refuse_thousands_points(column, text)
    if all_match(text, _NUMBER):
        return _plain_numbers(text)
    # Semicolons are what a spreadsheet saves where the comma is the decimal mark. Elsewhere 1,234 may be thousands.
    if all_match(text, _DECIMAL_COMMA) and (
        column.sheet.delimiter == ";" or matches(text, r"-?0,\d+|.*,(\d\d?|\d{4,})").true_count
    ):
        return _plain_numbers(pc.replace_substring(text, ",", "."))
    warn_of_numbers_as_text(column, text)
    return text


def _parse_arrays(text: pa.Array, locate: Callable[[int], str]) -> pa.LargeListArray:
    """JSON arrays as lists of keys."""
    whole = pa.LargeListArray.from_arrays([0, len(text)], text)
    joined = pc.binary_join(whole, pa.scalar('}\n{"cell":', TEXT))[0].as_buffer().to_pybytes()
    table = uniform_json(b'{"cell":' + joined + b"}\n", len(text))
    if table is not None and table.num_columns == 1:
        lists = table.column(0).combine_chunks()
    else:
        lists = from_objects([_parse_array(cell, index, locate) for index, cell in enumerate(text.to_pylist())], locate)
    flat = lists.flatten()
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(lists).to_numpy(), dtype=np.int64)])
    if len(flat) and pa.types.is_nested(flat.type):
        index = int(np.argmax(offsets[1:] > 0))
        raise InputError(f"{locate(index)}: {shown(text[index].as_py())} is nested. Give a flat list of values.")
    if pa.types.is_floating(flat.type):  # as a null, it is refused with its row
        flat = pc.if_else(pc.is_finite(flat), flat, pa.scalar(None, flat.type))
    return pa.LargeListArray.from_arrays(offsets, _keys(flat))


def _parse_array(cell: str, index: int, locate: Callable[[int], str]) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        if not cell[1:].lstrip().startswith(tuple("\"'\u201c\u2018")):
            return [cell]  # text in brackets, such as [2-pack]
        raise InputError(f'{locate(index)}: {shown(cell)} is not a JSON array. Write it as ["a", "b"].') from None
