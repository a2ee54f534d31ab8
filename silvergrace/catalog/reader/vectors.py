"""Columns whose cells are lists of one length: `embedding` and `sid`.

A column is read piece by piece into its final array, so it is never in memory twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import TEXT, flags, is_list, matches, nulled, offsets_of, replaced, trimmed
from silvergrace.catalog.reader.sid_tokens import TokenNumbers
from silvergrace.catalog.reader.table import Column
from silvergrace.errors import InputError
from silvergrace.limits import MAX_WIDTH
from silvergrace.machine.parallel import in_threads
from silvergrace.text.messages import shown

_NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"
_WITH_COMMA = r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?"
_BETWEEN = r"\s*;\s*|,?\s+"
_LARGEST_CODE = 2**31 - 1


def read_embedding(column: Column, item: Callable[[int], str]) -> np.ndarray:
    """The `embedding` column, as finite float32 [N, D]. `item` names the item of a row, for messages."""

    def valid(values: np.ndarray) -> np.ndarray:
        return np.abs(values) <= np.finfo(np.float32).max

    return _read(column, item, np.float32, valid, "Every element must be a finite number that fits float32.")


def read_sids(column: Column, item: Callable[[int], str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The `sid` column, as `Items.sid` and `Items.sid_tokens`."""

    def valid(values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= _LARGEST_CODE) & (values == np.floor(values))

    numbers = TokenNumbers(column, _NUMBER, lambda text: _split(text, column))
    rule = f"Every code must be an integer from 0 to {_LARGEST_CODE:,}."
    return _read(column, item, np.int32, valid, rule, numbers), tuple(numbers.tokens)


def _read(
    column: Column,
    item: Callable[[int], str],
    dtype: type,
    valid: Callable[[np.ndarray], np.ndarray],
    rule: str,
    tokens: TokenNumbers | None = None,
) -> np.ndarray:
    def pieces() -> Iterator[tuple[_Piece, pa.Array]]:
        first = 0
        for cells in filter(len, column.chunks()):
            numbered = None if tokens is None else tokens(cells)
            piece, cells = _Piece(column, item, first, numbered is not None), cells if numbered is None else numbered
            yield piece, piece.from_spark(cells) if _is_spark_vector(cells.type) else cells
            first += len(cells)

    def fill(task: tuple[_Piece, pa.Array]) -> None:
        piece, cells = task
        values = piece.rectangle(cells, width)
        if (good := valid(values) | (values < 0) if piece.has_tokens else valid(values)).all():
            matrix[piece.first : piece.first + len(cells)] = values
        else:
            piece.note_elements(~good, values, rule)

    rest = pieces()
    for piece, cells in rest:
        piece.width(cells[:1])  # refuses a column that is far too wide before the rest of it is split
        if width := piece.width(cells):
            break
    else:  # every row has been noted
        return np.empty((column.sheet.rows, 0), dtype)
    column.require_memory(4 * column.sheet.rows * width)
    matrix: np.ndarray = np.empty((column.sheet.rows, width), dtype)
    list(in_threads(fill, chain([(piece, cells)], rest)))
    return matrix


