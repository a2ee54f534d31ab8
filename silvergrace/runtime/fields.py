"""A response's `fields`. They are read from its snapshot and its pass, so a later edit changes nothing.

A pass gathers its results' cells in its own stream, so no feed comes between the two.
"""

from typing import Any, cast

import numpy as np

from silvergrace.catalog.rows import as_list
from silvergrace.layers.codec.fields import field_name
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.index import IndexSnapshot
from silvergrace.runtime.published import PublishedSegment
from silvergrace.runtime.running import Hits


def read_fields(snapshot: IndexSnapshot, request: PackedRequest, hits: Hits) -> dict[str, list[Any]] | None:
    """The value of each of the request's fields for each of its hits, or None if it has no `fields`."""
    if request.fields is None:
        return None
    fields, lists = {}, cast(PublishedSegment, snapshot.segments[0]).list_columns
    for written in request.fields:
        values = _read_field(snapshot, name := field_name(written), hits)
        fields[written] = list(map(as_list, values)) if name in lists else values
    return fields


def _read_field(snapshot: IndexSnapshot, name: str, hits: Hits) -> list[Any]:
    def by_segment(rows: np.ndarray) -> list[Any]:
        return snapshot.read(rows, lambda segment, positions: segment.read_field(name, positions))

    if name in snapshot.encoding.estimates:
        assert hits.estimates is not None
        return hits.estimates[:, snapshot.encoding.estimates.index(name)].tolist()
    if name == "item_id":
        return snapshot.read_ids(hits.rows)
    if hits.cells is None or name not in hits.cells:
        return by_segment(hits.rows)
    published, cells = cast(PublishedSegment, snapshot.segments[0]), hits.cells[name]
    column, renumbered = published.column_values(name), snapshot.encoding.filters.numbers(name)
    if len(snapshot.segments) == 1 or not (is_fresh := hits.rows >= published.end).any():
        return column.read(cells, hits.rows, renumbered)
    values = column.read(np.where(is_fresh, -1, cells), np.where(is_fresh, 0, hits.rows), renumbered)
    for at, value in zip(np.flatnonzero(is_fresh).tolist(), by_segment(hits.rows[is_fresh])):
        values[at] = value
    return values
