"""Builds the Bloom index of encoded columns, for one order of the items."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.indexing.circles import NOWHERE
from silvergrace.indexing.filter import EncodedColumn
from silvergrace.indexing.ragged import concatenate
from silvergrace.kernels.select.bitmap import pack_bits, transpose_bits, word_count
from silvergrace.layers.eligibility.bloom import BloomIndex


def stripe(values: Tensor, spare: int) -> Tensor:
    """Lays values out by bit and word, [N] -> [32, NW], with `spare` past the last item."""
    padded = values.new_full([32 * word_count(len(values))], spare)
    padded[: len(values)] = values
    return padded.view(-1, 32).T.contiguous()


def _plane(mask: Tensor) -> Tensor:
    return pack_bits(stripe(mask, False))


def _membership(column: EncodedColumn, first: int) -> np.ndarray:
    """For each cell that the column can hold, from the least, its bits in the 32 planes from `first`."""
    places = column.signatures - first
    bits = np.where((places >= 0) & (places < 32), np.uint32(1) << (places & 31).astype(np.uint32), np.uint32(0))
    of_codes = np.bitwise_or.reduce(bits, axis=1)
    of_lists = np.bitwise_or.reduceat(of_codes[column.lists.values], column.lists.offsets[:-1])
    return np.concatenate([of_lists[::-1], np.zeros(1, np.uint32), of_codes]).view(np.int32)


def build_bloom(columns: list[EncodedColumn], order: Tensor, hashes: int) -> BloomIndex:
    """Builds the index on the device of `order`, which has the index into Items of the item at each position."""

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(order.device)

    words = word_count(len(order))
    planes = order.new_empty(columns[-1].planes.stop if columns else 1, words, dtype=torch.int32)
    cells = order.new_empty(sum(1 + column.further_cells() for column in columns), 32, words, dtype=torch.int32)
    planes[0] = _plane(torch.ones_like(order, dtype=torch.bool))
    first_list = 0
    for index, column in enumerate(columns):
        for plane, mask in enumerate(column.masks, column.planes.start - len(column.masks)):
            planes[plane] = _plane(on_device(mask)[order])
        striped = stripe(on_device(column.cells)[order], -1)
        list_count = len(column.lists.offsets) - 1
        rows = striped.view(-1) + (list_count + 1)
        for first in column.planes[::32]:
            group = planes[first : min(first + 32, column.planes.stop)]
            bits = on_device(_membership(column, first)).index_select(0, rows).view(32, words)
            group.copy_(transpose_bits(bits)[: len(group)])
        cells[index] = torch.where(striped < -1, striped - first_list, striped)
        if column.spelt is not None:
            striped = stripe(on_device(column.spelt)[order], -1)
            cells[column.column.spelt] = torch.where(striped < -1, striped - first_list, striped)
        for place, axis in enumerate(() if column.points is None else column.points, column.column.points):
            cells[place] = stripe(on_device(axis)[order], NOWHERE)
        first_list += list_count
    list_offsets, list_codes = map(on_device, concatenate([column.lists for column in columns]))
    has_points = any(column.points is not None for column in columns)
    return BloomIndex(planes, cells, list_offsets, list_codes, hashes, len(columns), has_points)
