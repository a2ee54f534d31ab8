"""The pauses and edits of a model in Python, which are kept in memory."""

import threading
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.reader.upserts import read_feed_or_rows
from silvergrace.errors import InputError
from silvergrace.live.catalog import LiveCatalog
from silvergrace.live.changes import describe_items, plan_deletes, plan_upserts
from silvergrace.live.edits import Cell, Change, Edit, PublishedRow, latest_edit
from silvergrace.live.feeds import FeedPlan, plan_feed
from silvergrace.live.number_edits import Numbers
from silvergrace.live.pauses import Names, check_columns, pause_reply, resume_reply
from silvergrace.live.times import VersionTimes
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.index import IndexSnapshot
from silvergrace.text.messages import shown


class Editor:
    """Keeps one model's edits in memory, and applies them as a host does to its versions. Threads may share it."""

    times = VersionTimes()  # of the one version

    def __init__(self, engine: Engine) -> None:
        self.catalog = LiveCatalog(engine)
        self._edits: dict[str, Edit] = {}  # but for what feeds wrote in place, which only the catalog has
        self._turns = 0  # in place of a clock
        self._editing, self._pausing = threading.Lock(), threading.Lock()

    def pause(self, names: Names) -> dict[str, Any]:
        check_columns(names, self.catalog.columns())
        with self._pausing:
            self.catalog.pause(names)
            return pause_reply(names, self.catalog.coverage(names))

    def resume(self, names: Names) -> dict[str, Any]:
        with self._pausing:
            lifted = self._paused_among(names)
            self.catalog.pause(names, False)
            return resume_reply(names, lifted, self.catalog.coverage(names))

    def upsert(self, items: Any, create: bool) -> dict[str, int]:
        catalog = self.catalog
        given = read_feed_or_rows(items, catalog.config.item_columns(), catalog.columns())
        with self._editing:
            at = self._turns + 1
            if isinstance(given, Feed):
                plan = plan_feed(given, catalog.cell_states(given.ids, list(given.numbers)), self.times, at, create)
            else:
                plan = FeedPlan.of_rows(given)
            published_rows = catalog.published.published_rows(ids := [row.item_id for row in plan.rows])
            edits = self._edits_of(ids, published_rows)
            upserts = plan.joined(plan_upserts(plan.rows, edits, published_rows, self.times, at, create))
            self._apply(upserts.changes, plan.numbers, strict=True)
        return upserts.counts()

    def delete(self, ids: Sequence[str]) -> None:
        published_rows = self.catalog.published.published_rows(ids)
        with self._editing:
            edits = self._edits_of(ids, published_rows)
            self._apply(plan_deletes(ids, edits, published_rows, self.times, self._turns + 1), {}, strict=False)

    def warmup(self) -> IndexSnapshot:
        """Prepares a feed and an upsert that are never applied, and returns the upsert's index."""
        with self._editing:
            self.catalog.in_place.warmup()
            return self.catalog.builder.warmup()

    def item(self, item_id: str) -> dict[str, Any]:
        found = self.catalog.find(item_id)
        with self._editing:
            edits = self._edits_of([item_id], [found.published])
        if not (described := describe_items([(item_id, found)], edits, self.times, self._paused_among)):
            raise InputError(f"the catalog has no item {shown(item_id)}.")
        return described[0]

    def _paused_among(self, names: Names) -> Names:
        return Names(*([id for id in ids if id in paused] for ids, paused in zip(names, self.catalog.paused)))

    def _edits_of(self, ids: Sequence[str], published_rows: Sequence[PublishedRow]) -> dict[str, Edit]:
        """The items' whole edits. With one version every edit holds, so what a number replaced is of no use."""
        edits = {id: latest_edit(self._edits, id, published) for id, published in zip(ids, published_rows)}
        for item_id, name, value in self.catalog.edited_in_place(list(ids)):
            edit = edits[item_id]
            rest = {column: one for column, one in edit.rest.items() if column != name}
            edits[item_id] = replace(edit, cells=edit.cells | {name: Cell(value, self._turns)}, rest=rest)
        return edits

    def _apply(self, changes: list[Change], numbers: Numbers, strict: bool) -> None:
        merged, _ = self.catalog.merge_numbers(numbers, self.times)
        self.catalog.commit(self.catalog.prepare(changes, self.times, strict, merged))
        self._edits.update(change[:2] for change in changes)
        self._turns += 1
