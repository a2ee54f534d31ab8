"""Attribute vectors: what the columns of `content.columns` say of an item."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from silvergrace.catalog.columns import Attribute, Items
from silvergrace.errors import InputError
from silvergrace.indexing.normal_forms import in_normal_forms
from silvergrace.indexing.numbers import decimals
from silvergrace.indexing.strings import join_keys, rows_in
from silvergrace.layers.towers.item_encoder import AttributeSpace
from silvergrace.text.messages import shown


def attribute_vectors(space: AttributeSpace, items: Items, chunk: int) -> Iterator[np.ndarray]:
    """The items' float32 vectors, `chunk` rows at a time. Each column adds about one unit, or nothing if it is null."""
    if lacking := [name for name in space.names if name not in items.attributes]:
        raise InputError(
            f"{items.name}: there is no column {shown(lacking[0])}, but the model was trained on it, as "
            "content.columns says. Add it, or train again."
        )
    columns = [in_normal_forms(items.attributes[name], space.kinds.get(name, "")) for name in space.names]
    vectors = space.vectors.float().numpy()
    shares = [_shares(space, index, column.values) for index, column in enumerate(columns)]
    for start in range(0, len(items.ids), chunk):
        cells = (_holdings(column, start, chunk) @ share for column, share in zip(columns, shares))
        yield _sum_of_units(cells) @ vectors


def value_keys(index: int, values: pa.LargeStringArray) -> pa.LargeStringArray:
    """The keys of the values of the space's column `index`."""
    return join_keys(pa.scalar(f"{index}=", pa.large_string()), values)


def _shares(space: AttributeSpace, index: int, values: pa.LargeStringArray) -> sparse.csr_array:
    """How much each of a column's values has of each of the space's vectors."""
    slots = rows_in(space.keys, value_keys(index, values)).numpy()
    known = np.flatnonzero(slots >= 0)
    parts = [(known, slots[known], np.ones(len(known)))]
    first = sum(space.knot_counts[:index])
    if len(knots := space.knots.numpy()[first : first + space.knot_counts[index]]):
        numbers = decimals(values)
        numeric = np.flatnonzero(~np.isnan(numbers))
        places = np.interp(numbers[numeric], knots, space.keys.size() + first + np.arange(len(knots)))
        below = np.floor(places)
        parts += [(numeric, below, 1 + below - places), (numeric, np.ceil(places), places - below)]
    rows, slots, weights = map(np.concatenate, zip(*parts))
    return sparse.csr_array((weights, (rows, slots.astype(np.int64))), (len(values), len(space.vectors)), np.float32)


def _holdings(column: Attribute, start: int, count: int) -> sparse.csr_array:
    """1 where a row holds a value, however often its list repeats that."""
    offsets = column.offsets[start : start + count + 1]
    codes, shape = column.codes[offsets[0] : offsets[-1]].copy(), (len(offsets) - 1, len(column.values))
    held = sparse.csr_array((np.ones(len(codes), bool), codes, offsets - offsets[0]), shape)
    held.sum_duplicates()
    return held


def _sum_of_units(parts: Iterable[sparse.csr_array]) -> sparse.csr_array:
    return sum(sparse.diags_array((part * part).sum(1).clip(min=1e-12) ** -0.5) @ part for part in parts)
