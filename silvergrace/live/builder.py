"""Builds the snapshot that an edit calls for, beside the one that serves.

Upserted items lie in a few fresh segments of falling size. An edit builds only the last again, and hides its items in
the others, so its cost does not grow with the edits before it. A segment that outgrows its tier is merged with the one
above.
"""

import bisect
import copy
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from silvergrace.catalog.rows import CONTENT, ItemContent, Row, same_values
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.live.encodings import Encodings, RowEncoder
from silvergrace.live.fresh_buffers import Capacity, FreshBuffers
from silvergrace.live.fresh_items import FreshItems
from silvergrace.live.fresh_segment import FreshSegment, columns_after
from silvergrace.live.joined_index import JoinedIndex
from silvergrace.live.joined_pipeline import join
from silvergrace.live.published import PublishedItems
from silvergrace.live.rule_cache import RuleCache
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.index import IndexSnapshot, Segment

MOST_FRESH, MOST_NEW_COLUMNS = 1_000_000, 256
TIERS = (512, 16_384)  # the most items of a small segment and of a middling one
WARMED_GRAPHS = 14  # captured when the buffers grow: two kinds of request at every size that the host makes


class _Served(NamedTuple):
    segment: FreshSegment
    position: int
    row: Row


class Rebuilt(NamedTuple):
    """The index after an edit."""

    snapshot: IndexSnapshot
    hidden: dict[Segment, list[int]]  # the positions to hide in each fresh segment that stays
    faults: dict[str, str]  # why the model cannot serve the rows that were left out


