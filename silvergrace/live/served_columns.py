"""A segment's attributes as typed Arrow columns. They hold the same canonical keys when they are read as a table."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import TEXT, as_keys, flags
from silvergrace.catalog.reader.feeds import key_numbers
from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.indexing.read_back import cell_lists, codes_in, column_cells, read_columns
from silvergrace.indexing.strings import strings_of
from silvergrace.layers.codec.filter_rules import column_prefix
from silvergrace.runtime.index import Segment

_SAMPLE = 64  # keys, by which most columns show what they are not


class ServedColumn:
    """One attribute of all of a segment's items, on the host."""

    def __init__(self, segment: Segment, name: str) -> None:
        compiler, bloom, count = segment.constraints.compiler, segment.eligibility.bloom, segment.ids.size()
        index, column = compiler.names.index(name), read_columns(compiler)[name]
        self._lists = cell_lists(bloom)
        self._typed: dict[pa.DataType, pa.Array] = {}
        if (numbers := rewritten_columns(compiler).get(name)) is not None:
            self._keys, self._cells = as_keys(pa.array(numbers.host_numbers())), numbers.codes.cpu().numpy()
            self._present = self._cells >= 0
        else:
            end = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)][index + 1]
            keys = strings_of(compiler.values.table)[column.first : end]
            self._keys = pc.utf8_replace_slice(keys, 0, len(column_prefix(index)), "")
            self._cells, self._present = column_cells(bloom, column, count)
        # Outside a list, empty text would be read as null.
        self.has_lists = bool((self._present & (self._cells < 0)).any()) or pc.equal(self._keys, "").true_count > 0
        self.is_empty, self.is_text = not len(self._keys), name in compiler.texts

    def fits(self, kind: pa.DataType) -> bool:
        return _spells(self._keys[:_SAMPLE], kind) and _spells(self._keys, kind)

    def take(self, positions: np.ndarray, kind: pa.DataType) -> pa.Array:
        """Some items' cells, in the type that `column_type` gave."""
        cells, element = self._cells[positions], getattr(kind, "value_type", kind)
        if element not in self._typed:
            self._typed[element] = self._keys.cast(element)
        if kind == element:
            return self._typed[element].take(pa.array(cells, mask=cells < 0))
        lists = codes_in(cells, self._lists)
        values = self._typed[element].take(lists.flatten())
        return pa.LargeListArray.from_arrays(lists.offsets, values, mask=pa.array(~self._present[positions]))


def column_type(parts: Iterable[ServedColumn], floats: bool = False) -> pa.DataType:
    """The one type for an attribute in several segments.

    With `floats`, whole numbers are float64 too, where that is exact.
    """
    parts = list(parts)
    is_text = any(one.is_text for one in parts) or all(one.is_empty for one in parts)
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
