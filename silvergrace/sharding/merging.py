"""From each shard's best items for a request to the set's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from silvergrace.runtime.id_slots import read_slots
from silvergrace.runtime.index import SEVERAL

_TIE = 1e-5  # shards round a Semantic ID's log-probability differently, by less than this


class ShardHits(msgspec.Struct, array_like=True, tag=True, gc=False):
    """One shard's items for one request."""

    scores: bytes  # float32
    sources: bytes  # int8
    ids: bytes | list[str]  # rows of `id_slots`, where the shard has them
    matches: bytes | None  # float32: what orders items that tie, if anything does
    groups: list[str | None] | None  # under a cap, each item's value in its column
    fields: dict[str, list[Any]] | None = None


class MergedHits(NamedTuple):
    """A whole set's items for one request, best first."""

    scores: np.ndarray
    sources: np.ndarray
    ids: np.ndarray  # rows of `id_slots` as uint8 [any, bytes], or else objects [any]
    fields: dict[str, np.ndarray] | None  # of objects

    def pick(self, places: np.ndarray) -> "MergedHits":
        fields = None if self.fields is None else {name: values[places] for name, values in self.fields.items()}
        return MergedHits(self.scores[places], self.sources[places], self.ids[places], fields)

    def listed_fields(self) -> dict[str, list[Any]] | None:
        return None if self.fields is None else {name: values.tolist() for name, values in self.fields.items()}

    def names(self) -> list[str]:
        return read_slots(self.ids) if self.ids.ndim == 2 else self.ids.tolist()


def merge(parts: Sequence[ShardHits], k: int, cap: int) -> MergedHits:
    """The set's best k under the cap, from each shard's best k under it. None can be missing from those."""
    merged, groups = in_order(parts)
    return merged.pick(within_cap(groups, len(merged.scores), cap)[:k])


def in_order(parts: Sequence[ShardHits]) -> tuple[MergedHits, list[str | None] | None]:
    """All the parts' items, and their groups."""
    scores = np.frombuffer(b"".join(part.scores for part in parts), np.float32)
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    if matches := b"".join(part.matches or b"" for part in parts):
        ties = np.cumsum(np.diff(scores, prepend=scores[0]) < -_TIE)
        order = order[np.lexsort((-np.frombuffer(matches, np.float32)[order], ties))]
    sources = np.frombuffer(b"".join(part.sources for part in parts), np.int8)
    groups = None
    if any(part.groups for part in parts):
        every = [group for part in parts for group in part.groups or [None] * len(part.sources)]
        groups = [every[at] for at in order.tolist()]
    fields = None if parts[0].fields is None else {name: _field(parts, name)[order] for name in parts[0].fields}
    return MergedHits(scores, sources[order], _ids(parts)[order], fields), groups


def within_cap(groups: list[str | None] | None, count: int, cap: int) -> np.ndarray:
    """The places of the items that have fewer than `cap` of their group ahead of them."""
    if groups is None:
        return np.arange(count)
    seen, places = Counter[str | None](), []
    for place, group in enumerate(groups):
        seen[group] += 1
        if group is None or (group != SEVERAL and seen[group] <= cap):
            places.append(place)
    return np.array(places, np.int64)


def _field(parts: Sequence[ShardHits], name: str) -> np.ndarray:
    return np.fromiter((value for part in parts for value in (part.fields or {})[name]), object)


def _ids(parts: Sequence[ShardHits]) -> np.ndarray:
    """All the parts' ids, as `MergedHits` holds them. Each shard's slots are as wide as its longest id."""
    blocks = [
        np.array(part.ids, object)
        if isinstance(part.ids, list)
        else np.frombuffer(part.ids, np.uint8).reshape(len(part.sources), -1)
        for part in parts
        if part.sources
    ]
    if not blocks or any(block.ndim == 1 for block in blocks):
        return np.array([id for block in blocks for id in (block if block.ndim == 1 else read_slots(block))], object)
    slots, first = np.zeros((sum(map(len, blocks)), max(block.shape[1] for block in blocks)), np.uint8), 0
    for block in blocks:
        rows, first = slots[first : first + len(block)], first + len(block)
        rows[:, : block.shape[1] - 1], rows[:, -1] = block[:, :-1], block[:, -1]
    return slots
