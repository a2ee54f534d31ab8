"""A segment's attributes as typed Arrow columns. They hold the same canonical keys when they are read as a table."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.reader.cells import TEXT, as_keys, flags, offsets_from
from silvergrace.catalog.reader.feeds import key_numbers
from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.indexing.read_back import read_columns
from silvergrace.indexing.strings import strings_of
from silvergrace.layers.codec.filter_rules import column_prefix
from silvergrace.runtime.index import Segment

_SAMPLE = 64  # keys, by which most columns show what they are not


class ServedColumn:
    """One attribute of all of a segment's items, on the host."""

    def __init__(self, segment: Segment, name: str) -> None:
        compiler, bloom, count = segment.constraints.compiler, segment.eligibility.bloom, segment.ids.size()
        index, column = compiler.names.index(name), read_columns(compiler)[name]
        offsets = bloom.list_offsets.cpu().numpy()
        # A cell is a code, -1 for null, or -2 less a place among the lists, of which the last is empty.
        self._lists = pa.LargeListArray.from_arrays(np.append(offsets, offsets[-1]), bloom.list_codes.cpu().numpy())
        self._typed: dict[pa.DataType, pa.Array] = {}
        if (numbers := rewritten_columns(compiler).get(name)) is not None:
            self._keys, self._cells = as_keys(pa.array(numbers.host_numbers())), numbers.codes.cpu().numpy()
        else:
            end = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)][index + 1]
            keys = strings_of(compiler.values.table)[column.first : end]
            self._keys = pc.utf8_replace_slice(keys, 0, len(column_prefix(index)), "")
            cells = bloom.cells[column.spelt].T.flatten()[:count].cpu().numpy()
            plane = bloom.planes[column.present].cpu().numpy().view(np.uint8)
            present = np.unpackbits(plane, count=count, bitorder="little").view(bool) if column.present else True
            self._cells = np.where((cells == -1) & present, np.int32(-1 - len(self._lists)), cells)
        # Outside a list, empty text would be read as null.
        self.has_lists = bool((self._cells < -1).any()) or pc.equal(self._keys, "").true_count > 0
        self.is_empty = not len(self._keys)

    def fits(self, kind: pa.DataType) -> bool:
        return _spells(self._keys[:_SAMPLE], kind) and _spells(self._keys, kind)

    def take(self, positions: np.ndarray, kind: pa.DataType) -> pa.Array:
        """Some items' cells, in the type that `column_type` gave."""
        cells, element = self._cells[positions], getattr(kind, "value_type", kind)
        if element not in self._typed:
            self._typed[element] = self._keys.cast(element)
        if kind == element:
            return self._typed[element].take(pa.array(cells, mask=cells < 0))
        several = self._lists.take(-2 - cells[cells < -1])
        single = pa.LargeListArray.from_arrays(offsets_from(cells >= 0), cells[cells >= 0])
        places = np.where(cells < -1, len(cells) - 1 + (cells < -1).cumsum(), np.arange(len(cells)))
        lists = pa.concat_arrays([single, several]).take(places)
        values = self._typed[element].take(lists.flatten())
        return pa.LargeListArray.from_arrays(lists.offsets, values, mask=pa.array(cells == -1))


def column_type(name: str, parts: Iterable[ServedColumn], declared: str | None, floats: bool = False) -> pa.DataType:
    """The one type for an attribute in several segments. `declared` is its type in the config.

    With `floats`, whole numbers are float64 too, where that is exact.
    """
    parts = list(parts)
    is_text = name in OWNERS or declared not in (None, "number", "boolean") or all(one.is_empty for one in parts)
    numbers = [pa.int64(), pa.float64()][:: -1 if floats else 1]
    kind = (
        TEXT if is_text else next(kind for kind in (pa.bool_(), *numbers, TEXT) if all(one.fits(kind) for one in parts))
    )
    return pa.large_list(kind) if any(one.has_lists for one in parts) else kind


def _spells(keys: pa.Array, kind: pa.DataType) -> bool:
    """Whether each key is that of a value of this type. `007` and `2.50` are only text."""
    if kind == pa.float64():
        return not np.isnan(key_numbers(keys)).any()
    try:
        return kind == TEXT or bool(flags(pc.equal(keys.cast(kind).cast(TEXT), keys)).all())
    except pa.ArrowInvalid:
        return False
