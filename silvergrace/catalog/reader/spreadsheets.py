"""The cells of delimited text: the type of each column, and what a spreadsheet leaves that could be misread."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import DECIMAL, INTEGER, TEXT, all_match, matches, plain_numbers, trimmed
from silvergrace.catalog.reader.table import Column
from silvergrace.text.messages import shown

log = logging.getLogger("silvergrace")

_FORMATTED_NUMBER = (
    r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*([ \x{a0}]?[$€£¥%]|[ \x{a0}][A-Z]{3})"
    r"|-?\d[\d. \x{a0}\x{202f}]*(,\d+)+(\.\d+)?|-?\d\d?([ '\x{2019}]\d{3})+(\.\d+)?"
)
_TOTAL = r"(?i:(grand |sub-?)?totals?( général)?|sum(me)?|somme|gesamt(ergebnis)?|ergebnis):?"
_NUMBER = r"-?((0|[1-9]\d{0,99})(\.\d+)?|\.\d+)([eE]([-+]?\d\d?|-\d{3}))?"
_DECIMAL_COMMA = rf"{INTEGER}(,\d+)?([eE][-+]\d\d?)?"
# As a spreadsheet saves booleans in German, French, Spanish, Portuguese, Italian and Dutch: always in capitals.
_TRUE, _FALSE = "WAHR|VRAI|VERDADEI?RO|VERO|WAAR", "FALSCH|FAUX|FALSO|ONWAAR"
_BOOLEAN = f"(?i:true|false)|{_TRUE}|{_FALSE}"
# What R, pandas, spreadsheets and people write for a number that they lack.
_MISSING = r"(?i:n/?a|n\.a\.|nan|null|none|<na>)|#(N/?[AV]|[A-Z/0]+[!?])|[-.?\x{2013}\x{2014}]|--"
_RESPELT = r"-?\d*\.\d*0|-?\d+(\.\d+)?[eE][-+]\d+|TRUE|FALSE|True|False"  # as text, it does not equal its value
_ODD_NUMBER = rf"{_FORMATTED_NUMBER}|\x{{2212}}[\d.]+|\([\d.]+\)|[\d.]+-|\p{{Nd}}+"
# The mark of thousands, that of decimals, and a cell that proves them: 100,200,300 may be a list, and 612 345 a phone.
_GROUPINGS = [
    (",", ".", r".*,.*\..*|.*\.(\d\d?|\d{4,})|-?\d\d?(,\d{3}){2,}"),
    (r"[. \x{a0}\x{202f}]", ",", r".*[. ].*,.*|.*,(\d\d?|\d{4,})|.*[\x{a0}\x{202f}].*"),
]


def missing_marks(text: pa.Array) -> pa.Array:
    """Those of a column's distinct values that stand for no value, such as NA, if the rest are numbers or booleans."""
    plain = trimmed(text)
    if not all_match(plain, rf"{_MISSING}|{_BOOLEAN}|-?[\d.,\pZ]*\d([eE][-+]?\d+)?"):
        return text[:0]
    marks = matches(plain, _MISSING)
    return text.filter(marks) if marks.false_count else text[:0]


def infer_type(column: Column, text: pa.Array, declared: bool = False) -> pa.Array:
    """The column's distinct values `text` as keys of its type, which is inferred as its Parquet twin would hold it.

    It is all numbers (`19.90` is 19.9), all booleans (`TRUE` is true), or else text (`007` makes a column text).
    """
    if all_match(text, "(?i:true|false)"):
        return pc.ascii_lower(text)
    if all_match(text, f"{_TRUE}|{_FALSE}"):
        return matches(text, _TRUE).cast(TEXT)
    if (mark := column.sheet.thousands) and all_match(text, f"{INTEGER}|{grouped(f'[{mark}]')}"):
        return plain_numbers(pc.replace_substring(text, mark, ""))
    note_thousands_points(column, text)
    if all_match(text, _NUMBER):
        return plain_numbers(text)
    # Unless the file shows that its comma marks decimals, a cell of the column must: 1,234 may be thousands.
    shown_by_file = column.sheet.decimal_comma and column.sheet.delimiter != ","
    if all_match(text, _DECIMAL_COMMA) and (
        shown_by_file or matches(text, r"-?0,\d+|.*,(\d\d?|\d{4,})|-?\d{4,},.*").true_count
    ):
        return plain_numbers(pc.replace_substring(text, ",", "."))
    for thousands, decimal, proof in _GROUPINGS:
        if all_match(text, rf"({INTEGER}|{grouped(thousands)})([{decimal}]\d+)?") and matches(text, proof).true_count:
            return plain_numbers(pc.replace_substring(pc.replace_substring_regex(text, thousands, ""), decimal, "."))
    if all_match(text, f"{INTEGER}|{grouped(',')}"):
        _note_ambiguous_mark(column, ",")
    elif not declared:
        _note_numbers_as_text(column, text)
    return text


