"""A loaded model's catalog: the published one, under pauses and edits.

An edit is prepared while requests are served, and then committed in one step. Until then it changes nothing.
"""

import copy
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from silvergrace.catalog.rows import PRESENCE, Row, Value, split_cells
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.read_back import list_columns
from silvergrace.live.builder import FreshBuilder, Rebuilt
from silvergrace.live.edited_items import EditedItems
from silvergrace.live.edits import Change, ItemState, merge
from silvergrace.live.feeds import BY_ROW, CELL_STATE, IN_PLACE, LACKING
from silvergrace.live.in_place import InPlaceColumns, Rewrite
from silvergrace.live.mask import REPLACED, LiveMask, statuses_of
from silvergrace.live.number_edits import Numbers, number_digests
from silvergrace.live.pauses import Coverage, Names
from silvergrace.live.published import PublishedItems
from silvergrace.live.published_numbers import MergedColumn, merge_numbers, table_digests
from silvergrace.live.reencoding import ReencodingRule
from silvergrace.live.stopped_items import StoppedItems, stopped_after
from silvergrace.live.times import VersionTimes
from silvergrace.live.unsplit_lists import refuse_unsplit
from silvergrace.rules.schema import parse_targeting
from silvergrace.rules.spelling import may_lose_spelling
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.index import Segment


class PreparedEdit(NamedTuple):
    """Some items' edits, ready to be committed."""

    edited: set[str]
    restored: set[str]  # those of them that are served from the published segment
    held: dict[str, list[str]]  # those with an edit that holds, and its columns
    overridden: dict[str, list[str]]  # those with one that this model's table overrode
    numbers: Sequence[MergedColumn]  # of other items
    rewrite: Rewrite | None
    rebuilt: Rebuilt
    masks: dict[Segment, LiveMask]  # of all the segments of its snapshot
    stopped: StoppedItems


