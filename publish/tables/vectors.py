"""Columns whose cells are lists of one length: `embedding` and `sid`.

A column is read piece by piece into its final array, so it is never in memory twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.messages import shown
from silvergrace.parallel import in_threads
from silvergrace.publish.tables.table import TEXT, Column, flags, is_list, matches

_NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"
_LARGEST_CODE = 2**31 - 1


def read_embedding(column: Column, item: Callable[[int], str]) -> np.ndarray:
    """float32 [N, D], finite. `item` names the item of a row, for messages."""

    def sound(values: np.ndarray) -> np.ndarray:
        return np.abs(values) <= np.finfo(np.float32).max

    return _read(column, item, np.float32, sound, "Every element must be a finite number that fits float32.")


def read_sids(column: Column, item: Callable[[int], str]) -> np.ndarray:
    """int32 [N, L], not negative."""

    def sound(values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= _LARGEST_CODE) & (values == np.floor(values))

    return _read(column, item, np.int32, sound, f"Every code must be an integer from 0 to {_LARGEST_CODE:,}.")


def _read(
    column: Column, item: Callable[[int], str], dtype: type, sound: Callable[[np.ndarray], np.ndarray], rule: str
) -> np.ndarray:
    def pieces() -> Iterator[tuple[_Piece, pa.Array]]:
        first = 0
        for cells in filter(len, column.chunks()):
            yield _Piece(column, item, first), cells
            first += len(cells)

    def fill(task: tuple[_Piece, pa.Array]) -> None:
        piece, cells = task
        values = piece.rectangle(cells, width)
        piece.refuse_elements(~sound(values), values, rule)
        matrix[piece.first : piece.first + len(cells)] = values

    rest = pieces()
    piece, cells = next(rest)
    width = piece.rectangle(cells, None).shape[1]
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

    def refuse(self, bad: np.ndarray | pa.Array, problem: Callable[[int], str]) -> None:
        self.column.refuse(bad, lambda row: f"{self.item(self.first + row)} {problem(row)}", self.first)

    def refuse_elements(self, bad: np.ndarray, values: np.ndarray, rule: str) -> None:
        if bad.any():
            self.refuse(bad.any(axis=1), lambda row: f"has {shown(values[row][bad[row]].tolist()[0])}. {rule}")

    def rectangle(self, cells: pa.Array, width: int | None) -> np.ndarray:
        """The cells as numbers [rows, width]. With no `width` yet, the commonest length decides."""
        self.refuse(cells.is_null(), lambda row: "has none. Give one for every item, or leave the column out.")
        lists = _split(cells) if cells.type == TEXT else cells
        if not is_list(lists):
            self.refuse(cells.is_valid(), lambda row: f"has {shown(cells[row].as_py())}. Give a list of numbers.")
        lengths = pc.list_value_length(lists).to_numpy()
        self.refuse(lengths == 0, lambda row: "has an empty list. Give at least one number.")
        width = width or _commonest(lengths)
        self.refuse(
            lengths != width,
            lambda row: f"has a list of {lengths[row]} where others have {width}. Give lists of numbers of one length.",
        )
        flat = self.column.plain(lists.flatten())
        if flat.type == TEXT:
            flat = self._parse(pc.ascii_trim_whitespace(flat), width)
        elif pa.types.is_decimal(flat.type):
            flat = flat.cast(pa.float64())
        elif not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
            self.refuse(cells.is_valid(), lambda row: f"has {shown(cells[row].as_py())}. Give a flat list of numbers.")
        return flat.to_numpy(zero_copy_only=False).reshape(-1, width)  # a null becomes NaN

    def _parse(self, text: pa.Array, width: int) -> pa.Array:
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            bad = ~flags(matches(text, _NUMBER)).reshape(-1, width)
            written = text.to_numpy(zero_copy_only=False).reshape(-1, width)
            self.refuse_elements(bad, written, "Write a JSON array of numbers, such as [1, 0.5].")
            raise


def _split(text: pa.Array) -> pa.Array:
    """`[1, 2]`, or `[1 2]` as numpy prints it, as lists of text."""
    inner = pc.ascii_trim(text, "[]() \t\r\n")
    if pc.match_substring(inner, ",").true_count:
        return pc.split_pattern(inner, ",")
    return pc.ascii_split_whitespace(inner)


def _commonest(lengths: np.ndarray) -> int:
    counts = np.bincount(lengths)
    return int(lengths[np.argmax(counts[lengths])])  # on a tie, the earliest row's