def grouped(mark: str) -> str:
    """The pattern of a whole number with the pattern `mark` between its thousands."""
    return rf"-?[1-9]\d{{0,2}}({mark}\d{{3}})+"


def note_thousands_points(column: Column, text: pa.Array) -> None:
    """Refuses 1.200 where the comma marks decimals, as it may be 1200. `text` is the cells, or the distinct ones."""
    if column.sheet.decimal_comma and all_match(text, r"-?\d+|" + grouped("[.]")):
        _note_ambiguous_mark(column, ".")


def _note_ambiguous_mark(column: Column, mark: str) -> None:
    cells = column.read()

    def problem(row: int) -> str:
        cell = cells[row].as_py()
        return f"the {mark!r} in {cell} may mark thousands or decimals. Write {cell.replace(mark, '')} for thousands."

    advice = "For decimals, give one cell a fourth decimal place. For text or a list, name it under [columns.lists]."
    column.note(matches(cells, grouped(f"[{mark}]")), problem, advice)


def _note_numbers_as_text(column: Column, distinct: pa.Array) -> None:
    """Refuses stray cells among numbers or booleans, where reading them all as text would change what a test says."""
    plain = matches(distinct, f"{DECIMAL}|{_NUMBER}|{_BOOLEAN}")
    if 2 * plain.true_count > len(distinct):
        strays = distinct.filter(pc.invert(plain))
        odd = strays if matches(distinct, _RESPELT).true_count else strays.filter(matches(strays, _ODD_NUMBER))
        if len(odd):
            column.note(
                np.ones(1, bool),
                lambda _: f"{shown(odd[0].as_py())} would make text of a column of numbers or booleans.",
                'Write it as one, or leave it empty. If the column is text, set it to "" under [columns.lists].',
                first=_first_row(column.read(), odd[0].as_py()),
            )
    elif len(odd := distinct.filter(matches(distinct, _FORMATTED_NUMBER))):
        log.warning(
            "%s: values such as %s are text, which has no order. For numbers, write them plainly, as in 1234.5.",
            *(column.locate(_first_row(column.read(), odd[0].as_py())), shown(odd[0].as_py())),
        )


def _first_row(cells: pa.Array, value: str) -> int:
    """The first row whose cell is `value`, or else has it as a piece."""
    row = pc.index(cells, value).as_py()
    return row if row >= 0 else max(pc.index(pc.match_substring(cells, value), True).as_py(), 0)


def note_total_row(key: Column, ids: pa.Array) -> None:
    """Refuses a last row of sums, which would be an ad with no targeting that everyone may be shown."""
    sheet, last = key.sheet, len(ids) - 1
    if not sheet.delimiter or not last or not all_match(ids[last:], _TOTAL):
        return
    others = (Column(sheet, position) for position in range(len(sheet.headers)) if position != key.position)
    cells = pa.concat_arrays([ids[:0], *(column.read()[last:] for column in others)])
    if all_match(cells, r"\PL*"):  # an item that is really called Total has words of its own, or no sums
        key.note(
            np.ones(1, bool),
            lambda _: f"{shown(ids[last].as_py())} looks like a row of sums.",
            "Remove it. If it is a real id, move it up a row.",
            first=last,
        )
