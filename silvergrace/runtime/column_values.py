"""Turns the cells of a published column into the values that `Model.item` gives. Threads may share all of this."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from silvergrace.catalog.reader.cells import TEXT, as_keys
from silvergrace.catalog.reader.feeds import key_numbers
from silvergrace.catalog.rows import typed_key
from silvergrace.indexing.read_back import read_columns
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.rules.canonical import canonicalize
from silvergrace.runtime.encoding.filters import FilterTables
from silvergrace.runtime.encoding.numbers import SortedNumbers

MOST_TABLED = 2**17  # distinct values, up to which each is made once and kept
_MOST_TABLED_TEXTS = 2**12  # as a string is made anew in less time than one takes to come from memory
_UNREAD, _NUMBER, _OTHER = range(3)

Reader = Callable[[np.ndarray], list[Any]]  # from codes to their values, which for -1 is None


def _typed_numbers(numbers: np.ndarray) -> np.ndarray:
    """What `typed_key` gives for the key of each float64, as objects."""
    values, sizes = numbers.astype(object), np.abs(numbers)
    odd = (sizes >= 1e15) | (sizes < 1e-23)  # whose keys may have too many digits
    whole = (numbers == np.floor(numbers)) & (sizes < 1e15)
    values[whole] = numbers[whole].astype(np.int64)
    for at in np.flatnonzero(odd & ~whole).tolist():
        values[at] = typed_key(canonicalize(values[at]))
    return values


def _spelt_numbers(numbers: np.ndarray) -> np.ndarray:
    return as_keys(pa.array(numbers)).to_numpy(zero_copy_only=False)


def _with_nulls(read: Reader, codes: np.ndarray) -> list[Any]:
    if codes.min(initial=0) >= 0:
        return read(codes)
    values = read(np.maximum(codes, 0))
    for at in np.flatnonzero(codes < 0).tolist():
        values[at] = None
    return values


def _reader(count: int, typed: Callable[[np.ndarray], np.ndarray]) -> Reader:
    """A faster `typed`, for codes below `count`."""
    if count > MOST_TABLED:
        return functools.partial(_with_nulls, lambda codes: typed(codes).tolist())
    table = np.append(typed(np.arange(count)), np.array([None]))
    return lambda codes: table.take(codes).tolist()


class ColumnValues:
    """The values of one column of the published segment."""

    def __init__(self, compiler: FilterCompiler, tables: FilterTables, bloom: BloomIndex, name: str) -> None:
        self._bloom = bloom
        self._is_text = name in compiler.texts
        self._column, index = read_columns(compiler)[name], compiler.names.index(name)
        self._keys = functools.partial(tables.keys, index)
        # Without numbers, only these two keys stand for something else. A feed may still write numbers.
        self._as_text = self._is_text or (
            not self._column.numbers and bool(tables.codes(name, ["true", "false"]).max() < 0)
        )
        first, end = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)][index : index + 2]
        self._numbers = compiler.numbers[first:end].numpy()
        self._kinds = np.zeros(end - first, np.uint8)  # as 007 has a number too, and only its key tells it from 7
        self._kinds[0 if self._as_text else self._column.numbers :] = _OTHER
        self._renumbered = weakref.WeakKeyDictionary[SortedNumbers, Reader]()

    def read(self, cells: np.ndarray, rows: np.ndarray, renumbered: SortedNumbers | None) -> list[Any]:
        """The values of the `cells` that those rows had when the column's codes were `renumbered` so, if they were."""
        if renumbered is not None:
            if (read := self._renumbered.get(renumbered)) is None:
                numbers, typed = renumbered.numbers, _spelt_numbers if self._is_text else _typed_numbers
                read = self._renumbered[renumbered] = _reader(len(numbers), lambda at: typed(numbers[at]))
            return read(cells)
        if cells.min(initial=0) >= 0:
            return self._read(cells)
        values = self._read(np.maximum(cells, -1))
        empty = np.flatnonzero(cells == -1)
        if self._column.present:  # or else no item is null
            empty = empty[self._present[rows[empty] >> 5] >> (rows[empty] & 31) & 1 > 0]
        for at in empty.tolist():
            values[at] = []
        if len(places := np.flatnonzero(cells < -1)):
            (offsets, codes), lists = self._lists, -2 - cells[places]
            lengths = offsets[lists + 1] - offsets[lists]
            ends = lengths.cumsum()
            flat = self._read(codes[np.repeat(offsets[lists + 1] - ends, lengths) + np.arange(ends[-1])])
            for at, end, length in zip(places.tolist(), ends.tolist(), lengths.tolist()):
                values[at] = flat[end - length : end]
        return values

    @functools.cached_property
    def _read(self) -> Reader:
        if self._as_text and len(self._numbers) > min(MOST_TABLED, _MOST_TABLED_TEXTS):
            return functools.partial(_with_nulls, self._keys)
        return _reader(len(self._numbers), self._typed)

    @functools.cached_property
    def _present(self) -> np.ndarray:
        return self._bloom.planes[self._column.present].cpu().numpy()

    @functools.cached_property
    def _lists(self) -> tuple[np.ndarray, np.ndarray]:
        return self._bloom.list_offsets.cpu().numpy(), self._bloom.list_codes.cpu().numpy()

    def _typed(self, codes: np.ndarray) -> np.ndarray:
        if len(unread := codes[self._kinds[codes] == _UNREAD]):
            exact = key_numbers(pa.array(self._keys(unread), TEXT), self._numbers[unread])
            self._kinds[unread] = np.where(np.isnan(exact), _OTHER, _NUMBER)
        others = self._kinds[codes] == _OTHER
        values = _typed_numbers(np.where(others, 0.5, self._numbers[codes]))
        if others.any():
            keys = self._keys(codes[others])
            values[others] = np.fromiter(keys if self._as_text else map(typed_key, keys), object, len(keys))
        return values
