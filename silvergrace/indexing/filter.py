"""Gives each column's values their codes and planes, and builds the FilterCompiler."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.reader.cells import TEXT, repeats
from silvergrace.config import FilterConfig
from silvergrace.indexing.circles import NOWHERE, points_of
from silvergrace.indexing.normal_forms import forms_of
from silvergrace.indexing.numbers import decimals
from silvergrace.indexing.ragged import Ragged, concatenate, distinct_rows, from_lengths
from silvergrace.indexing.strings import join_keys, value_table
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_rules import FilterColumn, column_prefix, form_prefix
from silvergrace.rules.kinds import has_spellings, is_text, no_version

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
    masks: list[np.ndarray]  # bool [N]: the first of its planes, for present, numeric and located where they are needed
    planes: range  # and the rest, for its values
    forms: tuple[pa.Array, np.ndarray] | None  # the distinct normal forms, and the first code of each
    spelt: np.ndarray | None  # as `cells`, which then hold only those codes
    points: np.ndarray | None  # int32 [3, N]

    def further_cells(self) -> int:
        """How many rows it takes after those of all the columns."""
        return (self.spelt is not None) + 3 * (self.points is not None)


class _Start(NamedTuple):
    """Where a column's parts begin."""

    column: int
    value: int
    plane: int
    further: int  # among the cells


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


def _sorted_values(values: pa.Array, kind: str) -> tuple[np.ndarray, np.ndarray, pa.Array | None, int]:
    """The order of the codes; by code, the numbers and any normal forms; and how many of the codes have an order."""
    if not has_spellings(kind):
        numbers = decimals(values)
        order = np.argsort(numbers, kind="stable")  # NaN sorts last
        return order, numbers[order], None, int(np.count_nonzero(~np.isnan(numbers)))
    forms = forms_of(values, kind)
    order = pc.sort_indices(forms).to_numpy().astype(np.int64)
    versions = pc.less(forms, no_version()).true_count if kind == "version" else 0
    return order, np.full(len(order), np.nan), forms.take(order), versions


def _encode_column(attribute: Attribute, kind: str, start: _Start, settings: FilterConfig) -> EncodedColumn:
    order, numbers, normal, number_count = _sorted_values(attribute.values, kind)
    code_of = np.empty(len(order), np.int32)
    code_of[order] = np.arange(len(order))
    codes, lengths = code_of[attribute.codes], np.diff(attribute.offsets)
    scalar = bool((lengths == 1).all())  # the usual column, which needs few passes
    cells, lists = (codes, from_lengths([], [])) if scalar else _cells(codes, lengths)
    points = None if scalar or normal is not None else points_of(numbers, codes, attribute.offsets)
    forms, spelt = None, None
    if normal is not None:
        encoded = normal.dictionary_encode()
        forms = encoded.dictionary, np.flatnonzero(~repeats(encoded.indices.to_numpy()))
        if len(encoded.dictionary) < len(normal):
            codes = forms[1].astype(np.int32)[encoded.indices.to_numpy()][codes]
            spelt, (cells, merged) = cells, _cells(codes, lengths)
            cells[cells < -1] -= len(lists.offsets) - 1
            lists = concatenate([lists, merged])

    def per_item(flags: np.ndarray) -> np.ndarray:
        return flags if scalar else np.diff(np.concatenate([[0], np.cumsum(flags)])[attribute.offsets])

    masks: list[np.ndarray] = []

    def plane_of(mask: np.ndarray) -> int:
        if mask.all():
            return 0
        if not masks or not np.array_equal(mask, masks[-1]):
            masks.append(mask)
        return start.plane + len(masks) - 1

    present = plane_of(attribute.present)
    numeric = plane_of(attribute.present & (per_item(codes >= number_count) == 0))
    located = 0 if points is None else plane_of(points[0] != NOWHERE)

    frequent = _frequent(np.bincount(codes, minlength=len(order)), len(lengths), settings.exact_planes)
    exact = start.plane + len(masks)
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

    has_lists = int(len(lists.values) > 0)
    further = start.column if spelt is None else start.further, -1 if points is None else start.further
    column = FilterColumn(
        start.value, number_count, present, numeric, bloom, has_lists, int(collides), *further, located
    )
    values, planes = attribute.values.take(order), range(exact, bloom + width)
    return EncodedColumn(column, values, numbers, signatures, cells, lists, masks, planes, forms, spelt, points)


def encode_columns(
    attributes: Mapping[str, Attribute], settings: FilterConfig, kinds: Mapping[str, str]
) -> list[EncodedColumn]:
    columns, start = [], _Start(0, 0, 1, len(attributes))  # plane 0 is the live mask
    for name, attribute in attributes.items():
        columns.append(last := _encode_column(attribute, kinds.get(name, ""), start, settings))
        start = _Start(
            len(columns), start.value + len(last.values), last.planes.stop, start.further + last.further_cells()
        )
    return columns


def text_columns(attributes: Mapping[str, Attribute], kinds: Mapping[str, str]) -> list[str]:
    """A compiler's `texts`. A declared type counts for more than the table's."""
    found = {name for name, column in attributes.items() if column.is_text and name not in kinds}
    return sorted({*found, *OWNERS, *(name for name, kind in kinds.items() if is_text(kind))})


def build_compiler(
    names: list[str], columns: list[EncodedColumn], hashes: int, kinds: dict[str, str], texts: list[str]
) -> FilterCompiler:
    prefixes = pa.array([column_prefix(index) for index in range(len(columns))], pa.large_string())
    owners = np.repeat(np.arange(len(columns)), [len(column.values) for column in columns])
    values = pa.concat_arrays([pa.array([], pa.large_string()), *(column.values for column in columns)])
    forms = [
        (join_keys(pa.scalar(form_prefix(index), TEXT), one.forms[0]), one.column.first + one.forms[1])
        for index, one in enumerate(columns)
        if one.forms is not None
    ]
    return FilterCompiler(
        names,
        value_table(prefixes.take(owners), values, forms),
        torch.tensor([column.column for column in columns], dtype=torch.int64).view(-1, len(FilterColumn._fields)),
        torch.from_numpy(np.concatenate([np.zeros(0), *(column.numbers for column in columns)])),
        torch.from_numpy(np.concatenate([np.zeros((0, hashes), np.int32), *(c.signatures for c in columns)])),
        kinds,
        texts,
    )
