"""A loaded model's catalog: the published one, under pauses and edits.

An edit is prepared while requests are served, and then committed in one step. Until then it changes nothing.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from silvergrace.catalog.rows import Row, same_values, split_cells
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.live.builder import FreshBuilder, Rebuilt
from silvergrace.live.edits import Change, ItemState, merge
from silvergrace.live.mask import REPLACED, LiveMask
from silvergrace.live.pauses import Coverage, Names
from silvergrace.live.published import PublishedItems
from silvergrace.live.reencoding import ReencodingRule
from silvergrace.live.times import VersionTimes
from silvergrace.live.unsplit_lists import refuse_unsplit
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.index import Segment


class PreparedEdit(NamedTuple):
    """Some items' edits, ready to be committed."""

    edited: set[str]
    restored: set[str]  # those of them that are served as published
    held: set[str]  # those with an edit that holds
    overridden: set[str]  # those with one that this model's table overrode
    rebuilt: Rebuilt
    masks: dict[Segment, LiveMask]  # of all the segments of its snapshot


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
        self.held: set[str] = set()
        self.overridden: set[str] = set()
        self._switching = threading.Lock()  # held to read or change the masks, and never while an edit is prepared

    def columns(self) -> list[str]:
        return self._engine.snapshot.columns()

    def count_fresh(self) -> int:
        return sum(int(np.count_nonzero(~segment.replaced)) for segment in self._engine.snapshot.segments[1:])

    def find(self, item_id: str) -> ItemState:
        title = self._base.titles([item_id]).get(item_id, "")
        return ItemState(self.published.published_rows([item_id])[0], title, self.withheld.get(item_id))

    def pause(self, names: Names, paused: bool = True) -> None:
        """Pauses or resumes. No request that is submitted afterwards sees the earlier state."""
        with self._switching, self._running():
            for ids, named in zip(self.paused, names):
                (ids.update if paused else ids.difference_update)(named)
            for mask in self._masks.values():
                mask.pause(names, paused)
            planes = {mask: mask.planes() for mask in self._masks.values()}
            with self._engine.lock:
                for mask, live in planes.items():
                    mask.show(live)

    def coverage(self, names: Names) -> Coverage:
        with self._switching, self._running():
            return Coverage.of_parts([mask.coverage(names) for mask in self._masks.values()])

    def warmup(self) -> None:
        """Does the work of a pause and changes nothing, so that the first real one loads no kernel."""
        with self._switching, self._running():
            self._masks[self._base].warmup()
        self.pause(Names([], [], []))

    def prepare(self, changes: Sequence[Change], version: VersionTimes, strict: bool = True) -> PreparedEdit:
        """Builds what changes to distinct items call for. Unless `strict`, a bad row is withheld and not refused."""
        ids, rows = [change.item_id for change in changes], []
        restored, held, overridden = set(), set(), set()
        for (item_id, edit, *_), published in zip(changes, self.published.published_rows(ids)):
            merged = self._reencoding.revise(item_id, merge(edit, published, version), edit, published, version)
            if merged.deleted or merged.held:
                held.add(item_id)
            if merged.overridden:
                overridden.add(item_id)
            if (values := merged.served) is None:
                continue
            if merged.content is None and published.indexed is not None and same_values(values, published.indexed):
                restored.add(item_id)
            else:
                rows.append(Row(item_id, split_cells(values, self._marks), merged.content))
        if strict:
            self._check_text(changes)
            refuse_unsplit(changes, self._marks, self._engine.snapshot.segments)
        rebuilt = self.builder.rebuild(ids, list(restored), rows, strict)
        for item_id, _, number, _ in changes if strict else ():
            if item_id in rebuilt.faults:
                raise InputError(f"items[{number}], {rebuilt.faults[item_id]}")
        masks = {segment: self._masks.get(segment) or LiveMask(segment) for segment in rebuilt.snapshot.segments}
        return PreparedEdit(set(ids), restored, held, overridden, rebuilt, masks)

    def commit(self, edit: PreparedEdit) -> None:
        """Serves a prepared edit. Every request sees all of it or none."""
        engine, base, (snapshot, hidden, faults) = self._engine, self._base, edit.rebuilt
        marks = [
            (base, base.positions.known(list(edit.edited - edit.restored)), True),
            (base, base.positions.known(list(edit.restored)), False),
            *((segment, np.array(positions, np.int32), True) for segment, positions in hidden.items()),
        ]
        with self._switching, self._running():
            for added in set(edit.masks.values()) - set(self._masks.values()):
                added.pause(self.paused, True)
                added.show(added.planes())
            self._masks = edit.masks
            for segment, positions, replaced in marks:
                self._masks[segment].mark(REPLACED, positions, replaced)
            changed = {self._masks[segment] for segment, positions, _ in marks if len(positions)}
            planes = {mask: mask.planes() for mask in changed}
            with engine.lock:
                if snapshot is not engine.snapshot:
                    snapshot.activate()
                for mask, live in planes.items():
                    mask.show(live)
                for segment, positions, replaced in marks:
                    segment.replaced[positions] = replaced
                earlier, engine.snapshot = engine.snapshot, snapshot
                self.withheld = {id: why for id, why in self.withheld.items() if id not in edit.edited} | faults
        self.builder.retire(earlier)
        for counted, found in ((self.held, edit.held), (self.overridden, edit.overridden)):
            counted -= edit.edited
            counted |= found

    def _check_text(self, changes: Sequence[Change]) -> None:
        for _, edit, number, has_content in changes:
            if has_content and edit.content and (fault := self.builder.encoder.lack_of_text(edit.content)):
                raise InputError(f"items[{number}], {fault}")