class LiveCatalog:
    """Applies pauses and edits to an engine. Threads may share it, but only one may have an edit prepared."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._running = engine, engine.snapshot.executor.running
        self.config = msgspec.convert(engine.manifest["config"], Config)
        self._marks = self.config.columns.marks(self.config.columns.items)
        self._base = engine.snapshot.segments[0]
        with self._running():
            self._masks = {self._base: LiveMask(self._base, engine.module.pipeline.generator)}
        self.published = PublishedItems(engine.module, self._base.positions)
        self._reencoding = ReencodingRule(engine.module.item_encoder, self._marks, self._base.titles)
        self.builder = FreshBuilder(engine, self.published, self.config)
        self.paused: tuple[set[str], ...] = (set(), set(), set())  # as `Names`
        self.withheld: dict[str, str] = {}  # why this model cannot serve some of the upserted items
        self._stopped: StoppedItems = ()
        self.in_place = InPlaceColumns(engine, self.published, self.config)
        self.held, self.overridden = (EditedItems(self._base.ids.size(), self.in_place.candidates) for _ in range(2))
        self.switching = threading.Lock()  # held to read or change the masks, and never while an edit is prepared

    def columns(self) -> list[str]:
        return self._engine.snapshot.columns()

    def count_fresh(self) -> int:
        return sum(int(np.count_nonzero(~segment.replaced)) for segment in self._engine.snapshot.segments[1:])

    def find(self, item_id: str) -> ItemState:
        return self.find_all([item_id])[0]

    def find_all(self, ids: list[str]) -> list[ItemState]:
        titles, rows = self._base.titles(ids), self.published.published_rows(ids)
        compiler = self._engine.module.codec.constraints.compiler
        texts, lists = tuple(compiler.texts), list_columns(compiler)
        return [ItemState(row, titles.get(id, ""), self.withheld.get(id), texts, lists) for id, row in zip(ids, rows)]

    def statuses(self) -> tuple[dict[Segment, np.ndarray], StoppedItems]:
        """The status of each segment's items, flights aside, and the items that none serves, all at one moment."""
        with self._running():
            with self.switching:
                reasons, stopped = {segment: mask.reasons() for segment, mask in self._masks.items()}, self._stopped
            return {segment: statuses_of(one) for segment, one in reasons.items()}, stopped

    def cell_states(self, ids: list[str], names: list[str]) -> np.ndarray:
        """The `CELL_STATE` of each item in each column. Only the thread that prepares edits may ask."""
        states, rows = np.zeros((len(ids), len(names)), CELL_STATE), self.published.rows(ids)
        kinds = np.where(rows < 0, LACKING, np.where(self._base.replaced[rows], BY_ROW, IN_PLACE))
        if others := list(itertools.compress(ids, (rows < 0).tolist())):
            is_withheld = np.fromiter(map(self.withheld.__contains__, others), bool, len(others))
            kinds[rows < 0] = np.where((self._engine.snapshot.find(others) >= 0) | is_withheld, BY_ROW, LACKING)
        for name, state in zip(names, states.T):
            served = self.in_place.served(name)
            state["kind"] = np.where(kinds == IN_PLACE, BY_ROW, kinds) if served is None else kinds
            state["held"] = self.held.has(name, rows)
            state["table"] = table_digests(self.published, self.in_place, ids, rows, name)
            if served is not None:
                state["served"] = number_digests(served.cells(rows))
        return states

    def edited_in_place(self, ids: list[str]) -> Iterator[tuple[str, str, Value]]:
        """The item, the column and the value of each edit of these items that holds in the published segment."""
        rows = self._base.find(ids)
        for name in self.in_place.candidates:
            if (held := self.held.has(name, rows)).any() and (column := self.in_place.served(name)) is not None:
                yield from zip(itertools.compress(ids, held), itertools.repeat(name), column.values(rows[held]))

    def merge_numbers(self, numbers: Numbers, version: VersionTimes) -> tuple[list[MergedColumn], Sequence[Change]]:
        """The `numbers` and the further `changes` for `prepare`."""
        return merge_numbers(self.published, self.in_place, numbers, version)

    def pause(self, names: Names, paused: bool = True) -> None:
        """Pauses or resumes. No request that is submitted afterwards sees the earlier state."""
        with self.switching, self._running():
            for ids, named in zip(self.paused, names):
                (ids.update if paused else ids.difference_update)(named)
            for mask in self._masks.values():
                mask.pause(names, paused)
            planes = {mask: mask.planes() for mask in self._masks.values()}
            with self._engine.lock:
                for mask, live in planes.items():
                    mask.show(live)

    def pause_only(self, names: Names) -> None:
        """Makes these the only pauses. No item that is paused both before and after serves meanwhile."""
        self.pause(names)
        self.pause(Names(*map(list, self.paused)).without(names), False)

    def coverage(self, names: Names) -> Coverage:
        with self.switching, self._running():
            return Coverage.of_parts([mask.coverage(names) for mask in self._masks.values()])

    def warmup(self) -> None:
        """Does the work of a pause and changes nothing, so that the first real one loads no kernel."""
        with self.switching, self._running():
            self._masks[self._base].warmup()
        self.pause(Names([], [], []))

    def prepare(
        self,
        changes: Sequence[Change],
        version: VersionTimes,
        strict: bool = True,
        numbers: Sequence[MergedColumn] = (),
    ) -> PreparedEdit:
        """Builds what changes to distinct items call for. Unless `strict`, a bad row is withheld and not refused."""
        ids, rows, deleted = [change.item_id for change in changes], [], []
        restored, held, overridden = {}, {}, {}
        for (item_id, edit, *_), published in zip(changes, self.published.published_rows(ids)):
            merged = self._reencoding.revise(item_id, merge(edit, published, version), edit, published, version)
            if merged.deleted or merged.held:
                held[item_id] = merged.held or [PRESENCE]
            if merged.overridden:
                overridden[item_id] = merged.overridden
            if merged.deleted:
                deleted.append(Row(item_id, split_cells(merged.values or edit.rest, self._marks)))
            if (values := merged.served) is None:
                continue
            indexed = published.indexed if merged.content is None else None
            if indexed is not None and (differences := self.in_place.differences(values, indexed)) is not None:
                restored[item_id] = differences
            else:
                rows.append(Row(item_id, split_cells(values, self._marks), merged.content))
        if strict:
            self._check_text(changes)
            self._check_spelling(changes)
            refuse_unsplit(changes, self._marks, self._engine.snapshot.segments)
        rebuilt = self.builder.rebuild(ids, list(restored), rows, strict)
        for item_id, _, number, _ in changes if strict else ():
            if item_id in rebuilt.faults:
                raise InputError(f"items[{number}], {rebuilt.faults[item_id]}")
        masks = {segment: self._masks.get(segment) or LiveMask(segment) for segment in rebuilt.snapshot.segments}
        cells = self.in_place.cells_of(self.published.rows(list(restored)), list(restored.values()))
        if rewrite := self.in_place.prepare([*cells, *((one.name, (one.rows, one.numbers)) for one in numbers)]):
            rebuilt = rebuilt._replace(snapshot=copy.copy(rebuilt.snapshot))  # so that requests are encoded again
        withheld = [row for row in rows if row.item_id in rebuilt.faults]
        stopped = stopped_after(self._stopped, ids, deleted, withheld, self.config)
        return PreparedEdit(set(ids), set(restored), held, overridden, numbers, rewrite, rebuilt, masks, stopped)

    def commit(self, edit: PreparedEdit) -> None:
        """Serves a prepared edit. Every request sees all of it or none."""
        engine, base, (snapshot, hidden, faults) = self._engine, self._base, edit.rebuilt
        marks = [
            (base, base.positions.known(list(edit.edited - edit.restored)), True),
            (base, base.positions.known(list(edit.restored)), False),
            *((segment, np.array(positions, np.int32), True) for segment, positions in hidden.items()),
        ]
        with self.switching, self._running():
            for added in set(edit.masks.values()) - set(self._masks.values()):
                added.pause(self.paused, True)
                added.show(added.planes())
            self._masks, self._stopped = edit.masks, edit.stopped
            for segment, positions, replaced in marks:
                self._masks[segment].mark(REPLACED, positions, replaced)
            changed = {self._masks[segment] for segment, positions, _ in marks if len(positions)}
            planes = {mask: mask.planes() for mask in changed}
            with engine.lock:
                if edit.rewrite is not None:
                    self.in_place.commit(edit.rewrite, self.builder.buffers)
                if snapshot is not engine.snapshot:
                    snapshot.activate()
                for mask, live in planes.items():
                    mask.show(live)
                for segment, positions, replaced in marks:
                    segment.replaced[positions] = replaced
                earlier, engine.snapshot = engine.snapshot, snapshot
                self.withheld = {id: why for id, why in self.withheld.items() if id not in edit.edited} | faults
        self.builder.retire(earlier)
        rows = self.published.rows(ids := list(edit.edited))
        self.held.set_items(ids, rows, edit.held)
        self.overridden.set_items(ids, rows, edit.overridden)
        for column in edit.numbers:
            self.held.set_cells(column.name, column.rows, column.held)
            self.overridden.set_cells(column.name, column.rows, column.overridden)
            self.overridden.unpublished.update(column.dropped)

    def _check_text(self, changes: Sequence[Change]) -> None:
        for _, edit, number, has_content in changes:
            if has_content and edit.content and (fault := self.builder.encoder.lack_of_text(edit.content)):
                raise InputError(f"items[{number}], {fault}")

    def _check_spelling(self, changes: Sequence[Change]) -> None:
        """Refuses a new rule that spells a version as a number. One that an item had before is compiled as it was."""
        for _, edit, number, _ in changes:
            if (rule := edit.cells.get("targeting")) and rule.value and may_lose_spelling(rule.value[0]):
                try:
                    is_new = rule.at == max(cell.at for cell in edit.cells.values())
                    parse_targeting(rule.value[0], self.config.user_attributes, stored=not is_new)
                except InputError as error:
                    raise InputError(f"items[{number}], field targeting: {error}") from None
