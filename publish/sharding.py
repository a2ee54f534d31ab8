"""Splits a catalog, with its vectors, among shards."""

import dataclasses
import zlib

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from silvergrace.errors import InputError
from silvergrace.items.records import Attribute, Items
from silvergrace.publish.training.trained import Trained

_CHUNK = 1 << 16  # ids


def homes_of(ids: pa.LargeStringArray, count: int) -> np.ndarray:
    """`shard_of` for each id."""
    homes, raw = np.empty(len(ids), np.uint32), ids.cast(pa.large_binary())
    for start in range(0, len(ids), _CHUNK):
        some = raw.slice(start, _CHUNK).to_numpy(zero_copy_only=False)
        homes[start : start + _CHUNK] = np.fromiter(map(zlib.crc32, some), np.uint32, len(some)) % count
    return homes


def split_rows(items: Items, count: int) -> list[np.ndarray]:
    """Each shard's indexes into `items`, ascending."""
    if count > len(items.ids):
        raise InputError(f"--shards {count}: {items.name} has only {len(items.ids):,} items. Give fewer shards.")
    homes = homes_of(items.ids, count)
    sizes = np.bincount(homes, minlength=count)
    if not sizes.all():
        raise InputError(
            f"--shards {count}: an item's id decides its shard, and none of the {len(homes):,} items of {items.name} "
            f"falls in shard {sizes.argmin()}. Give fewer shards."
        )
    return np.split(homes.argsort(kind="stable"), sizes.cumsum()[:-1])


def take_items(items: Items, rows: np.ndarray) -> Items:
    """With every column, but without the embeddings and SIDs, which `take_source` gives."""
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
    )


def take_source(source: Trained | Tensor, rows: np.ndarray) -> Trained | Tensor:
    def take(tensor: Tensor) -> Tensor:
        return tensor[torch.from_numpy(rows)]

    if isinstance(source, Tensor):
        return take(source)
    return dataclasses.replace(
        source, vectors=take(source.vectors), sids=take(source.sids), entries=take(source.entries)
    )


def _take_cells(column: Attribute, rows: np.ndarray) -> Attribute:
    """A value that none of the rows holds is dropped."""
    lists = pa.LargeListArray.from_arrays(column.offsets, column.codes).take(rows)
    used = lists.flatten().dictionary_encode()
    values, codes = column.values.take(used.dictionary), used.indices.to_numpy()
    return Attribute(values, codes, lists.offsets.to_numpy(), column.present[rows])
