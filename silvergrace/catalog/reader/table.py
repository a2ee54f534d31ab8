"""A table whose cells are not checked yet: its columns by name, and the messages that point into it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import LIMITS, OWNERS, column_name
from silvergrace.catalog.reader.cells import TEXT, flags, nulled
from silvergrace.catalog.reader.problems import Problems
from silvergrace.errors import InputError
from silvergrace.machine.memory import require_memory
from silvergrace.text.messages import shown, suggest

FIRST_ROW = 2  # a spreadsheet shows the header as row 1
BATCH_ROWS = 65_536
ROW_BYTES = 32 << 20  # the longest row of a text file that is sure to be read
_SMALL_BYTES = 2**27
log = logging.getLogger("silvergrace")


@dataclass(frozen=True)
class Sheet:
    """A table as the reader of one format gives it. Columns are fetched on demand, so a wide one can be streamed."""

    name: str
    headers: list[str]
    rows: int
    chunks: Callable[[int], Iterator[pa.Array]]  # position among the headers -> the column, piece by piece
    place: Callable[[int], str]  # row index -> "items.csv, row 7"
    delimiter: str | None = None  # set where every cell is text whose type has to be inferred
    decimal_comma: bool = False  # whether the file comes from where 1,5 is a number and 1.500 may be thousands
    thousands: str | None = None  # the mark of thousands, where a cell such as 1,234.5 shows it
    is_upsert: bool = False  # whether these are an upsert's rows, each of which must mean the same in any batch
    # By position, once a column of mixed types has been read as text: the rows that held a float past 2^53.
    rounded: dict[int, np.ndarray] = field(default_factory=dict)
    fractions: dict[int, np.ndarray] = field(default_factory=dict)  # and those that held a number such as 4.1
    verbatim_chunks: Callable[[int], Iterator[pa.Array]] | None = None  # if `chunks` read `NULL` and `\N` as null
    problems: Problems = field(default_factory=Problems)

    def raise_problems(self) -> None:
        self.problems.raise_any(self.name)


def sheet_of(table: pa.Table, name: str, place: Callable[[int], str] | None = None) -> Sheet:
    for name_of_index, index in range_indexes(table.schema, table.num_rows).items():
        table = table.append_column(name_of_index, index)

    def chunks(position: int) -> Iterator[pa.Array]:
        for chunk in table.column(position).chunks:
            for start in range(0, len(chunk), BATCH_ROWS):
                yield chunk.slice(start, BATCH_ROWS)

    return Sheet(name, table.column_names, table.num_rows, chunks, place or row_namer(name))


def range_indexes(schema: pa.Schema, rows: int) -> dict[str, pa.Array]:
    """The named range indexes of the DataFrame that a table was made from. Pandas keeps them only as metadata."""
    try:
        spans = {
            index["name"]: range(index["start"], index["stop"], index["step"])
            for index in (schema.pandas_metadata or {}).get("index_columns", ())
            if isinstance(index, dict) and isinstance(index["name"], str) and index["name"] not in schema.names
        }
    except (KeyError, TypeError, ValueError):  # another program's
        return {}
    return {name: pa.array(np.arange(s.start, s.stop, s.step)) for name, s in spans.items() if len(s) == rows}


def row_namer(name: str, first: int = FIRST_ROW) -> Callable[[int], str]:
    """A Sheet's `place`, which outlives the table without keeping its cells in memory."""
    return lambda row: f"{name}, row {row + first}"


def place_among(place: Callable[[int], str], rows: np.ndarray | list[int]) -> Callable[[int], str]:
    """The `place` of a table that has only those of another's rows."""
    return lambda index: place(rows[index])


