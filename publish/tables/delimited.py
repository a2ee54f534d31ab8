"""Delimited text, as spreadsheets save it. Every cell is read as text, so that `007` and `NA` stay what they are.

In a column that has only numbers such as `1,234`, the mark means thousands if another column shows it so. Failing that,
it means decimals if it is the file's decimal mark, which is the comma in a file with semicolons, or with tabs and other
decimal commas.
"""

import csv
import dataclasses
import re
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from silvergrace.catalog.reader.cells import TEXT, all_match, flags, matches
from silvergrace.catalog.reader.spreadsheets import grouped
from silvergrace.catalog.reader.table import ROW_BYTES, Sheet, place_among, row_namer, sheet_of
from silvergrace.errors import InputError

DELIMITERS = ",\t;|"
TITLE_ROWS = 30  # the header is looked for this far down
_NULLS = ["\\N", "NULL"]  # as databases export it, where it is not in quotes
_SAMPLE_ROWS = 1000  # in which the marks of decimals and thousands are looked for


def read_delimited(data: bytes, name: str, is_key: Callable[[str], bool]) -> Sheet:
    """Reads delimited UTF-8. The header is the first row with a cell that `is_key` accepts."""
    delimiter, headers, header_row, start = _find_header(data, is_key)
    # The numbers of the rows that have another count of cells than the header, by that count: 0 for a blank row.
    ragged: dict[int, array[int]] = defaultdict(partial(array, "q"))

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.actual_columns if row.text.replace(delimiter, "").strip() else 0].append(header_row + row.number)
        return "skip"

    names = [str(position) for position in range(len(headers))]
    body = pa.py_buffer(data if data.endswith((b"\n", b"\r")) else data + b"\n").slice(start)

    def parse(handler: Callable[[pyarrow.csv.InvalidRow], str], **conversion: Any) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body if body.size else b"\n"),
            # Arrow numbers a ragged row only when it reads on one thread.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=ROW_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=handler
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False, **conversion),
        )

    try:
        written = parse(on_ragged)
    except pa.ArrowInvalid as error:
        _check_quotes(body, delimiter, name, header_row)
        raise InputError(f"{name}: this cannot be read as delimited text ({error}).") from None
    broken = [pc.match_substring_regex(cells, r"[\r\n]") for cells in written.columns] if b'"' in data else []
    if b'"' in data and (any(ragged) or b'\\"' in data or any(pc.any(mask).as_py() for mask in broken)):
        _check_quotes(body, delimiter, name, header_row)

    table = verbatim = pa.table([pc.utf8_trim_whitespace(cells) for cells in written.columns], headers)
    nulls = {
        spelling
        for cells, tidy in zip(written.columns, verbatim.columns)
        for spelling in cells.filter(pc.is_in(tidy, pa.array(_NULLS, TEXT))).unique().to_pylist()
    }
    if nulls:  # only Arrow's parser knows which of them were in quotes
        known = parse(
            lambda _: "skip", null_values=list(nulls), strings_can_be_null=True, quoted_strings_can_be_null=False
        )
        table = pa.table([pc.utf8_trim_whitespace(cells) for cells in known.columns], headers)
    skipped = np.concatenate([np.zeros(0, np.int64), *ragged.values()])
    numbers = np.delete(np.arange(table.num_rows + len(skipped)), skipped - header_row - 1) + header_row + 1
    for position, mask in enumerate(broken):
        rows = np.flatnonzero(flags(mask.combine_chunks()))
        if (at := _swallowed(written.column(position).take(rows).to_pylist(), position, headers, delimiter)) >= 0:
            raise InputError(
                f'{name}, row {numbers[rows[at]]}, field {headers[position].strip()}: this cell opens a quote (") that '
                "only a later row closes, so the rows between would be lost. Put the cell in quotes and write its own "
                '" as "". If it really is one cell, take out its line breaks.'
            )
    filled = np.zeros(table.num_rows, bool)
    for cells in verbatim.columns:
        filled |= pc.binary_length(cells).to_numpy() > 0
    if not filled.all():
        table, numbers = table.filter(filled), numbers[filled]
        verbatim = verbatim.filter(filled) if nulls else table
    marks, ids = _marks(table, delimiter), sheet_of(verbatim, name).chunks if nulls else None
    place = place_among(row_namer(name, 0), numbers)
    sheet = dataclasses.replace(sheet_of(table, name, place), delimiter=delimiter, verbatim_chunks=ids, **marks)
    for count in filter(None, ragged):
        _note_ragged(sheet, count, np.array(ragged[count]))
    _note_repeated_header(sheet, verbatim)
    return sheet


