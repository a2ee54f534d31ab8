"""A checked catalog by column, and selections of its rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.catalog.dumps import DumpHeader


@dataclass(frozen=True)
class Attribute:
    """One column, dictionary-encoded. Row i holds `values[c] for c in codes[offsets[i]:offsets[i + 1]]`."""

    values: pa.LargeStringArray  # distinct canonical keys
    codes: np.ndarray  # int32
    offsets: np.ndarray  # int64 [rows + 1]
    present: np.ndarray  # bool [rows]: false for null, true for an empty list
    is_text: bool = False  # whether the table's column was, though its keys may spell numbers


class ContentColumns(NamedTuple):
    """The fields of `Items` that make the items' vectors."""

    text: pa.LargeStringArray | None
    embedding: np.ndarray | None
    sid: np.ndarray | None
    digests: np.ndarray
    sid_tokens: tuple[str, ...]


@dataclass(frozen=True)
class Items:
    """The checked items table, by column."""

    ids: pa.LargeStringArray  # [N], distinct
    text: pa.LargeStringArray | None  # [N], "" where a row has none
    embedding: np.ndarray | None  # float32 [N, D], finite
    sid: np.ndarray | None  # int32 [N, L]. A value v below 0 stands for `sid_tokens[~v]`.
    targeting: pa.LargeStringArray | None  # [N], null for everyone; not parsed yet
    start: np.ndarray  # float64 [N], Unix seconds, -inf where open
    end: np.ndarray  # float64 [N], +inf where open
    attributes: dict[str, Attribute]  # by folded name
    name: str  # the file, for messages
    locate: Callable[[int, str], str]  # (index, field) -> "items.csv, row 7, field targeting"
    digests: np.ndarray | None = None  # int64 [N]: the `content_digests` of the table's own cells
    folded: Mapping[str, bytes] = field(default_factory=dict)  # by id, as `SourceTable.folded_rows`
    lacks: tuple[str, ...] = ()  # those of `LIMITS` that the table had no column for
    sid_tokens: tuple[str, ...] = ()  # those that `sid` spells, for a pretrained decoder
    dump: DumpHeader | None = None  # if the table is one, so that `embedding` has retrieval vectors and no content


def take_items(items: Items, rows: np.ndarray) -> Items:
    """Those rows, with every column but the embeddings and SIDs."""
    return Items(
        ids=items.ids.take(rows),
        text=None if items.text is None else items.text.take(rows),
        embedding=None,
        sid=None,
        targeting=None if items.targeting is None else items.targeting.take(rows),
        start=items.start[rows],
        end=items.end[rows],
        attributes={name: _take_cells(column, rows) for name, column in items.attributes.items()},
        name=items.name,
        locate=lambda index, field: items.locate(int(rows[index]), field),
        digests=None if items.digests is None else items.digests[rows],
    )


def join_items(first: Items, second: Items, picks: np.ndarray, columns: Iterable[str]) -> Items:
    """The rows `picks` of `first` followed by `second`, without content or rules. A column that one lacks is null."""
    count, locators = len(first.ids), (first.locate, second.locate)  # which, unlike the items, hold no column

    def locate(index: int, field: str) -> str:
        row = int(picks[index])
        return locators[0](row, field) if row < count else locators[1](row - count, field)

    def column(items: Items, name: str) -> Attribute:
        return items.attributes.get(name) or null_column(len(items.ids))

    return Items(
        ids=pa.concat_arrays([first.ids, second.ids]).take(picks),
        text=None,
        embedding=None,
        sid=None,
        targeting=None,
        start=np.concatenate([first.start, second.start])[picks],
        end=np.concatenate([first.end, second.end])[picks],
        attributes={name: _take_cells(_join(column(first, name), column(second, name)), picks) for name in columns},
        name=first.name,
        locate=locate,
    )


def null_column(count: int) -> Attribute:
    return Attribute(
        pa.array([], pa.large_string()), np.zeros(0, np.int32), np.zeros(count + 1, np.int64), np.zeros(count, bool)
    )


def _join(first: Attribute, second: Attribute) -> Attribute:
    keys = pa.concat_arrays([first.values, second.values]).dictionary_encode()
    codes = keys.indices.to_numpy()[np.concatenate([first.codes, len(first.values) + second.codes])]
    offsets = np.concatenate([first.offsets, first.offsets[-1] + second.offsets[1:]])
    return Attribute(keys.dictionary, codes, offsets, np.concatenate([first.present, second.present]), first.is_text)


def _take_cells(column: Attribute, rows: np.ndarray) -> Attribute:
    """Those rows of a column, without the values that none of them holds."""
    lists = pa.LargeListArray.from_arrays(column.offsets, column.codes).take(rows)
    used = lists.flatten().dictionary_encode()
    values, codes = column.values.take(used.dictionary), used.indices.to_numpy()
    return Attribute(values, codes, lists.offsets.to_numpy(), column.present[rows], column.is_text)
