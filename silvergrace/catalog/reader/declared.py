"""Holds a column to its declared type. A request with a value of another is refused, so a table's must be too."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.reader.cells import DECIMAL, TEXT, all_match, flags, is_list, matches, offsets_of, rows_of
from silvergrace.catalog.reader.table import Column
from silvergrace.rules.spelling import names_an_amount
from silvergrace.rules.versions import names_a_version, version_key
from silvergrace.text.messages import shown

_KEYS = {"number": DECIMAL, "boolean": "true|false"}  # any key is text
_LOST = r"\s*\d+\.\d*[1-9]0+\s*"  # such as 4.10, which as a number is another version


def check_type(column: Column, attribute: Attribute, kind: str) -> None:
    if kind == "version":
        fits = np.array([version_key(value) != "" for value in attribute.values.to_pylist()], bool)
        _note_fractions(column)
    elif kind in _KEYS:
        fits = flags(matches(attribute.values, _KEYS[kind]))
    else:
        return
    wrong = ~fits[attribute.codes]

    def problem(row: int) -> str:
        start = attribute.offsets[row]
        value = attribute.values[attribute.codes[start + np.argmax(wrong[start:])]].as_py()
        return f"{shown(value)} is not a {kind}, as the config declares."

    column.note(rows_of(attribute.offsets, wrong), problem, "Correct it, or leave it empty.")


def _note_fractions(column: Column) -> None:
    """Refuses versions that the table holds as numbers with a fraction, since 4.1 may have been 4.10."""
    cells = column.read()
    flat = cells.flatten() if is_list(cells) else cells
    if pa.types.is_floating(flat.type) or pa.types.is_decimal(flat.type):
        bad = np.nan_to_num(flat.cast(pa.float64()).to_numpy(zero_copy_only=False)) % 1 != 0
        bad = rows_of(offsets_of(cells), bad) if is_list(cells) else bad
    else:
        bad = column.sheet.fractions.get(column.position, np.zeros(len(cells), bool))
        if cells.type == TEXT:  # a JSON array, in which such a number has no quotes
            bad = bad | flags(matches(cells, r"\s*\[(.*,)?\s*\d+\.\d*[1-9]\d*\s*(,.*)?\]\s*"))
    column.note_cells(
        bad, cells, "is a version as a number, in which 4.10 is 4.1.", 'Write it as text, such as "4.10".'
    )


def note_lost_spelling(name: str, column: Column, values: pa.Array) -> None:
    """Refuses 4.10 in an undeclared column of delimited text, such as `app_version`, that would be read as numbers."""
    if not name or names_an_amount(name):
        return
    is_lost = matches(values, _LOST).true_count if names_a_version(name) else _counts_past_nine(values)
    if is_lost and all_match(values, DECIMAL):
        advice = f'Declare {name} a "version", or else a "number", under [user_attributes] or [item_attributes].'
        cells = column.read()
        lost = pc.match_substring_regex(cells, r"\d\.\d*[1-9]0+\b")
        column.note_cells(lost, cells, "would be read as a number, and lose its last 0.", advice)


def _counts_past_nine(values: pa.Array) -> bool:
    """Whether there is a value such as 4.10 beside one such as 4.9. Amounts would have 4.90, or else 4.1."""
    tens = pc.utf8_slice_codeunits(values.filter(pc.ends_with(values, ".10")), 0, -2)
    if not len(tens):
        return False
    ones = pc.utf8_slice_codeunits(values.filter(matches(values, r"\d+\.[1-9]")), 0, -1)
    return pc.is_in(tens, ones).true_count > 0
