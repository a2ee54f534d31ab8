"""Reads an upsert as a `Feed`, with no work for each row. Whatever is not plainly one is left to the reader of rows."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import OWNERS, RESERVED
from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.feed import Feed, in_range
from silvergrace.catalog.reader.attributes import read_attribute
from silvergrace.catalog.reader.cells import DECIMAL, TEXT, as_keys, flags, is_list, matches, nulled
from silvergrace.catalog.reader.ids import note_repeats, read_key_column
from silvergrace.catalog.reader.table import Column


def read_feed(table: Mapping[str, Column], known: Collection[str]) -> Feed | None:
    """The feed, if all columns but the ids are among the attributes `known`, and hold only numbers and nulls."""
    key, names, numbers = table["item_id"], sorted(table.keys() - {"item_id"}), {}
    if not names or any(name in (*RESERVED, *OWNERS) or name not in known or table[name].mark for name in names):
        return None
    if any(_is_text(table[name]) for name in names):
        return None
    for name in names:
        numbers[name] = key.sheet.problems.attempt(_read_numbers, name, table[name])
    if (ids := key.sheet.problems.attempt(read_key_column, key, False)) is not None:
        note_repeats(key, ids)
    key.sheet.raise_problems()
    is_feed = all(cells is not None for cells in numbers.values())
    return Feed(ids.to_numpy(zero_copy_only=False).tolist(), numbers) if is_feed else None


def key_numbers(keys: pa.Array, parsed: np.ndarray | None = None) -> np.ndarray:
    """What `value_number` gives for each key, with NaN in place of None. `parsed` saves reading their digits."""
    if parsed is None:
        parsed = nulled(keys, pc.invert(matches(keys, DECIMAL))).cast(pa.float64()).to_numpy(zero_copy_only=False)
    numbers = np.where(in_range(parsed), parsed, 0.0)
    return np.where(flags(pc.equal(as_keys(pa.array(numbers)), keys)), numbers, np.nan)


def cell_numbers(attribute: Attribute) -> np.ndarray:
    """Each row's number, with NaN for null and for anything else."""
    single = np.diff(attribute.offsets) == 1
    numbers = np.full(len(single), np.nan)
    numbers[single] = key_numbers(attribute.values)[attribute.codes[attribute.offsets[:-1][single]]]
    return numbers


def _is_text(column: Column) -> bool:
    """Whether some cell is text and no number. Reading it would warn of things that the reader of rows does again."""
    cells = column.read()
    return is_list(cells) or (cells.type == TEXT and matches(cells, DECIMAL).false_count > 0)


def _read_numbers(name: str, column: Column) -> np.ndarray | None:
    if (cells := column.read()).type == pa.float64():  # whose keys need not be spelt to be read back
        numbers = cells.to_numpy(zero_copy_only=False) + 0.0  # -0 is 0
        return numbers if (in_range(numbers) | np.isnan(numbers)).all() else None
    numbers = cell_numbers(attribute := read_attribute(name, column))
    return None if (np.isnan(numbers) & attribute.present).any() else numbers
