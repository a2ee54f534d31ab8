"""A call's upserts as edits, and an item's status, from what the default version says. This does not import torch."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.digests import content_digests
from silvergrace.catalog.rows import CONTENT, PRESENCE, ItemContent, Row, as_list, typed_value
from silvergrace.errors import InputError
from silvergrace.live.edits import (
    Change,
    Edit,
    ItemState,
    MergedItem,
    PublishedRow,
    deleted,
    latest_edit,
    merge,
    settle,
    upserted,
)
from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.text.messages import shown
from silvergrace.text.times import moment

_NO_CONTENT = ItemContent(int(content_digests(1, None, None, None)[0]))


class Upserts(NamedTuple):
    """The changes that a call's rows make, and how many of them made a new item or were skipped."""

    changes: list[Change]
    created: int
    skipped: int
    in_place: int = 0  # the rows of a feed that needed no `Change`

    def counts(self) -> dict[str, int]:
        updated = len(self.changes) - self.created + self.in_place
        return {"created": self.created, "updated": updated, "skipped": self.skipped}


def plan_upserts(
    rows: Sequence[Row],
    edits: Mapping[str, Edit],
    published_rows: Sequence[PublishedRow],
    version: VersionTimes,
    at: int,
    create: bool,
) -> Upserts:
    """Turns rows into changes, given the items' earlier `edits` and what the default `version` has of each."""
    changes, created = [], 0
    for number, (row, published) in enumerate(zip(rows, published_rows, strict=True)):
        edit = latest_edit(edits, row.item_id, published)
        if merge(edit, published, version).served is None:
            if not create:
                continue
            created, row = created + 1, Row(row.item_id, row.values, row.content or _NO_CONTENT)
        edit = upserted(edit, row, published, version, at)
        changes.append(Change(row.item_id, edit, number, row.content is not None))
        if "start" in row.values or "end" in row.values:
            whole = "start" in row.values and "end" in row.values
            start, end = (row if whole else Row(row.item_id, merge(edit, published, version).values or {})).flight()
            if start >= end:
                raise InputError(
                    f"items[{number}], field {'end' if 'end' in row.values else 'start'}: item {shown(row.item_id)} "
                    f"could never be served, as it would run from {moment(start)} until {moment(end)}. Give both."
                )
    return Upserts(changes, created, len(rows) - len(changes))


def plan_deletes(
    ids: Sequence[str],
    edits: Mapping[str, Edit],
    published_rows: Sequence[PublishedRow] | None,
    version: VersionTimes,
    at: int,
) -> list[Change]:
    """Turns deletes into changes. There are no `published_rows` while the default version cannot be asked."""
    found = zip(ids, itertools.repeat(None) if published_rows is None else published_rows)
    return [
        Change(item_id, deleted(latest_edit(edits, item_id, published), published, version, at))
        for item_id, published in found
    ]


def plan_settling(
    ids: Sequence[str], edits: Mapping[str, Edit], published_rows: Sequence[PublishedRow], version: VersionTimes
) -> list[Change]:
    """The edits that change once `version` is the default, and those that only its file holds."""
    changes = (
        Change(item_id, settle(latest_edit(edits, item_id, published), published, version))
        for item_id, published in zip(ids, published_rows)
    )
    return [change for change in changes if change.edit != edits.get(change.item_id)]


def describe_items(
    found: Sequence[tuple[str, ItemState]],
    edits: Mapping[str, Edit],
    version: VersionTimes,
    paused_among: Callable[[Names], Names],
) -> list[dict[str, Any]]:
    """The status, the row and the edited columns of each item that the catalog has. An unknown id is left out."""
    known, names = [], list[Names]()
    for item_id, state in found:
        edit = latest_edit(edits, item_id, state.published)
        if (merged := merge(edit, state.published, version)).values is not None or merged.deleted:
            row = Row(item_id, edit.rest if merged.values is None else merged.values)
            known.append((row, edit, merged, state))
            names.append(Names([item_id], *(list(row.values.get(column) or ()) for column in OWNERS)))
    every = (list(dict.fromkeys(id for one in names for id in one[field])) for field in range(len(Names._fields)))
    paused = list(map(set, paused_among(Names(*every))))
    return [_describe(*item, not all(map(set.isdisjoint, paused, one))) for item, one in zip(known, names)]


def _describe(row: Row, edit: Edit, merged: MergedItem, found: ItemState, is_paused: bool) -> dict[str, Any]:
    start, end = row.flight()
    reasons = {
        "deleted": merged.deleted,
        "withheld": found.withheld is not None,
        "paused": is_paused,
        "out_of_flight": not start <= time.time() < end,
        "serving": True,
    }
    item = {
        "item_id": row.item_id,
        "title": (merged.content.text if merged.content else found.title) or None,
        "targeting": row.targeting or None,
        "start": moment(start),
        "end": moment(end),
        **{name: typed_value(row.values[name], name in found.texts) for name in row.attributes()},
    }
    item |= {name: as_list(item[name]) for name in found.lists if name in item}
    edited = [column for column in merged.held if column not in (CONTENT, PRESENCE)]
    if CONTENT in merged.held and (content := edit.content) is not None:
        parts = {"title": content.text, "embedding": content.embedding, "sid": content.sid}
        edited += [name for name, part in parts.items() if part]
    status = next(status for status, holds in reasons.items() if holds)
    return {"status": status, "item": item, "edited": sorted(edited)}
