"""The items that a file was published with, as rows that edits can be merged with."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import msgspec
import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.rows import CONTENT, PRESENCE, PRESENT, Value, Values, content_value, rule_value, time_value
from silvergrace.indexing.number_column import NumberColumn, RewrittenCompiler
from silvergrace.indexing.read_back import read_attributes, read_flights, read_sids, read_texts
from silvergrace.layers.retriever import Retriever
from silvergrace.live.edits import UNRECORDED, Edit, PublishedRow
from silvergrace.live.encodings import Encodings
from silvergrace.runtime.encoding.text_index import TextIndex

_rows = msgspec.json.Decoder(tuple[Values | None, Edit])
_tables = msgspec.json.Decoder(tuple[Values | None, msgspec.Raw])


class PublishedItems:
    """Reads whole items back out of a file's index. Threads may share it.

    It reads only what never changes, so on a GPU it need not queue behind requests.
    """

    def __init__(self, module: Retriever, ids: TextIndex) -> None:
        self._module, self._ids = module, ids
        device = module.pipeline.cache.scales.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._compiler = RewrittenCompiler(module.codec.constraints.compiler, {})
        self._keeping = threading.Lock()
        self.columns = self._compiler.names

    def keep(self, name: str, column: NumberColumn) -> None:
        """From now on reads a column from this copy, so that its cells in the index may be overwritten."""
        with self._keeping:
            self._compiler.rewritten = {**self._compiler.rewritten, name: column}

    def rows(self, ids: list[str]) -> np.ndarray:
        """Each id's row (int32), or -1."""
        return self._ids.find(ids)

    def published_rows(self, ids: Sequence[str]) -> list[PublishedRow]:
        """What the file was published with, for each id."""
        rows = self._ids.find(list(ids))
        values = iter(self._values(torch.from_numpy(rows[rows >= 0]).long()))
        indexed = [next(values) if row >= 0 else None for row in rows.tolist()]
        found = list(map(PublishedRow, indexed, indexed))
        for index, text in self._folded(ids):
            table, edit = _rows.decode(text)
            found[index] = PublishedRow(table, indexed[index], edit)
        return found

    def folded_tables(self, ids: Sequence[str]) -> Iterator[tuple[int, Values | None]]:
        """The place among `ids` of each item into which an edit was folded, with its row in the table."""
        return ((index, _tables.decode(text)[0]) for index, text in self._folded(ids))

    def folded_ids(self) -> list[str]:
        source = self._module.source
        return [] if source is None else source.folded_ids.read(torch.arange(source.folded_ids.size()))

    def encodings(self, ids: Sequence[str]) -> Encodings:
        """The encodings of items that the file has."""
        pipeline, rows = self._module.pipeline, torch.from_numpy(self._ids.find(list(ids))).long()
        with self.reading():
            cache, placed = pipeline.cache, rows.to(pipeline.cache.scales.device)
            sids = (
                rows.new_zeros(len(rows), 0) if pipeline.generator is None else read_sids(pipeline.generator.trie, rows)
            )
            entries = cache.entries[placed].cpu() if len(cache.entries) else torch.zeros_like(rows).int()
            codes, scales = cache.codes[placed].cpu(), cache.scales[placed].cpu()
            return Encodings(sids, cache.centred(placed).cpu(), codes, scales, entries)

    def reading(self, after_changes: bool = False) -> AbstractContextManager[object]:
        """Has a GPU read beside its requests. With `after_changes`, it first waits for what is queued by now."""
        if self._stream is None:
            return nullcontext()
        if after_changes:
            self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
        return torch.cuda.stream(self._stream)

    def _folded(self, ids: Sequence[str]) -> Iterable[tuple[int, str]]:
        if (source := self._module.source) is None or source.folded_rows is None:
            return ()
        places = np.array(source.folded_ids.find(list(ids)), np.int64)
        return zip(np.flatnonzero(places >= 0).tolist(), read_texts(source.folded_rows, places[places >= 0].tolist()))

    def _values(self, rows: Tensor) -> list[Values]:
        if not len(rows):
            return []
        module, pipeline, texts = self._module, self._module.pipeline, self._module.texts
        with self._keeping, self.reading():
            flights = read_flights(pipeline.targeting, pipeline.eligibility, rows)
            attributes = read_attributes(self._compiler, pipeline.eligibility.bloom, rows)
        columns: dict[str, Iterable[Value]] = {
            PRESENCE: [PRESENT] * len(rows),
            CONTENT: [UNRECORDED] * len(rows),
            "targeting": [None] * len(rows),
            "start": [time_value(flight[1] if flight else -math.inf) for flight in flights],
            "end": [time_value(flight[2] if flight else math.inf) for flight in flights],
            **attributes,
        }
        if module.source is not None:
            columns[CONTENT] = map(content_value, module.source.digests[rows].tolist())
        if texts is not None and texts.rules is not None:
            columns["targeting"] = map(rule_value, read_texts(texts.rules, texts.rule_of[rows].tolist()))
        return [dict(zip(columns, cells)) for cells in zip(*columns.values())]