@dataclass(frozen=True)
class Column:
    """One column of a Sheet, and the notes and errors that name it."""

    sheet: Sheet
    position: int
    mark: str | None = None  # its entry in `columns.lists`

    @property
    def header(self) -> str:
        return self.sheet.headers[self.position].strip()

    def verbatim(self) -> "Column":
        """This column as one of ids, in which `NULL` is an id like any other."""
        chunks = self.sheet.verbatim_chunks
        return replace(self, sheet=replace(self.sheet, chunks=chunks)) if chunks else self

    def chunks(self) -> Iterator[pa.Array]:
        """The cells, with all kinds of text as one type and empty text as null."""
        for chunk in self.sheet.chunks(self.position):
            chunk = self.plain(chunk)
            yield nulled(chunk, pc.equal(pc.binary_length(chunk), 0)) if chunk.type == TEXT else chunk

    def read(self) -> pa.Array:
        pieces, size = [], 0
        for chunk in self.chunks():
            pieces.append(pa.table([chunk], ["cells"]))
            size += chunk.nbytes
            if size > _SMALL_BYTES:  # joining the pieces takes as much again
                self.require_memory(size)
        try:
            return pa.concat_tables(pieces, promote_options="permissive").column(0).combine_chunks()
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            types = " and ".join(sorted({str(piece.column(0).type) for piece in pieces}))
            raise self.error(f"the parts disagree on its type: {types}. Write them with one schema.") from None

    def require_memory(self, size: int) -> None:
        require_memory(size, f"{self.sheet.name}, field {self.header}: reading it")

    def plain(self, cells: pa.Array) -> pa.Array:
        """Undo the encodings that differ only in storage."""
        if pa.types.is_dictionary(cells.type):
            cells = self.plain(cells.dictionary).take(cells.indices)
        if isinstance(cells, pa.ExtensionArray):
            cells = cells.storage
        if cells.type == pa.binary(16):  # Parquet's UUID, which older releases of Arrow give no type of its own
            return _uuids(cells)
        if str(cells.type).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null"):
            try:
                return cells.cast(TEXT)
            except pa.ArrowInvalid:
                raise self.error("it holds bytes that are not UTF-8. Write it as text, or leave it out.") from None
        return cells.cast(pa.float32()) if cells.type == pa.float16() else cells

    def is_empty(self) -> bool:
        return all(chunk.null_count == len(chunk) for chunk in self.chunks())

    def empty_cells(self) -> np.ndarray:
        return flags(self.read().is_null(nan_is_null=True))

    def locate(self, row: int) -> str:
        return f"{self.sheet.place(row)}, field {self.header}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.sheet.name}, field {self.header}: {problem}")

    def warn(self, problem: str) -> None:
        log.warning("%s, field %s: %s", self.sheet.name, self.header, problem)

    def note(self, bad: np.ndarray | pa.Array, problem: Callable[[int], str], advice: str, first: int = 0) -> None:
        """Notes the rows where `bad` is true, as one group for each `advice`.

        `bad` starts at row `first`, and `problem` gets an index into it.
        """
        rows = first + np.flatnonzero(bad if isinstance(bad, np.ndarray) else flags(bad))
        sheet = self.sheet
        sheet.problems.note(sheet.place, self.header, advice, rows, lambda row: f"{problem(row - first)} {advice}")

    def note_cells(self, bad: np.ndarray | pa.Array, cells: pa.Array, problem: str, advice: str) -> None:
        """As `note`, with a problem that follows the quoted cell."""
        self.note(bad, lambda row: f"{shown(cells[row].as_py())} {problem}", advice)


def _uuids(cells: pa.FixedSizeBinaryArray) -> pa.LargeStringArray:
    """UUIDs as 8-4-4-4-12 digits in lower case."""
    data = memoryview(cells.buffers()[1] or b"")[16 * cells.offset : 16 * (cells.offset + len(cells))]
    digits = np.frombuffer(data.hex().encode(), np.uint8).reshape(-1, 32)
    dashed = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    text = pa.FixedSizeBinaryArray.from_buffers(pa.binary(36), len(cells), [None, pa.py_buffer(dashed)])
    return nulled(text.cast(pa.large_binary()).cast(TEXT), cells.is_null())


def folded_names(renames: Mapping[str, str] | None) -> dict[str, str]:
    return {column_name(ours): column_name(theirs) for ours, theirs in (renames or {}).items()}


def find_columns(
    sheet: Sheet, kind: str, required: list[str], renames: Mapping[str, str], marks: Mapping[str, str]
) -> dict[str, Column]:
    """The columns of the `kind` table, by our folded names. `renames` maps those to the table's own, folded too."""
    found: dict[str, Column] = {}
    for position, header in enumerate(sheet.headers):
        name, column = column_name(header), Column(sheet, position)
        if name in found:
            sheet.problems.add(
                f"{sheet.name}, header: the columns {shown(found[name].header)} and {shown(column.header)} have one "
                "name, as names ignore case and spaces. Rename one."
            )
        elif name and not name.startswith("__index_level_"):
            found[name] = column
        elif not name and position and not column.is_empty():  # pandas writes its index first, with no name
            sheet.problems.add(f"{sheet.name}: column {position + 1} has values but no header. Name it, or remove it.")

    columns = {name: column for name, column in found.items() if name not in renames.values()}
    for ours, theirs in renames.items():
        if theirs in found:
            if ours in columns and not columns[ours].is_empty():
                _note_displaced(columns[ours], found[theirs], stops_ads=kind == "items" and ours in (*LIMITS, *OWNERS))
            columns[ours] = found[theirs]
        else:
            note_unknown_column(sheet, theirs, f"as columns.{kind}.{ours}", found)
    for name in required:
        if name not in columns and name not in renames:
            note_missing_column(sheet, kind, name)
    if not columns.keys() >= {*required, *renames}:
        sheet.raise_problems()
    if not sheet.rows:
        raise InputError(f"{sheet.name} has a header but no rows. Add at least one.")
    return {name: Column(sheet, column.position, marks.get(name)) for name, column in columns.items()}


def _note_displaced(ignored: Column, read: Column, stops_ads: bool) -> None:
    """Reports a column in whose place the config reads another. One that `stops_ads` may not be the only to do so."""
    problem = f"this is ignored, as the config reads {read.header} in its place"
    if stops_ads and (lost := read.empty_cells() & ~ignored.empty_cells()).any():
        ignored.note(lost, lambda _: f"{problem}, and that is empty here.", "Move the value there, or drop the column.")
    else:
        ignored.warn(f"{problem}.")


def note_missing_column(sheet: Sheet, kind: str, name: str, wanted: str | None = None) -> None:
    sheet.problems.add(
        f"{sheet.name}, header: there is no column {wanted or name} among {shown(', '.join(sheet.headers))}. "
        f'Add it, or name yours in the config: under [columns.{kind}], write {name} = "your column".'
    )


def note_unknown_column(sheet: Sheet, name: str, where: str, known: Iterable[str]) -> None:
    sheet.problems.add(
        f"{sheet.name} has no column {shown(name)}, which the config names {where}. {suggest(name, known)}"
    )
