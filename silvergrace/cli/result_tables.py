"""The responses of a batch job as columns, made from the device's arrays with no Python object for each result."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import TEXT
from silvergrace.errors import InputError
from silvergrace.layers.codec.fields import field_name, reserved_fields
from silvergrace.live.listing import id_array
from silvergrace.live.served_columns import ServedColumn, column_type
from silvergrace.request.response import source_names
from silvergrace.rules.canonical import canonicalize
from silvergrace.runtime.engine import Engine, Pending, mode_of
from silvergrace.runtime.fields import read_fields
from silvergrace.runtime.index import IndexSnapshot
from silvergrace.text.messages import shown

_SOURCES = pa.array(source_names())


class ResultTables:
    """Makes the tables of one result, which all have its `schema`."""

    def __init__(self, engine: Engine, user_id: pa.DataType, named: Sequence[str]) -> None:
        """`named` are the names in the requests' `fields`. One that the model lacks gets no column."""
        self._version = engine.manifest["model_version"]
        kinds = {name: _field_type(engine, field_name(name)) for name in named}
        self.fields = {name: kind for name, kind in kinds.items() if kind is not None}
        columns = {"user_id": user_id, "ids": pa.list_(TEXT), "scores": pa.list_(pa.float32())}
        columns |= {"sources": pa.list_(pa.string()), "mode": pa.string(), "model_version": pa.string()}
        if self.fields:
            columns["fields"] = pa.struct({name: pa.list_(kind) for name, kind in self.fields.items()})
        self.schema = pa.schema(columns | {"error": TEXT})

    def table(self, user_ids: pa.Array, errors: list[str | None], pending: Pending, order: list[int]) -> pa.Table:
        """Waits for the device. The rows without an error are the requests of `pending` at the places `order`."""
        found = pending.running.wait()
        hits, requests = [found[at] for at in order], [pending.requests[at] for at in order]
        failed = np.array([error is not None for error in errors], bool)
        counts = np.zeros(len(errors) + 1, np.int32)
        counts[1:][~failed] = [len(one.rows) for one in hits]
        offsets, mask = counts.cumsum(dtype=np.int32), pa.array(failed)
        by_row = pa.array((~failed).cumsum() - 1, mask=failed)

        def joined(name: str, kind: type) -> np.ndarray:
            return np.concatenate([np.zeros(0, kind), *(getattr(one, name) for one in hits)])

        results = (
            _read_ids(pending.snapshot, joined("rows", np.int32)),
            pa.array(joined("scores", np.float32)),
            _SOURCES.take(joined("sources", np.int8)),
        )
        columns = [
            user_ids.cast(self.schema.types[0]),
            *(pa.ListArray.from_arrays(offsets, cells, mask=mask) for cells in results),
            pa.array(list(map(mode_of, requests)), pa.string()).take(by_row),
            pa.array([self._version]).take(pc.multiply(by_row, 0)),
        ]
        if self.fields:
            given = [read_fields(pending.snapshot, one.encoded, its) or {} for one, its in zip(requests, hits)]
            lists = [_field_lists(name, [one.get(name) for one in given], kind) for name, kind in self.fields.items()]
            columns.append(pa.StructArray.from_arrays(lists, list(self.fields)).take(by_row))
        return pa.table([*columns, pa.array(errors, TEXT)], schema=self.schema)


def _read_ids(snapshot: IndexSnapshot, rows: np.ndarray) -> pa.Array:
    places = [np.flatnonzero((rows >= segment.first) & (rows < segment.end)) for segment in snapshot.segments]
    parts = [
        id_array(one.positions).take(rows[at] - one.first).cast(TEXT) for one, at in zip(snapshot.segments, places)
    ]
    if len(parts[0]) == len(rows):
        return parts[0]
    order = np.empty(len(rows), np.int64)
    order[np.concatenate(places)] = np.arange(len(rows))
    return pa.concat_arrays(parts).take(order)


def _field_type(engine: Engine, name: str) -> pa.DataType | None:
    """The type of a field's values. Numbers are float64 where that is exact, as a feed may bring a fraction."""
    snapshot = engine.snapshot
    if name in snapshot.encoding.estimates:
        return pa.float32()
    if name not in snapshot.columns():
        return TEXT if name in reserved_fields() else None
    parts = [ServedColumn(segment, name) for segment in snapshot.segments if name in segment.filters.names]
    return column_type(parts, floats=True)


def _field_lists(name: str, lists: list[list[Any] | None], kind: pa.DataType) -> pa.Array:
    """One field of some responses. In a column that only upserts brought, each value has a type of its own."""
    if not pa.types.is_nested(kind):
        try:
            return pa.array(lists, pa.list_(kind))
        except (pa.ArrowException, OverflowError):
            pass
    cells = list(chain.from_iterable(filter(None, lists)))
    try:
        if pa.types.is_nested(kind):
            keys = [
                None if one is None else list(map(canonicalize, one if type(one) is list else [one])) for one in cells
            ]
            values = pa.array(keys, pa.large_list(TEXT)).cast(kind)
        else:
            values = pa.array([None if one is None else canonicalize(one) for one in cells], TEXT).cast(kind)
    except (pa.ArrowException, TypeError):
        raise InputError(f"an upsert has changed the type of the field {shown(name)}. Run this again.") from None
    offsets = np.append(0, np.cumsum([len(one or ()) for one in lists])).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([one is None for one in lists], pa.bool_()))
