"""Builds a StringTable or a ValueTable from Arrow's strings, and reads a table as them."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.layers.codec.packed_text import fill_buckets
from silvergrace.layers.codec.strings import StringTable, ValueTable
from silvergrace.rules.values import unicode_forms

_STRINGS_PER_BUCKET = 2
_FEW = 4  # keys this many times fewer than a table's strings are looked up one by one


def string_table(values: pa.LargeStringArray | list[str]) -> StringTable:
    """A table whose row i is `values[i]`. It costs 10 bytes a string beside the text, and 14 past 2 GB."""
    array = pa.array(values, pa.large_string()) if isinstance(values, list) else values.cast(pa.large_string())
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    assert array.null_count == 0
    assert len(array) < 2**31
    offsets, packed = np.zeros(1, np.int64), np.zeros(0, np.uint8)
    if len(array):
        _, offset_buffer, text_buffer = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
        packed = np.frombuffer(text_buffer or b"", np.uint8)[offsets[0] : offsets[-1]].copy()
    offsets = (offsets - offsets[0]).astype(np.int32 if len(packed) < 2**31 else np.int64)
    buckets, members = fill_buckets(packed, offsets, len(array) // _STRINGS_PER_BUCKET + 1)
    return StringTable(*map(torch.from_numpy, (packed, offsets, buckets, members)))


def rows_in(table: StringTable, keys: pa.Array) -> Tensor:
    """Each key's row in the table (int64), or -1."""
    if len(keys) * _FEW < table.size():
        return torch.tensor(table.find(keys.to_pylist()), dtype=torch.int64)
    return torch.tensor(pc.index_in(keys, value_set=strings_of(table)).fill_null(-1).to_numpy(), dtype=torch.int64)


def strings_of(table: StringTable) -> pa.Array:
    buffers = (pa.py_buffer(tensor.cpu().numpy()) for tensor in (table.offsets.long(), table.packed))
    return pa.LargeStringArray.from_buffers(table.size(), *buffers)


def join_keys(prefixes: pa.LargeStringArray, values: pa.LargeStringArray) -> pa.LargeStringArray:
    return pc.binary_join_element_wise(prefixes, values, pa.scalar("", pa.large_string()))


def value_table(
    prefixes: pa.LargeStringArray, values: pa.LargeStringArray, others: Iterable[tuple[pa.Array, np.ndarray]] = ()
) -> ValueTable:
    """A table in which id i is `prefixes[i] + values[i]`, composed or decomposed. `others` are more keys, with ids."""
    accented = np.flatnonzero(~pc.string_is_ascii(values).to_numpy(zero_copy_only=False))
    ids, keys = [], []
    for i, prefix, value in zip(accented, prefixes.take(accented).to_pylist(), values.take(accented).to_pylist()):
        for spelling in unicode_forms(value)[1:]:
            ids.append(i)
            keys.append(prefix + spelling)
    aliases, owners = zip((pa.array(keys, pa.large_string()), np.array(ids, np.int32)), *others)
    table = string_table(pa.concat_arrays([join_keys(prefixes, values), *aliases]))
    return ValueTable(table, torch.from_numpy(np.concatenate(owners).astype(np.int32)))
