"""One item of an index, and the serving kernels' verdicts on it."""

import copy

import torch
from torch import Tensor

from silvergrace.indexing.read_back import read_attributes, read_flights
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.layers.pipeline import candidates_of, constraints_of
from silvergrace.runtime.index import IndexSnapshot, Prepared


class IndexedItem:
    """The item in one row of a snapshot, as its segment indexes it."""

    def __init__(self, snapshot: IndexSnapshot, item_id: str, row: int) -> None:
        self.snapshot, self.id, self.row = snapshot, item_id, row
        self.segment = next(segment for segment in snapshot.segments if row < segment.end)
        self.position = row - self.segment.first

    def is_live(self) -> bool:
        """Whether the item is in the plane of live items, which the kernels read."""
        return _bit(self.segment.eligibility.bloom.planes[0], self.position)

    def literals(self) -> list[int]:
        """The literals of its rule and its flight, but for one that is true of every item."""
        return self.segment.eligibility.literals[:, self.position % 32, self.position // 32].tolist()

    def flight(self) -> tuple[int, float, float] | None:
        """Its flight's literal, start and end. The times are Unix seconds, and infinite where it is open."""
        return read_flights(self.segment.targeting, self.segment.eligibility, torch.tensor([self.position]))[0]

    def attributes(self) -> dict[str, list[str] | None]:
        """The canonical keys that filters see. None is null."""
        segment = self.segment
        columns = read_attributes(
            segment.constraints.compiler, segment.eligibility.bloom, torch.tensor([self.position])
        )
        return {name: None if keys is None else list(keys) for name, (keys,) in columns.items()}


class Verdicts:
    """What the kernels decide of one item for one request. The caller holds the engine's lock, in `running`."""

    def __init__(self, item: IndexedItem, prepared: Prepared) -> None:
        self._item, self._pipeline = item, item.snapshot.module.pipeline
        self._batch, self._stages = item.snapshot.executor.stage(item.segment.constrain(prepared.encoded))
        self._constraints = constraints_of(self._batch)
        self._facts = item.segment.targeting(self._constraints)

    def holds(self, literal: int) -> bool:
        return bool((int(self._facts[0, literal >> 1]) ^ literal) & 1)

    def admits(self) -> bool:
        """Whether the item is eligible."""
        item, generator = self._item, self._pipeline.generator
        given = self._facts, self._constraints, self._batch.exclude, candidates_of(self._batch, self._stages.candidates)
        if item.segment.lists is None:
            return _bit(item.segment.eligibility(*given)[0], item.position)
        if generator is not None and self._stages.decode:
            return _bit(generator.eligible(*given).words[0], int(generator.trie.positions[item.row]))
        return self._is_found_alone(item.segment.eligibility.admission(*given))

    def _is_found_alone(self, admission: Admission) -> bool:
        """Searches lists that hold this item and no other, since a search makes no bitmap but decides as it reads."""
        item, lists, cache, query = self._item, self._pipeline.lists, self._pipeline.cache, self._batch.vector
        budgets = item.snapshot.executor.pipeline.budgets(self._batch, self._stages)
        starts = lists.starts.new_full(lists.starts.shape, item.row + 1)
        starts[0] = item.row
        alone = copy.copy(lists)
        alone._buffers = lists._buffers | {"starts": starts}
        found = alone(cache.int8(), query, cache.quantize(query), admission, budgets.searched, budgets.most)
        return int(found.indices[0, 0]) == item.row


def _bit(words: Tensor, position: int) -> bool:
    return bool(int(words[position >> 5]) >> (position & 31) & 1)
