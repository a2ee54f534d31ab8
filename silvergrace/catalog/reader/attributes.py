"""Columns of attributes. The work on text is done for each distinct value, and not for each row."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.reader.cells import (
    INTEGER,
    TEXT,
    all_match,
    as_keys,
    flags,
    is_list,
    nulled,
    offsets_from,
    offsets_of,
    rows_of,
    trimmed,
    without_nan,
)
from silvergrace.catalog.reader.declared import check_type, note_lost_spelling
from silvergrace.catalog.reader.ids import as_ids, without_points
from silvergrace.catalog.reader.letter_case import warn_of_case
from silvergrace.catalog.reader.lists import advice_on, are_joined_numbers, find_joined, read_lists
from silvergrace.catalog.reader.spreadsheets import infer_type, missing_marks
from silvergrace.catalog.reader.table import Column
from silvergrace.limits import MAX_ACCENTS
from silvergrace.rules.kinds import has_spellings, is_text

_UNUSABLE = "cannot be an attribute."
_TYPED_KEY = rf"{INTEGER}(\.\d*[1-9])?|true|false"


def read_attribute(name: str, column: Column, kind: str = "") -> Attribute:
    """Reads a column of values or of lists as canonical keys, and holds it to the type `kind`, if it has one.

    `name` is empty for a column of labels.
    """
    attribute = _read_keys(name, column, kind)
    check_type(column, attribute, kind)
    return attribute


def _read_keys(name: str, column: Column, kind: str) -> Attribute:
    column = column.verbatim() if name in OWNERS else column
    cells = without_nan(column.read())
    if name in OWNERS and not is_list(cells):
        cells = as_ids(column, cells)
        cells = without_points(cells) if column.sheet.delimiter else cells

    def note(offsets: np.ndarray, bad: np.ndarray, problem: str, advice: str) -> None:
        if bad.any():
            column.note_cells(rows_of(offsets, bad), cells, problem, advice)

    try:
        written = _encode(column, cells, note)
        if written.values.type != TEXT:
            return _with_values(written, as_keys(written.values))
        is_inferred = column.sheet.delimiter and name not in OWNERS and column.mark != "" and not is_text(kind)
        if is_inferred and len(marks := missing_marks(written.values)):
            written = _encode(column, nulled(cells, pc.is_in(cells, marks)), note)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise column.error(f"{cells.type} cannot be an attribute. Write it as text, or leave it out.") from None
    attribute = _read_text(name, column, written, note, kind)
    if not has_spellings(kind):
        warn_of_case(column, attribute)
    return attribute


Note = Callable[[np.ndarray, np.ndarray, str, str], None]  # the offsets, the elements at fault, the problem, the advice


def _encode(column: Column, cells: pa.Array, note: Note) -> Attribute:
    """The cells dictionary-encoded, with their values as they are written, of any type."""
    present = flags(cells.is_valid())
    offsets = offsets_of(cells) if is_list(cells) else offsets_from(present)
    flat = column.plain(cells.flatten()) if is_list(cells) else cells.drop_null()
    if flat.null_count:
        note(offsets, flags(flat.is_null()), _UNUSABLE, "Take the null out of the list.")
    if pa.types.is_floating(flat.type) and (endless := pc.invert(pc.is_finite(flat))).true_count:
        note(offsets, flags(endless), _UNUSABLE, "Numbers must be finite; leave the cell empty if it is unknown.")
        flat = nulled(flat, endless)
    if pa.types.is_nested(flat.type):
        advice = "Give text, a number, a boolean or a flat list of them, or leave the column out."
        note(offsets, flags(flat.is_valid()), _UNUSABLE, advice)
        flat = pa.nulls(len(flat), TEXT)
    if flat.null_count:  # they have been noted, and the attribute will not be used
        flat = pa.repeat(pa.scalar("0", TEXT), len(flat))
    written = flat.dictionary_encode()
    if cells.type == TEXT and pc.utf8_is_space(written.dictionary).true_count:
        return _encode(column, nulled(cells, pc.utf8_is_space(cells)), note)
    return Attribute(written.dictionary, written.indices.to_numpy().copy(), offsets, present)


def _read_text(name: str, column: Column, written: Attribute, note: Note, kind: str) -> Attribute:
    sheet, mark = column.sheet, column.mark

    def typed(text: pa.Array) -> pa.Array:
        if not sheet.delimiter or name in OWNERS or not len(text) or is_text(kind):
            return text
        if not kind:
            note_lost_spelling(name, column, text)
        if name and sheet.delimiter != ";" and are_joined_numbers(text):
            return text
        return infer_type(column, text, declared=bool(kind) or not name)

    def note_values(among: Attribute, bad: np.ndarray, problem: str, advice: str) -> None:
        if bad.any():
            note(among.offsets, bad[among.codes], problem, advice)

    values = trimmed(written.values)
    if mark != "":
        values, bad = read_lists(values, mark, bool(sheet.delimiter), typed)
        advice = 'Write it as ["a", "b"]. If it is text, set its column to "" under [columns.lists] in the config.'
        note_values(written, bad, "is not a flat JSON array of text and finite numbers.", advice)
    # Delimited text, an array that is spelt out and a column of mixed types leave the type to their values.
    is_typed = mark == "" if sheet.delimiter else not is_list(values) and column.position not in sheet.fractions
    if is_list(values):
        flat = values.flatten()
        places = pa.LargeListArray.from_arrays(offsets_of(values), np.arange(len(flat), dtype=np.int32))
        lists = places.take(written.codes)
        written = Attribute(flat[:0], lists.flatten().to_numpy(), offsets_of(lists)[written.offsets], written.present)
        values = flat
    if pc.string_is_ascii(values).false_count:
        if sheet.is_upsert:  # normalising a long run of accents takes long, and a host must not wait for that
            runs = pc.match_substring_regex(values, rf"\pM{{{MAX_ACCENTS + 1}}}")
            advice = f"It has more than {MAX_ACCENTS} accents in a row. Remove them."
            note_values(written, flags(runs), _UNUSABLE, advice)
            values = nulled(values, runs).fill_null("")
        values = as_keys(values)
    attribute = _with_values(written, values)
    if name and mark is None and (found := find_joined(attribute.values))[0]:
        joined = np.zeros(len(attribute.values), bool)
        joined[found[1]] = True
        problem = "looks like a list, as it joins values that also stand alone in this column."
        note_values(attribute, joined, problem, advice_on(name, found[0], sheet.is_upsert))
    keys = attribute.values
    return dataclasses.replace(attribute, is_text=len(keys) > 0 and (is_typed or not all_match(keys, _TYPED_KEY)))


def _with_values(written: Attribute, values: pa.Array) -> Attribute:
    """The attribute with `values` in place of its own, one for one. Two of them may give one key."""
    if values.equals(written.values):
        return written
    keys = values.dictionary_encode()
    return Attribute(keys.dictionary, keys.indices.to_numpy()[written.codes], written.offsets, written.present)