@dataclass(frozen=True)
class _Piece:
    """The rows of a column from `first` on."""

    column: Column
    item: Callable[[int], str]
    first: int
    has_tokens: bool  # as numbers below 0

    def note(self, bad: np.ndarray | pa.Array, problem: Callable[[int], str], advice: str) -> None:
        self.column.note(bad, lambda row: f"{self.item(self.first + row)} has {problem(row)}.", advice, self.first)

    def note_elements(self, bad: np.ndarray, values: np.ndarray, advice: str) -> None:
        self.note(bad.any(axis=1), lambda row: shown(values[row][bad[row]].tolist()[0]), advice)

    def from_spark(self, cells: pa.StructArray) -> pa.Array:
        """Spark's vectors as lists. Type 1 is dense, and type 0 has a `size` and the `indices` of its `values`."""
        fields = dict(zip((field.name for field in cells.type), cells.flatten()))
        values, sparse = fields["values"], flags(pc.equal(fields["type"], 0))
        if not sparse.any():
            return values
        if not (
            "size" in fields and pa.types.is_integer(fields["size"].type) and is_list(fields.get("indices", cells))
        ):
            raise self.column.error("a sparse vector has an integer size and a list of indices. Give plain lists.")
        counts, indices = np.diff(offsets_of(values)), nulled(fields["indices"], pa.array(~sparse))
        sizes = np.where(sparse, fields["size"].fill_null(0).to_numpy(), counts).clip(0)
        if sizes.max() > MAX_WIDTH:
            raise self._too_wide(int(sizes.argmax()), sizes.max())
        self.column.require_memory(8 * int(sizes.sum()))
        rows = np.repeat(np.arange(len(cells)), counts)
        places = np.arange(len(rows)) - offsets_of(values)[rows]
        broken = sparse & (np.diff(offsets_of(indices)) != counts)
        if not broken.any():
            places[sparse[rows]] = indices.flatten().cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
            broken[rows[(places < 0) | (places >= sizes[rows])]] = True
        self.note(
            broken, lambda _: "indices that do not fit its sparse vector", "Give one below its size for each value."
        )
        offsets, dense = np.append(0, sizes.cumsum()), np.zeros(sizes.sum())
        if not broken.any():
            dense[offsets[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
        return pa.LargeListArray.from_arrays(offsets, dense, mask=values.is_null())

    def width(self, cells: pa.Array) -> int:
        """The commonest length, or 0 if no cell has one."""
        lengths = self._lists(cells)[1]
        counts = np.bincount(lengths)
        counts[0] = 0
        row = int(np.argmax(counts[lengths]))  # on a tie, the earliest
        if lengths[row] > MAX_WIDTH:
            raise self._too_wide(row, lengths[row])
        return int(lengths[row])

    def _too_wide(self, row: int, length: int) -> InputError:
        return InputError(
            f"{self.column.locate(self.first + row)}: this list has {length:,} numbers, and the limit is "
            f"{MAX_WIDTH:,}. Give shorter ones."
        )

    def rectangle(self, cells: pa.Array, width: int) -> np.ndarray:
        """The cells as numbers [rows, width], with NaN for a null and for what has been noted."""
        lists, lengths = self._lists(cells)
        fits = lengths == width
        advice = "Give lists of numbers of one length."
        self.note(~fits, lambda row: f"a list of {lengths[row]:,} where others have {width:,}", advice)
        if not fits.any():
            return np.full((len(cells), 1), np.nan)
        flat = self.column.plain((lists if fits.all() else lists.filter(fits)).flatten())
        if not fits.all():
            flat = flat.take(pa.array(np.repeat(fits, width).cumsum() - 1, mask=np.repeat(~fits, width)))
        if flat.type == TEXT:
            flat = self._parse(trimmed(flat), width)
        elif pa.types.is_decimal(flat.type):
            flat = flat.cast(pa.float64())
        elif not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
            self.note(fits, lambda row: shown(cells[row].as_py()), "Give a flat list of numbers.")
            return np.full((len(cells), 1), np.nan)
        return flat.to_numpy(zero_copy_only=False).reshape(-1, width)

    def _lists(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The cells as lists, and their lengths: 0 for a cell that is no list."""
        self.note(cells.is_null(), lambda row: "none", "Give one for every item, or leave the column out.")
        lists = _split(cells, self.column) if cells.type == TEXT else cells
        if not is_list(lists):
            self.note(cells.is_valid(), lambda row: shown(cells[row].as_py()), "Give a list of numbers.")
            return lists, np.zeros(len(cells), np.int64)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        self.note(lengths == 0, lambda row: "an empty list", "Give at least one number.")
        return lists, lengths

    def _parse(self, text: pa.Array, width: int) -> pa.Array:
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            bad = pc.invert(matches(text, _NUMBER))
            written = text.to_numpy(zero_copy_only=False).reshape(-1, width)
            self.note_elements(flags(bad).reshape(-1, width), written, "Write a JSON array, such as [1, 0.5].")
            return nulled(text, bad).cast(pa.float64())


def _is_spark_vector(kind: pa.DataType) -> bool:
    fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    if not pa.types.is_integer(fields.get("type", kind)) or not hasattr(fields.get("values"), "value_type"):
        return False
    return pa.types.is_floating(element := fields["values"].value_type) or pa.types.is_integer(element)


def _split(text: pa.Array, column: Column) -> pa.Array:
    """`[1, 2]`, `{1,2}`, or `[1 2]` as numpy prints it, as lists of text. In delimited text, also `[0,5; 1]`."""
    inner = pc.ascii_trim(text, "[](){} \t\r\n")
    if column.mark:
        inner = pc.replace_substring(inner, column.mark, " ")
    if column.sheet.delimiter:
        inner = replaced(inner, matches(inner, f"{_WITH_COMMA}(({_BETWEEN}){_WITH_COMMA})+"), _with_points)
    spaced = pc.invert(pc.match_substring(inner, ","))
    inner = replaced(inner, spaced, lambda some: pc.binary_join(pc.ascii_split_whitespace(some), pa.scalar(",", TEXT)))
    return pc.split_pattern(inner, ",")


def _with_points(text: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring_regex(text, _BETWEEN, " "), ",", ".")