class FreshBuilder:
    """Builds one engine's fresh segments. It keeps the buffers and their graphs, even while no item is fresh."""

    def __init__(self, engine: Engine, items: PublishedItems, config: Config) -> None:
        self._engine, self._items, self._config, self._published = engine, items, config, engine.snapshot
        self.encoder = RowEncoder(engine.module, config)
        self._empty = FreshItems.empty(self.encoder.nothing(), RuleCache(config.user_attributes))
        self._ready: tuple[FreshBuffers, Executor] | None = None
        self._retired: list[Row] = []
        self.buffers = weakref.WeakSet[FreshBuffers]()  # those that serve, and any larger ones that are ready

    def rebuild(self, edited: list[str], restored: list[str], rows: Sequence[Row], strict: bool) -> Rebuilt:
        """The index without the ids `edited`, and then with `rows`. If `strict`, any fault makes the rest useless.

        `restored` are those of the ids that are served as published again.
        """
        snapshot = self._engine.snapshot
        segments = _fresh(snapshot)
        served = _locate(segments, edited)
        same = {row.item_id for row in rows if row.item_id in served and _is_same(served[row.item_id].row, row)}
        rows = [row for row in rows if row.item_id not in same]
        gone = {one: [at for id, (home, at, _) in served.items() if home is one and id not in same] for one in segments}
        counts = [len(one.replaced) - int(np.count_nonzero(one.replaced)) - len(gone[one]) for one in segments]
        first = _first_to_merge(segments, counts, restored, len(rows))
        older = segments[:first]
        hidden: dict[Segment, list[int]] = {segment: gone[segment] for segment in older}
        if older == segments and not rows:
            return Rebuilt(snapshot, hidden, {})
        items, faults = self._merge({segment: gone[segment] for segment in segments[first:]}, rows, served)
        if strict and faults:
            return Rebuilt(snapshot, {}, faults)
        if strict:
            self._check_limits(older, items, sum(counts[:first]), grew=len(rows) > sum(map(len, gone.values())))
        return Rebuilt(self._snapshot(older, items, WARMED_GRAPHS), hidden, faults)

    def warmup(self) -> IndexSnapshot:
        """Builds an edit of one published item and an upsert of a new one, with every graph that has been captured.

        So the first real upsert compiles and captures nothing. If there are fresh items, it only returns their index.
        """
        if _fresh(self._engine.snapshot):
            return self._engine.snapshot
        (item_id,) = self._engine.module.codec.ids.read(torch.arange(1))
        values = (self._items.published_rows([item_id])[0].indexed or {}) | {"end": ("1.0",)}
        rows = [Row(item_id, values), Row(f"{item_id} again", values, self.encoder.sample())]
        return self._snapshot([], self._merge({}, rows, {})[0], None)

    def retire(self, earlier: IndexSnapshot) -> None:
        """Keeps its rows until the next edit, and frees the last one's in steps, so as not to hold up a pause."""
        while self._retired:
            del self._retired[-1000:]
        for segment in _fresh(earlier):
            if segment not in self._engine.snapshot.segments:
                self._retired += segment.items.rows

    def _merge(
        self, gone: dict[FreshSegment, list[int]], rows: Sequence[Row], served: dict[str, _Served]
    ) -> tuple[FreshItems, dict[str, str]]:
        """What is left of some segments without the positions `gone`, and those of `rows` that have no fault."""
        kept = [~segment.replaced for segment in gone] or [np.zeros(0, bool)]
        for flags, positions in zip(kept, gone.values()):
            flags[positions] = False
        base, *others = [segment.items for segment in gone] or [self._empty]
        carried = [np.flatnonzero(flags) for flags in kept[1:]]
        added = [items.rows[at] for items, positions in zip(others, carried) for at in positions.tolist()]
        parts = [items.encodings.take(positions) for items, positions in zip(others, carried)]

        rules, bad_rules = base.rules.adding([row.targeting for row in (*added, *rows)])
        faults = {
            row.item_id: f"field targeting: {bad_rules[row.targeting]}" for row in rows if row.targeting in bad_rules
        }
        faults = {row.item_id: fault for row in rows if (fault := self.encoder.fault(row))} | faults
        sound, encodings, failed = self._encode([row for row in rows if row.item_id not in faults], served)
        added += [Row(row.item_id, row.values, row.content and ItemContent(0, row.content.text)) for row in sound]
        return base.changed(kept[0], added, [*parts, *encodings], rules), faults | failed

    def _encode(self, rows: list[Row], served: dict[str, _Served]) -> tuple[list[Row], list[Encodings], dict[str, str]]:
        """As `RowEncoder.encode`, but an item whose content has not changed keeps the encoding that it has."""
        published, new, known = list[Row](), list[Row](), defaultdict[FreshSegment, list[Row]](list)
        for row in rows:
            if row.content is None:
                published.append(row)
            elif (earlier := served.get(row.item_id)) and earlier.row.values[CONTENT] == row.values[CONTENT]:
                known[earlier.segment].append(row)
            else:
                new.append(row)
        done, parts, faults = self.encoder.encode(new)
        for segment, group in sorted(known.items(), key=lambda pair: pair[0].first):
            done += group
            parts.append(segment.items.encodings.take(np.array([served[row.item_id].position for row in group])))
        if published:
            done += published
            parts.append(self._items.encodings([row.item_id for row in published]))
        return done, parts, faults

    def _check_limits(self, older: list[FreshSegment], items: FreshItems, others: int, grew: bool) -> None:
        columns = columns_after((older or self._published.segments)[-1], items)
        new_columns = len(columns) - len(self._published.columns())
        if (grew and others + len(items.rows) > MOST_FRESH) or new_columns > MOST_NEW_COLUMNS:
            raise InputError(
                f"a model holds at most {MOST_FRESH:,} upserted items, with {MOST_NEW_COLUMNS} columns that it was not "
                "published with. Publish a catalog that has them."
            )

    def _snapshot(self, fresh: list[FreshSegment], items: FreshItems, graphs: int | None) -> IndexSnapshot:
        """The index with the segments `fresh`, and a new one for `items`. `graphs` is as for `Executor.warmup`."""
        if items.rows:
            published, pipeline = self._published.segments[0], self._engine.module.pipeline
            fresh = [*fresh, FreshSegment(items, published, fresh, pipeline, self._config, self._engine.device)]
        if not fresh:
            return copy.copy(self._published)  # as what it encoded earlier may have numbers' codes that have changed
        with self._published.executor.running():
            return JoinedIndex(self._engine.snapshot, fresh, *self._buffers_for(fresh, graphs))

    def _buffers_for(self, fresh: list[FreshSegment], graphs: int | None) -> tuple[FreshBuffers, Executor]:
        engine, pipeline = self._engine, self._engine.module.pipeline
        # With space for a small segment too, so that no small upsert has to wait for larger buffers.
        small = 0 if len(fresh[-1].items.rows) <= TIERS[0] else 1
        places, columns = fresh[-1].end - fresh[0].first + small, len(fresh[-1].filters.names)
        if self._ready is None or self._ready[0].size.places < places or self._ready[0].size.columns < columns:
            buffers = FreshBuffers(Capacity.at_least(places, columns, engine.device), pipeline)
            buffers.fill(fresh)
            self.buffers.add(buffers)
            generator = pipeline.generator
            beams = [] if generator is None else self._config.retrieval.beam_widths(len(generator.widths))
            executor = engine.executor_for(join(pipeline, buffers, beams))
            executor.warmup(engine.snapshot.executor, graphs)
            self._ready = buffers, executor
        return self._ready


def _fresh(snapshot: IndexSnapshot) -> list[FreshSegment]:
    return snapshot.fresh if isinstance(snapshot, JoinedIndex) else []


def _locate(segments: list[FreshSegment], ids: list[str]) -> dict[str, _Served]:
    """Where each of the ids that is fresh is served from."""
    return {
        item_id: _Served(segment, position, segment.items.rows[position])
        for segment in segments
        for item_id, position in zip(ids, segment.find(ids).tolist())
        if position >= 0
    }


def _is_same(served: Row, row: Row) -> bool:
    return served.values.keys() == row.values.keys() and same_values(served.values, row.values)


def _must_rebuild(segment: FreshSegment, count: int, restored: list[str]) -> bool:
    """Whether it is mostly hidden, or has other content for a restored item, which a history would still read."""
    rows = segment.items.rows
    return 2 * count < len(rows) or any(rows[at].content for at in segment.positions.known(restored).tolist())


def _first_to_merge(segments: list[FreshSegment], counts: list[int], restored: list[str], added: int) -> int:
    """From which segment on they become one with the `added` items. `counts` of each one's items are still served."""
    first, count = len(segments), added
    latest = next((at for at, segment in enumerate(segments) if _must_rebuild(segment, counts[at], restored)), first)
    while first > latest or (first and count and _tier(len(segments[first - 1].items.rows)) <= _tier(count)):
        first -= 1
        count += counts[first]
    return first


def _tier(count: int) -> int:
    return bisect.bisect_left(TIERS, count)
