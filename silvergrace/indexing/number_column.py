"""A column of numbers that changes in place.

Its cells stay codes in the order of their numbers, as the kernels expect, so a new number renumbers them on the device.
Its Bloom planes stay as they were published, and filters read its cells alone.
"""

import functools
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.catalog.feed import number_value
from silvergrace.catalog.reader.cells import TEXT
from silvergrace.catalog.reader.feeds import key_numbers
from silvergrace.catalog.rows import Value
from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_rules import FilterColumn, column_prefix
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.machine.parallel import in_threads

_KEYS_AT_ONCE = 1 << 18


class NumberColumn(NamedTuple):
    """One state of a column, which never changes. So any thread may read it, and need not queue behind requests."""

    numbers: Tensor  # float64, distinct and sorted
    codes: Tensor  # int32 [N] by row: a place among `numbers`, or -1 for null

    def changed(self, rows: Tensor, cells: Tensor) -> "NumberColumn":
        """The column with these `cells` at distinct `rows`. As it gains numbers, it drops those that no item has."""
        numbers, codes = self.numbers, self.codes.index_fill(0, rows, -1)
        if ((find_codes(numbers, cells) < 0) & ~cells.isnan()).any():
            used = torch.zeros(len(numbers) + 1, dtype=torch.bool, device=codes.device)
            places = codes.long() + 1
            used = used.index_fill_(0, places, True)[1:].nonzero()[:, 0]
            kept, new = numbers.index_select(0, used), cells[~cells.isnan()].unique()
            new = new[find_codes(kept, new) < 0]
            is_new = torch.zeros(len(kept) + len(new), dtype=torch.bool, device=codes.device)
            is_new.index_fill_(0, torch.searchsorted(kept, new) + torch.arange(len(new), device=new.device), True)
            moved = (~is_new).nonzero()[:, 0]
            renumbered = codes.new_full([len(numbers) + 1], -1).index_copy_(0, used + 1, moved.int())
            numbers = kept.new_empty(len(is_new)).index_copy_(0, moved, kept).masked_scatter_(is_new, new)
            codes = renumbered.index_select(0, places)
        return NumberColumn(numbers, codes.index_copy_(0, rows, find_codes(numbers, cells)))

    def cells(self, rows: np.ndarray) -> np.ndarray:
        """The numbers at `rows`, with NaN for null."""
        if not len(self.numbers):
            return np.full(len(rows), np.nan)
        with self._reading():
            codes = self.codes[torch.from_numpy(rows).to(self.codes.device).long()]
            return self.numbers[codes].masked_fill(codes < 0, math.nan).cpu().numpy()

    def values(self, rows: np.ndarray) -> list[Value]:
        return list(map(number_value, self.cells(rows).tolist()))

    def host_numbers(self) -> np.ndarray:
        with self._reading():
            return self.numbers.cpu().numpy()

    def _reading(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(_reading_stream(self.codes.device)) if self.codes.is_cuda else nullcontext()


class RewrittenCompiler(FilterCompiler):
    """The tables of a FilterCompiler, for reading back an index whose columns `rewritten` have other codes now."""

    def __init__(self, layer: FilterCompiler, rewritten: Mapping[str, NumberColumn]) -> None:
        super().__init__(
            layer.names, layer.values, layer.columns, layer.numbers, layer.signatures, layer.kinds, layer.texts
        )
        self.rewritten = rewritten

    def forward(self, text: str) -> list[int]:
        raise AssertionError("only `FilterPrograms` compiles for such an index")


def rewritten_columns(compiler: FilterCompiler) -> Mapping[str, NumberColumn]:
    return compiler.rewritten if isinstance(compiler, RewrittenCompiler) else {}


def find_codes(numbers: Tensor, wanted: Tensor) -> Tensor:
    """The place (int32) of each of `wanted` among the sorted `numbers`, or -1."""
    if not len(numbers):
        return torch.full_like(wanted, -1, dtype=torch.int32)
    places = torch.searchsorted(numbers, wanted).clamp_(max=len(numbers) - 1)
    return places.masked_fill_(numbers[places] != wanted, -1).int()


def read_number_column(compiler: FilterCompiler, bloom: BloomIndex, name: str, count: int) -> NumberColumn | None:
    """A column of `count` items as it was published, or None unless each of its cells is one number or null."""
    index = compiler.names.index(name)
    column = FilterColumn(*compiler.columns[index].tolist())
    first, stop = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)][index : index + 2]
    if column.lists or column.numbers < stop - first or compiler.kinds.get(name, "number") != "number":
        return None
    table, numbers = compiler.values.table, compiler.numbers.numpy()

    def are_exact(start: int) -> bool:
        offsets = table.offsets[start : min(start + _KEYS_AT_ONCE, stop) + 1].long().numpy()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(table.packed.numpy())]
        keys = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        keys = pc.binary_replace_slice(keys, 0, len(column_prefix(index)), b"").cast(TEXT)
        return not np.isnan(key_numbers(keys, numbers[start : start + len(keys)])).any()

    codes = bloom.cells[index].T.flatten()[:count].clone()
    present = (bloom.planes[column.present][:, None] & bit_values(codes.device)).flatten()[:count] != 0
    has_empty_lists = ((codes < 0) & present if column.present else codes < 0).any()
    if has_empty_lists or not all(in_threads(are_exact, range(first, stop, _KEYS_AT_ONCE))):
        return None
    return NumberColumn(compiler.numbers[first:stop].to(codes.device), codes)


@functools.cache
def _reading_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device, priority=-1)
