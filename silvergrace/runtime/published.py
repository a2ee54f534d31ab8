"""The index interface over a file's own items."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.indexing.read_back import list_columns, read_flights, read_keys, read_sids, read_texts
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.layers.retriever import Retriever
from silvergrace.runtime.column_values import ColumnValues
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.id_slots import id_slots
from silvergrace.runtime.index import IndexSnapshot, Segment
from silvergrace.text.times import moment


class PublishedSegment(Segment):
    """The items that a file was published with. Its last rows are those of the former items."""

    def __init__(self, module: Retriever, encoding: RequestEncoding, device: torch.device) -> None:
        pipeline, codec = module.pipeline, module.codec
        self.first, self.end = 0, len(pipeline.cache.halves)
        self.ids, self.positions, self.replaced = codec.ids, encoding.ids, np.zeros(codec.ids.size(), bool)
        self.slots = id_slots(codec.ids, device, self.end)
        self.constraints, self.filters = codec.constraints, encoding.filters
        self.targeting, self.eligibility, self.lists = pipeline.targeting, pipeline.eligibility, pipeline.lists
        self._generator, self._texts = pipeline.generator, module.texts
        self._cells: dict[int, np.ndarray] = {}  # by column, as reading the device would wait for the next batch
        self._compiler, self._values = codec.constraints.compiler, dict[str, ColumnValues]()
        self.list_columns = list_columns(self._compiler)

    def constrain(self, request: PackedRequest) -> PackedRequest:
        return request

    def read_column(self, name: str, positions: np.ndarray) -> list[str | None]:
        compiler = self.constraints.compiler
        if name not in compiler.names:
            return [None] * len(positions)
        if (numbers := rewritten_columns(compiler).get(name)) is not None:
            return [keys[0] if keys else None for keys in numbers.values(positions)]
        if (column := compiler.names.index(name)) not in self._cells:
            self._cells[column] = self.eligibility.bloom.cells[column].cpu().T.flatten().numpy()
        codes, first = self._cells[column][positions], FilterColumn(*compiler.columns[column].tolist()).first
        keys = iter(read_keys(compiler, torch.from_numpy(codes[codes >= 0]).long() + first))
        return [next(keys) if code >= 0 else None for code in codes.tolist()]

    def column_values(self, name: str) -> ColumnValues:
        if name not in self._values:
            self._values[name] = ColumnValues(self._compiler, self.filters.tables, self.eligibility.bloom, name)
        return self._values[name]

    def read_field(self, name: str, positions: np.ndarray) -> list[Any]:
        texts, places = self._texts, torch.from_numpy(positions).long()
        if name in ("start", "end"):
            flights = read_flights(self.targeting, self.eligibility, places)
            return [flight and moment(flight[1] if name == "start" else flight[2]) for flight in flights]
        if name == "title" and texts is not None and texts.titles is not None:
            return [title or None for title in read_texts(texts.titles, positions.tolist())]
        if name == "targeting" and texts is not None and texts.rules is not None:
            return [rule.strip() or None for rule in read_texts(texts.rules, texts.rule_of[places].tolist())]
        return [None] * len(positions)

    def read_sids(self, positions: np.ndarray) -> list[list[int]]:
        assert self._generator is not None
        return read_sids(self._generator.trie, torch.from_numpy(positions).long()).tolist()

    def read_rule(self, position: int) -> str:
        if self._texts is None or self._texts.rules is None:
            return ""
        return read_texts(self._texts.rules, [int(self._texts.rule_of[position])])[0]

    def titles(self, ids: list[str]) -> dict[str, str]:
        if self._texts is None or self._texts.titles is None:
            return {}
        rows = {item_id: row for item_id, row in zip(ids, self.positions.find(ids).tolist()) if row >= 0}
        return dict(zip(rows, read_texts(self._texts.titles, list(rows.values()))))


class PublishedIndex(IndexSnapshot):
    """The snapshot of a catalog that has no upserted item."""

    def __init__(self, module: Retriever, encoding: RequestEncoding, executor: Executor) -> None:
        self.module, self.encoding, self.executor = module, encoding, executor
        self.segments = [PublishedSegment(module, encoding, executor.device)]
        self.slots = self.segments[0].slots

    def activate(self) -> None:
        self.encoding = self.encoding.over(self.segments[0].filters, ())

    def admit(self, requests: Sequence[PackedRequest]) -> None:
        """Does nothing, as the pipeline decides the published items itself."""
