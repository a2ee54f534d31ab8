"""Applies a host's upserts and deletes to the items table, as the host would apply them to a model of that table."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from msgspec.structs import replace

from silvergrace.catalog.columns import Items, join_items
from silvergrace.catalog.reader.cells import TEXT, flags
from silvergrace.catalog.rows import (
    ItemContent,
    Row,
    contents_of,
    items_of,
    same_values,
    sid_column,
    split_cells,
    values_of,
)
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.items import embed_items
from silvergrace.indexing.embedding.sids import given_sids
from silvergrace.indexing.sid_tokens import token_ids
from silvergrace.layers.retriever import Retriever
from silvergrace.live.changes import plan_settling
from silvergrace.live.edits import Edit, HostEdits, PublishedRow, folded, merge
from silvergrace.live.encodings import RowEncoder
from silvergrace.live.published import PublishedItems
from silvergrace.live.times import VersionTimes
from silvergrace.publish.tables import Source
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.text.messages import shown

log = logging.getLogger("silvergrace")

_ADVICE = "Upsert the item again or delete it, or give --catalog-as-of for a table that is newer than the edit."


class Edited(NamedTuple):
    """An items table with a host's edits, which the command hands to `build` in place of the table."""

    table: Source
    edits: HostEdits


def as_served(edits: dict[str, Edit], shards: Iterable[Retriever], version: VersionTimes) -> dict[str, Edit]:
    """The edits as a host would have them, once this model was its default.

    It would learn what the edits of schema 1 replaced, and take up the folded ones that it has no record of.
    """
    unmet = dict.fromkeys((item_id for item_id, edit in edits.items() if not edit.seen and edit.cells), PublishedRow())
    for module in shards if unmet or version.folds else ():
        items = PublishedItems(module, TextIndex(module.codec.ids))
        ids = [*unmet, *(item_id for item_id in items.folded_ids() if item_id not in edits)]
        unmet |= {item_id: row for item_id, row in zip(ids, items.published_rows(ids)) if row != PublishedRow()}
    return edits | {
        change.item_id: change.edit for change in plan_settling(list(unmet), edits, list(unmet.values()), version)
    }


