"""A loaded model's catalog: the published one, under pauses and edits.

An edit is drafted while requests are served, and then installed in one step. A draft that is dropped changes nothing.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.id_slots import id_slots, join_slots
from silvergrace.live.edits import Names, Row
from silvergrace.live.joined import join
from silvergrace.live.mask import REPLACED, LiveMask, View
from silvergrace.live.room import Room, Size
from silvergrace.live.segment import Segment, columns_of
from silvergrace.live.stock import Stock, Stocker
from silvergrace.live.usher import Usher
from silvergrace.stand import Stand

if TYPE_CHECKING:
    from silvergrace.engine import Engine

MOST_FRESH, MOST_NEW_COLUMNS = 1_000_000, 256
REHEARSED = 14  # graphs: two kinds of request at every size that the host makes


class Draft(NamedTuple):
    edited: set[str]
    withheld: dict[str, str]  # why this model cannot serve some of the upserted items
    stock: Stock
    stand: Stand


class Catalog:
    """Threads may share it, but one at a time may hold a draft: `editing` is for that. A pause waits for no draft."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._published = engine, engine.stand
        self.config = msgspec.convert(engine.manifest["config"], Config)
        pipeline, encoding = engine.module.pipeline, engine.encoding
        views = [View(pipeline.eligibility.bloom, None)]
        if pipeline.generator is not None:
            views.append(View(pipeline.generator.eligibility.bloom, pipeline.generator.trie.rows))
        with self._running():
            self.mask = LiveMask(engine.module.codec.ids.size(), views, encoding.ids, encoding.filters)
        self._stocker = Stocker(engine.module, self.config)
        self.stock = self._stocker.empty()
        self.paused: tuple[set[str], ...] = (set(), set(), set())  # as `Names`
        self.withheld: dict[str, str] = {}
        self._retired: list[Row] = []
        self.editing, self._switching = threading.Lock(), threading.Lock()

    def pause(self, names: Names, paused: bool = True) -> None:
        """No request that is submitted afterwards sees the earlier state."""
        with self._switching, self._running():
            for held, named in zip(self.paused, names):
                (held.update if paused else held.difference_update)(named)
            segment = self._engine.stand.segment
            masks = [self.mask] if segment is None else [self.mask, segment.mask]
            for mask in masks:
                mask.pause(names, paused)
            planes = [mask.planes() for mask in masks]
            with self._engine.lock:
                for mask, live in zip(masks, planes):
                    mask.show(live)

    def rehearse(self) -> None:
        """Does the work of a pause and changes nothing, so that the first real one loads no kernel."""
        with self._switching, self._running():
            self.mask.rehearse()
        self.pause(Names([], [], []))

    def rehearse_upsert(self) -> None:
        """Drafts one and drops it, so that the first real one finds its kernels compiled."""
        stock, _ = self._stocker.restock(self.stock, [self._stocker.sample()], set())
        if stock.rows:  # unless the model's text encoder is missing
            self._stand_for(stock, 1)

    def edit(self, rows: Sequence[Row], deleted: Sequence[str]) -> None:
        with self.editing:
            self.install(self.draft(rows, deleted))

    def draft(
        self, rows: Sequence[Row], deleted: Sequence[str], strict: bool = True, numbers: Sequence[int] = ()
    ) -> Draft:
        """Unless `strict`, a row that this model cannot serve is withheld and not refused. No id comes twice.

        `numbers` are the rows' places in the user's call, if they are only some of its rows.
        """
        edited, stand = {row.item_id for row in rows}.union(deleted), self._engine.stand
        if not rows and (stand.segment is None or not len(stand.segment.positions.known(list(deleted)))):
            return Draft(edited, {}, self.stock, stand)
        stock, faults = self._stocker.restock(self.stock, rows, edited)
        if strict:
            self._check(rows, numbers or range(len(rows)), stock, faults)
        return Draft(edited, faults, stock, self._stand_for(stock) if stock.rows else self._published)

    def install(self, draft: Draft) -> None:
        stand, changed = draft.stand, draft.stand is not self._engine.stand
        if changed:
            self._retire(self.stock.rows)
        replaced = self.mask.rows(draft.edited)
        with self._switching, self._running():
            if changed and stand.segment is not None:
                stand.segment.mask.pause(self.paused, True)
                stand.segment.mask.show(stand.segment.mask.planes())
            self.mask.mark(REPLACED, replaced)
            planes = self.mask.planes()
            with self._engine.lock:
                if changed and stand.segment is not None and stand.room is not None:
                    stand.room.fill(stand.segment)
                self.mask.show(planes)
                self._engine.stand, self.stock = stand, draft.stock
                kept = {id: why for id, why in self.withheld.items() if id not in draft.edited}
                self.withheld = kept | draft.withheld

    def _retire(self, rows: list[Row]) -> None:
        """Keeps them until the next edit, and frees the last one's in steps. At once, that would hold up a pause."""
        while self._retired:
            del self._retired[-1000:]
        self._retired = list(rows)

    def _running(self) -> AbstractContextManager[None]:
        return self._published.executor.running()

    def _check(self, rows: Sequence[Row], numbers: Sequence[int], stock: Stock, faults: dict[str, str]) -> None:
        for index, row in zip(numbers, rows):
            if row.item_id in faults:
                raise InputError(f"items[{index}], {faults[row.item_id]}")
        published = self._engine.encoding.filters.names
        grew = len(stock.rows) > len(self.stock.rows)
        if (grew and len(stock.rows) > MOST_FRESH) or (
            rows and len(columns_of(published, stock)) > len(published) + MOST_NEW_COLUMNS
        ):
            raise InputError(
                f"a model holds at most {MOST_FRESH:,} upserted items, with {MOST_NEW_COLUMNS} columns that it was not "
                "published with. Publish a catalog that has them."
            )

    def _stand_for(self, stock: Stock, rehearsed: int = REHEARSED) -> Stand:
        engine, published = self._engine, self._published
        current = engine.stand
        segment = Segment(stock, engine.module.codec, engine.encoding, self.config, engine.device)
        size, room, executor = Size.of(segment), current.room, current.executor
        with self._running():
            slots = join_slots(published.slots, id_slots(segment.ids, engine.device))
            if room is None or room.size.columns != size.columns or room.size.places < size.places:
                room = Room(size, engine.module.pipeline)
                room.fill(segment)
                joined = join(engine.module.pipeline, room, self._beams())
                executor = engine.executor_for(joined)
                executor.rehearse(current.executor, rehearsed)
            usher = Usher(segment, room, executor)
            usher.rehearse()
        return Stand(executor, slots, segment, room, usher)

    def _beams(self) -> list[int]:
        generator = self._engine.module.pipeline.generator
        return [] if generator is None else self.config.retrieval.beam_widths(len(generator.widths))
