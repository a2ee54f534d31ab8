"""Gives each column's values their codes and planes, and builds the FilterCompiler."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from silvergrace.catalog.columns import Attribute
from silvergrace.config import FilterConfig
from silvergrace.indexing.numbers import decimals
from silvergrace.indexing.ragged import Ragged, distinct_rows, from_lengths
from silvergrace.indexing.strings import value_table
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_rules import FilterColumn, column_prefix

_FREQUENT = 1 / 256  # of the items: where not every value can have a plane, a rarer one does not earn it
_MAX_BLOOM_PLANES = 512  # so that the signatures can be counted in 63 bits


@dataclass(frozen=True)
class EncodedColumn:
    """One column, in the order of Items."""

    column: FilterColumn
    values: pa.LargeStringArray  # by code
    numbers: np.ndarray  # float64 by code, NaN for text
    signatures: np.ndarray  # int32 [codes, hashes]
    cells: np.ndarray  # int32 [N]: a code, -1, or -2 - an index into `lists`
    lists: Ragged
    masks: list[np.ndarray]  # bool [N]: the first of its planes, for present and numeric where they are needed
    planes: range  # and the rest, for its values


def _cells(codes: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, Ragged]:
    cells = np.full(len(lengths), -1, np.int32)
    in_list = np.repeat(lengths > 1, lengths)
    cells[lengths == 1] = codes[~in_list]
    lists, list_of = distinct_rows(from_lengths(lengths[lengths > 1], codes[in_list]))
    cells[lengths > 1] = -2 - list_of
    return cells, lists


def _frequent(counts: np.ndarray, items: int, most: int) -> np.ndarray:
    """The codes that get a plane of their own."""
    if len(counts) <= most:
        return np.arange(len(counts))
    common = np.flatnonzero(counts >= items * _FREQUENT)
    return common[np.argsort(-counts[common], kind="stable")[:most]]


def _signatures(values: int, planes: int, hashes: int) -> np.ndarray:
    """A random set of planes for each value, int32 [values, hashes]. Two share one only if there are too few."""
    total = math.comb(planes, hashes)
    ranks = np.random.default_rng(0).choice(total, min(values, total), replace=False)
    chosen = np.empty((len(ranks), hashes), np.int32)
    for size in range(hashes, 0, -1):  # the combinatorial number system
        below = np.array([math.comb(plane, size) for plane in range(planes)])
        chosen[:, size - 1] = np.searchsorted(below, ranks, side="right") - 1
        ranks -= below[chosen[:, size - 1]]
    return np.resize(chosen, (values, hashes))


def _encode_column(attribute: Attribute, first_value: int, first_plane: int, settings: FilterConfig) -> EncodedColumn:
    numbers = decimals(attribute.values)
    order = np.argsort(numbers, kind="stable")  # NaN sorts last
    code_of = np.empty(len(order), np.int32)
    code_of[order] = np.arange(len(order))
    codes, lengths = code_of[attribute.codes], np.diff(attribute.offsets)
    scalar = bool((lengths == 1).all())  # the usual column, which needs few passes
    cells, lists = (codes, from_lengths([], [])) if scalar else _cells(codes, lengths)
    number_count = int(np.count_nonzero(~np.isnan(numbers)))

    def per_item(flags: np.ndarray) -> np.ndarray:
        return flags if scalar else np.diff(np.concatenate([[0], np.cumsum(flags)])[attribute.offsets])

    masks: list[np.ndarray] = []

    def plane_of(mask: np.ndarray) -> int:
        if mask.all():
            return 0
        if not masks or not np.array_equal(mask, masks[-1]):
            masks.append(mask)
        return first_plane + len(masks) - 1

    present = plane_of(attribute.present)
    numeric = plane_of(attribute.present & (per_item(codes >= number_count) == 0))

    frequent = _frequent(np.bincount(codes, minlength=len(order)), len(lengths), settings.exact_planes)
    exact = first_plane + len(masks)
    bloom = exact + len(frequent)
    signatures = np.empty((len(order), settings.bloom_hashes), np.int32)
    signatures[frequent] = np.arange(exact, bloom)[:, None]
    rare = np.ones(len(order), bool)
    rare[frequent] = False
    width, collides = 0, False
    if rare_count := int(rare.sum()):
        per_item_rare = per_item(rare[codes])
        width = round(settings.bloom_bits * max(1, per_item_rare.sum() / max(1, np.count_nonzero(per_item_rare))))
        width = min(max(width, settings.bloom_hashes), _MAX_BLOOM_PLANES)
        signatures[rare] = bloom + _signatures(rare_count, width, settings.bloom_hashes)
        collides = per_item_rare.max() > 1 or rare_count > math.comb(width, settings.bloom_hashes)

    column = FilterColumn(first_value, number_count, present, numeric, bloom, int(len(lists.values) > 0), int(collides))
    values = attribute.values.take(order)
    return EncodedColumn(column, values, numbers[order], signatures, cells, lists, masks, range(exact, bloom + width))


def encode_columns(attributes: list[Attribute], settings: FilterConfig) -> list[EncodedColumn]:
    columns = []
    first_value, first_plane = 0, 1  # plane 0 is the live mask
    for attribute in attributes:
        columns.append(_encode_column(attribute, first_value, first_plane, settings))
        first_value, first_plane = first_value + len(attribute.values), columns[-1].planes.stop
    return columns


def build_compiler(names: list[str], columns: list[EncodedColumn], hashes: int) -> FilterCompiler:
    prefixes = pa.array([column_prefix(index) for index in range(len(columns))], pa.large_string())
    owners = np.repeat(np.arange(len(columns)), [len(column.values) for column in columns])
    values = pa.concat_arrays([pa.array([], pa.large_string()), *(column.values for column in columns)])
    return FilterCompiler(
        names,
        value_table(prefixes.take(owners), values),
        torch.tensor([column.column for column in columns], dtype=torch.int64).view(-1, len(FilterColumn._fields)),
        torch.from_numpy(np.concatenate([np.zeros(0), *(column.numbers for column in columns)])),
        torch.from_numpy(np.concatenate([np.zeros((0, hashes), np.int32), *(c.signatures for c in columns)])),
    )