def _marks(table: pa.Table, delimiter: str) -> dict[str, Any]:
    """What the file's columns of numbers show of how it writes them."""
    samples = (cells.combine_chunks() for cells in table.slice(0, _SAMPLE_ROWS).columns)
    numeric = [cells for cells in samples if all_match(cells, r"[-\d.,]*")]

    def shows(pattern: str) -> bool:
        return any(matches(cells, pattern).true_count for cells in numeric)

    marks = [mark for mark, decimal in (",.", ".,") if shows(rf"{grouped(f'[{mark}]')}[{decimal}]\d+")]
    points = delimiter == "," and shows(r"-?\d+\.\d\d?")  # then a cell such as "3,12" is likelier a list
    return {
        "decimal_comma": delimiter == ";" or (shows(r"[^,]*,\d\d?") and not points),
        "thousands": marks[0] if len(marks) == 1 else None,
    }


def _find_header(data: bytes, is_key: Callable[[str], bool]) -> tuple[str, list[str], int, int]:
    """The delimiter, the header's cells, its row number, and the offset of the row below it."""
    lines = data[: 1 << 20].splitlines(keepends=True)[:TITLE_ROWS]
    found = []
    for delimiter in DELIMITERS:
        reader = csv.reader((line.decode(errors="ignore") for line in lines), delimiter=delimiter)
        try:
            for number, cells in enumerate(reader, 1):
                if any(cell.strip() for cell in cells):
                    # With no key anywhere, the first row is the header, and the message about the key lists its cells.
                    merit = (any(map(is_key, cells)), -number, len(cells))
                    found.append((merit, (delimiter, cells, number, sum(map(len, lines[: reader.line_num])))))
        except csv.Error:  # a cell beyond the csv module's limit, which no header is
            continue
    return max(found, key=lambda candidate: candidate[0])[1] if found else (",", [""], 1, len(data))


def _check_quotes(body: pa.Buffer, delimiter: str, name: str, header_row: int) -> None:
    """Refuse a quote that is left open. Arrow would fold the rows below it into one cell, in silence.

    It would also garble a cell whose quotes are escaped by backslashes, as Spark writes them by default.
    """
    mark = re.escape(delimiter)
    rest = rf"[^{mark}\r\n]*+"
    cell = rf'(?>"(?:[^"\r\n]++|"")*+(?:(?<!\\)"{rest}|")|"(?:[^"]++|"")*+" *+|(?!"){rest})'
    # Before Python 3.11.5, a possessive repeat keeps what its failed last turn has read, unless `|(?!)` steps back.
    row = rf"{cell}(?:{mark}{cell}|(?!))*+(?:\r\n|\r|\n)".encode()
    view = memoryview(body)
    valid = re.match(b"(?:%b|(?!))*+" % row, view)
    assert valid is not None
    if valid.end() < len(view):
        number = header_row + 1 + sum(1 for _ in re.finditer(row, view[: valid.end()]))
        raise InputError(
            f'{name}, row {number}: a cell opens a quote (") and does not close it. '
            'Inside quotes, write " as "", not \\".'
        )


def _swallowed(cells: list[str], position: int, headers: list[str], delimiter: str) -> int:
    """Which of a column's `cells` that have line breaks is really several rows between two stray quotes, or -1.

    Such a cell has the delimiters of the rest of its row, of whole rows, and of the start of the last one.
    """
    prose = delimiter in ",;"  # these also occur in sentences, where a space follows them
    spaced = any(header.startswith(" ") for header in headers[1:])
    found = []
    for index, cell in enumerate(cells):
        first, *between, last = re.split(r"\r\n|\r|\n", cell)
        # The cell's own text, before the rest of its row, may have more of them.
        text, *rest = first.rsplit(delimiter, len(headers) - 1 - position)
        counts = {len(rest) + position, *(line.count(delimiter) for line in between if line.strip())}
        if len(headers) > 1 and counts == {len(headers) - 1} and last.count(delimiter) == position:
            if not prose or spaced or f"{delimiter} " not in cell[len(text) :]:
                found.append(index)
    # Among many cells of several lines, one may have that shape by chance.
    return found[0] if found and (not prose or 2 * len(found) >= len(cells)) else -1


def _note_ragged(sheet: Sheet, count: int, numbers: np.ndarray) -> None:
    """Refuses rows of `count` cells. Padding one would leave an ad that was cut short without its targeting."""
    if count < len(sheet.headers):
        advice = f"Add the missing cells, from {sheet.headers[count].strip()} on."
    else:
        advice = f"Put double quotes around a cell that contains {sheet.delimiter!r}."
    problem = f"the header has {len(sheet.headers)} cells and this row has {count}. {advice}"
    sheet.problems.note(row_namer(sheet.name, 0), "", advice, numbers, problem)


def _note_repeated_header(sheet: Sheet, table: pa.Table) -> None:
    """Refuses files that were joined end to end. A byte-order mark may come before the first cell."""
    if not any(map(str.strip, sheet.headers[1:])):  # an id alone may be any text
        return
    rows = np.flatnonzero(pc.ends_with(table.column(0), sheet.headers[0].strip()).to_numpy())
    for header, cells in zip(sheet.headers[1:], table.columns[1:]):
        rows = rows[pc.equal(cells.take(rows), header.strip()).to_numpy()]
    if len(rows):
        sheet.problems.add(f"{sheet.place(rows[0])}: this repeats the header. Remove every such row ({len(rows):,}).")
