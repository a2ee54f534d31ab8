"""A served catalog as an items table, a block of rows at a time, with no work in Python for each item."""

import collections
import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.artifact.shards import shard_of
from silvergrace.catalog.dumps import HEADER, STATUS, DumpHeader
from silvergrace.catalog.reader.cells import TEXT, nulled
from silvergrace.indexing.embedding.items import weights_digest
from silvergrace.indexing.read_back import flight_bounds, out_of_flight, read_sids, texts_between
from silvergrace.indexing.strings import strings_of
from silvergrace.live.engine import LiveEngine
from silvergrace.live.fresh_segment import FreshSegment
from silvergrace.live.item_pages import STATUSES, UNLISTED
from silvergrace.live.listing import id_array
from silvergrace.live.served_columns import ServedColumn, column_type
from silvergrace.runtime.index import Segment
from silvergrace.text.times import LAST_SECOND, moment

BLOCK_ROWS, _BLOCK_NUMBERS = 2**16, 2**23  # of a block, and of its vectors
_TIME = pa.timestamp("us", "UTC")  # as a date would include its day, and the end is exclusive
_YEARS = -62_135_596_800 * 10**6, LAST_SECOND * 10**6 - 1  # 1 to 9999, as readers fail on the end of 9999-12-31


class Dump:
    """The items of a model or of all the shards of a set, which lie on the CPU and take no more changes.

    Deleted and withheld items are not served, and have no vector. They are only counted.
    """

    def __init__(self, shards: Sequence[LiveEngine]) -> None:
        now, self._parts = time.time(), list[_Part]()
        self.counts = collections.Counter[str]()  # of the items, by status
        for engine in shards:
            segments, stopped = engine.catalog.statuses()
            for segment, statuses in segments.items():
                ended = out_of_flight(segment.targeting, segment.eligibility, now)[: len(statuses)]
                statuses = np.maximum(statuses, ended.view(np.uint8))
                if isinstance(segment, FreshSegment):
                    statuses = _own(statuses, segment.items.table.ids, engine, shards)
                self._parts.append(_Part(engine, segment, statuses))
                self._count(statuses)
            for table, statuses in stopped:
                self._count(_own(statuses, table.items.ids, engine, shards))

        first, config = shards[0], shards[0].catalog.config
        names = dict.fromkeys(name for part in self._parts for name in part.columns)
        self._types = {
            name: column_type(one.columns[name] for one in self._parts if name in one.columns) for name in names
        }
        renamed = {name: f"item_{name}" for name in (STATUS, HEADER) if name in names}
        while names.keys() & renamed.values():
            renamed = {name: f"{column}_" for name, column in renamed.items()}
        declared, marks = config.item_types(), config.columns.marks(config.columns.users)
        version = (first.manifest.get("shard") if len(shards) > 1 else None) or first.manifest
        weights = weights_digest(first.module.item_encoder)
        self._header = DumpHeader(
            version["model_version"], moment(now) or "", weights, renamed, dict(config.user_attributes), declared, marks
        )
        self._has_titles = any(part.has_titles for part in self._parts)
        self._rows = min(BLOCK_ROWS, _BLOCK_NUMBERS // first.module.codec.width)
        self.schema = self._block(self._parts[0], 0, 0).schema

    def __len__(self) -> int:
        return sum(-(-len(part.statuses) // self._rows) for part in self._parts)

    def __iter__(self) -> Iterator[pa.Table]:
        for part in self._parts:
            for start in range(0, len(part.statuses), self._rows):
                yield self._block(part, start, start + self._rows)

    def _count(self, statuses: np.ndarray) -> None:
        self.counts.update(dict(zip(STATUSES, np.bincount(statuses).tolist())))

    def _block(self, part: "_Part", start: int, stop: int) -> pa.Table:
        positions = start + np.flatnonzero(part.statuses[start:stop] != UNLISTED)
        starts, ends = flight_bounds(part.segment.targeting, part.segment.eligibility, torch.from_numpy(positions))
        columns = {
            "item_id": id_array(part.segment.positions).take(positions).cast(TEXT),
            STATUS: pa.array(STATUSES).take(part.statuses[positions]),
            **({"title": _or_null(part.titles(positions))} if self._has_titles else {}),
            "targeting": _or_null(pc.utf8_trim_whitespace(part.rules(positions))),
            "start": _times(starts, 1),
            "end": _times(ends, -1),
        }
        for name, kind in self._types.items():
            cells = part.columns[name].take(positions, kind) if name in part.columns else pa.nulls(len(positions), kind)
            columns[self._header.renamed.get(name, name)] = cells
        header = pa.array([msgspec.json.encode(self._header).decode()])
        columns |= part.encodings(positions)
        return pa.table(columns | {HEADER: pa.DictionaryArray.from_arrays(np.zeros(len(positions), np.int32), header)})


class _Part:
    """One segment of one shard."""

    def __init__(self, engine: LiveEngine, segment: Segment, statuses: np.ndarray) -> None:
        self.segment, self.statuses, self._module = segment, statuses, engine.module
        self.columns = {name: ServedColumn(segment, name) for name in segment.filters.names}
        self._fresh = segment.items if isinstance(segment, FreshSegment) else None
        texts = engine.module.texts
        assert texts is not None
        self._texts, self._titles = texts, None
        if self._fresh is None:
            blocks, self._rule_of = texts.rules, texts.rule_of.numpy()
            self._rules = None if blocks is None else texts_between(blocks, 0, int(blocks.starts[0, -1]))
            self.has_titles = texts.titles is not None
        else:
            rows, self._rule_of = self._fresh.rows, np.arange(len(statuses))
            kept = engine.snapshot.segments[0].titles([row.item_id for row in rows if row.content is None])
            self._titles = pa.array([row.content.text if row.content else kept.get(row.item_id) for row in rows], TEXT)
            self._rules = pa.array([row.targeting for row in rows], TEXT)
            self.has_titles = _or_null(self._titles).null_count < len(rows)

    def rules(self, positions: np.ndarray) -> pa.Array:
        return pa.nulls(len(positions), TEXT) if self._rules is None else self._rules.take(self._rule_of[positions])

    def titles(self, positions: np.ndarray) -> pa.Array:
        if self._titles is not None:
            return self._titles.take(positions)
        if self._texts.titles is None or not len(positions):
            return pa.nulls(len(positions), TEXT)
        return texts_between(self._texts.titles, positions[0], positions[-1] + 1).take(positions - positions[0])

    def encodings(self, positions: np.ndarray) -> dict[str, pa.Array]:
        """The columns `sid` and `embedding`, where the model has them."""
        pipeline, codec, rows = self._module.pipeline, self._module.codec, torch.from_numpy(positions)
        cache, fresh, columns = pipeline.cache, None if self._fresh is None else self._fresh.encodings, {}
        if pipeline.generator is not None:
            sids = read_sids(pipeline.generator.trie, rows) if fresh is None else fresh.sids[rows]
            cells = pa.array(sids.int().flatten().numpy())
            if codec.prompt is not None:  # whose codes stand for a pretrained decoder's tokens
                lexicon = codec.prompt.lexicon
                tokens = lexicon.levels[torch.arange(sids.size(1)), sids].flatten()
                cells = pa.array(tokens.int().numpy())
                if lexicon.names is not None:
                    cells = strings_of(lexicon.names).take(torch.searchsorted(lexicon.ids, tokens).numpy())
            columns["sid"] = _lists(cells, sids.size(1))
        if codec.searchable:
            vectors = cache.centred(rows) if fresh is None else fresh.centred[rows]
            vectors = vectors if cache.basis is None else vectors + cache.basis.centre
            columns["embedding"] = _lists(pa.array(vectors.flatten().numpy()), codec.width)
        return columns


def _own(statuses: np.ndarray, ids: pa.Array, engine: LiveEngine, shards: Sequence[LiveEngine]) -> np.ndarray:
    """Leaves an edited item to the shard that a host gives it to, as each has read all of the state's edits."""
    if len(shards) == 1:
        return statuses
    names = ids.to_pylist()
    homes = np.array([shard_of(name, len(shards)) for name in names])
    for index, shard in reversed(list(enumerate(shards))):  # format 1 hashed an id with the spaces around it
        homes[shard.encoding.ids.find(names) >= 0] = index
    return np.where(homes == shards.index(engine), statuses, np.uint8(UNLISTED))


def _or_null(text: pa.Array) -> pa.Array:
    return nulled(text, pc.equal(text, ""))


def _lists(cells: pa.Array, width: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, width, dtype=np.int32), cells)


def _times(seconds: np.ndarray, inward: int) -> pa.Array:
    """The bounds as timestamps. One between two microseconds moves `inward`, so that no flight grows."""
    is_open = ~np.isfinite(seconds)
    whole, part = np.divmod(np.where(is_open, 0, seconds), 1)
    micro = np.rint(part * 10**6)
    micro += inward * (inward * (whole + micro / 10**6 - seconds) < 0)
    return pa.array((whole.astype(np.int64) * 10**6 + micro.astype(np.int64)).clip(*_YEARS), _TIME, mask=is_open)