class Fold:
    """Applies a host's edits of the model `module` to the table of a new version."""

    def __init__(self, edits: Mapping[str, Edit], module: Retriever, config: Config) -> None:
        self._edits, self._checker = edits, RowEncoder(module, config)
        self._encoder, self._text_model, self._codes = module.item_encoder, config.content.model, self._checker.codes
        self._marks = config.columns.marks(config.columns.items)

    def apply(self, table: Items, version: VersionTimes, device: torch.device) -> Items:
        """The table's rows that no edit changes, and then the edited ones."""
        rows, changed, records = self._merge(table, version)
        if not changed:
            return dataclasses.replace(table, folded=records)
        kept = np.flatnonzero(~flags(pc.is_in(table.ids, pa.array(changed, TEXT))))
        if not len(kept) and not rows:
            raise InputError(f"every item of {table.name} has been deleted on the host. Give a newer table.")
        columns = list(dict.fromkeys([*table.attributes, *(name for row in rows for name in row.attributes())]))
        new = items_of(rows, columns, content=True)
        picks = np.concatenate([kept, len(table.ids) + np.arange(len(rows))])
        rules = pa.array([row.targeting or None for row in rows], TEXT)
        targeting = pa.nulls(len(table.ids), TEXT) if table.targeting is None else table.targeting
        digests = np.array([_content(row).digest for row in rows], np.int64)
        sid, tokens = (
            self._tokens(table, kept, rows)
            if self._checker.lexicon
            else (self._sids(table, kept, rows, device), table.sid_tokens)
        )
        return dataclasses.replace(
            join_items(table, new, picks, columns),
            text=None if table.text is None else _texts(table.text, kept, new.text),
            embedding=self._embedding(table, kept, rows),
            sid=sid,
            sid_tokens=tokens,
            targeting=_texts(targeting, kept, rules),
            name=f"{table.name} with the host's edits",
            digests=None if table.digests is None else _arrays(table.digests, kept, digests),
            folded=records,
        )

    def _merge(self, table: Items, version: VersionTimes) -> tuple[list[Row], list[str], dict[str, bytes]]:
        """The edited items' rows, each with content; their ids and the deleted ones'; and the result's `folded`."""
        places = pc.index_in(pa.array(list(self._edits), TEXT), table.ids).fill_null(-1).to_numpy()
        listed = iter(values_of(table, places[places >= 0]))
        single = {name for name, column in table.attributes.items() if np.diff(column.offsets).max() <= 1}
        rows, changed, records, overridden = list[Row](), [], {}, 0
        unchanged: dict[int, int] = {}  # of the rows that keep their content, their places in the table
        for (item_id, edit), at in zip(self._edits.items(), places.tolist()):
            base = next(listed) if at >= 0 else None
            merged = merge(edit, PublishedRow(base, base), version)
            overridden += bool(merged.overridden)
            if merged.held or merged.deleted:
                records[item_id] = msgspec.json.encode((base, folded(edit, merged)))
            if (values := merged.served) is None:
                changed += [item_id] * (base is not None)
            elif base is None or not same_values(values, base):
                row = Row(item_id, split_cells(values, self._marks), merged.content)
                if fault := self._checker.fault(row, single):
                    raise InputError(f"the upserted item {shown(item_id)}, {fault} {_ADVICE}")
                unchanged |= {len(rows): at} if merged.content is None else {}
                rows.append(row)
                changed.append(item_id)
        for index, content in zip(unchanged, contents_of(table, np.array(list(unchanged.values()), np.int64))):
            rows[index] = replace(rows[index], content=content)
        counts = len(rows), len(changed) - len(rows), overridden
        log.info("Folding %d upserts and %d deletes. The table overrides edits of %d items.", *counts)
        return rows, changed, records

    def _embedding(self, table: Items, kept: np.ndarray, rows: list[Row]) -> np.ndarray | None:
        if table.embedding is None or (self._encoder is not None and self._encoder.content.source != "embedding"):
            return None
        vectors, old = [np.frombuffer(_content(row).embedding or b"", np.float32) for row in rows], table.embedding
        for row, vector in zip(rows, vectors):
            if len(vector) != old.shape[1]:
                raise InputError(
                    f"the upserted item {shown(row.item_id)}, field embedding: {len(vector)} numbers, but "
                    f"{table.name} has {old.shape[1]}. {_ADVICE}"
                )
        return _arrays(old, kept, np.reshape(vectors, (len(rows), old.shape[1])))

    def _tokens(self, table: Items, kept: np.ndarray, rows: list[Row]) -> tuple[np.ndarray | None, tuple[str, ...]]:
        """The `sid` column and its tokens for a pretrained decoder, whose every row has them."""
        assert self._checker.lexicon is not None
        token_ids(self._checker.lexicon, table)  # which refuses a faulty column by the table's own rows
        assert table.sid is not None
        new, tokens = sid_column([_content(row).sid or () for row in rows], table.sid_tokens)
        return _arrays(table.sid, kept, table.sid[:0] if new is None else new), tokens

    def _sids(self, table: Items, kept: np.ndarray, rows: list[Row], device: torch.device) -> np.ndarray | None:
        """The `sid` column. Where only some items bring a SID, the others get the one that the model would give."""
        encoder, has_sid = self._encoder, np.array([_content(row).sid is not None for row in rows], bool)
        if encoder is None or not self._codes or (table.sid is None and not has_sid.any()):
            return None

        def sids(items: Items) -> np.ndarray:
            if items.sid is not None:
                return given_sids(items, self._codes).int().numpy()
            return embed_items(encoder, self._codes, items, self._text_model, device).sids.int().cpu().numpy()

        old, new = sids(table), np.empty((len(has_sid), len(self._codes)), np.int32)
        for group in filter(len, (np.flatnonzero(has_sid), np.flatnonzero(~has_sid))):
            new[group] = sids(items_of([rows[index] for index in group], encoder.content.columns(), content=True))
        return _arrays(old, kept, new)


def _content(row: Row) -> ItemContent:
    assert row.content is not None
    return row.content


def _texts(old: pa.Array, kept: np.ndarray, new: pa.Array) -> pa.Array:
    return pa.concat_arrays([old.take(kept), new])


def _arrays(old: np.ndarray, kept: np.ndarray, new: np.ndarray) -> np.ndarray:
    joined = np.empty((len(kept) + len(new), *old.shape[1:]), old.dtype)
    old.take(kept, 0, joined[: len(kept)], "clip")  # in this mode, without a third copy
    joined[len(kept) :] = new
    return joined
