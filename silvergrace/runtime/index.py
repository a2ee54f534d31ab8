"""The index interface: all that the engine, explanations, shards and workers know of a catalog's items.

An index is a list of segments, whose rows follow one another. The published segment comes first, and
`runtime/published.py` implements it. Any others hold upserted items, and `live/` implements those.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from silvergrace.layers.ann.ivf import InvertedLists
from silvergrace.layers.codec.batch import Stages
from silvergrace.layers.codec.constraints import ConstraintEncoder
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.eligibility.targeting import Targeting
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.trace import Trace
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.filters import FilterPrograms
from silvergrace.runtime.encoding.keys import joined
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.running import Running

T = TypeVar("T")
SEVERAL = " "  # in place of an item's several values. No value is a space, as values are trimmed.


class Prepared(msgspec.Struct, frozen=True, gc=False):
    """A request that was checked, and encoded for one snapshot.

    The collector does not count it. Every 700 objects that it does, it walks all the ids of a call's responses.
    """

    request: Request
    snapshot: "IndexSnapshot"
    encoded: PackedRequest


class Segment(ABC):
    """Some items, with their own vocabulary and eligibility. The item at position p has the row `first + p`."""

    first: int
    end: int  # the next segment's first row. Rows that hold no item may come before it.
    ids: StringTable
    positions: TextIndex  # of `ids`
    replaced: np.ndarray  # bool: the items that a later edit upserted or deleted. It changes under the engine's lock.
    slots: Tensor | None  # the `id_slots` of all its rows
    constraints: ConstraintEncoder
    filters: FilterPrograms  # over its columns, which begin with all those of the segments before it
    targeting: Targeting
    eligibility: Eligibility
    lists: InvertedLists | None = None  # without them, a search scores every eligible item in float32

    def find(self, ids: list[str]) -> np.ndarray:
        """Each id's position (int32), or -1 if the segment lacks the item or it was replaced."""
        positions = self.positions.find(ids)
        return np.where(self.replaced[positions], -1, positions)

    @abstractmethod
    def constrain(self, request: PackedRequest) -> PackedRequest:
        """The request in this segment's vocabulary, for its `targeting` and `eligibility`. This cannot fail."""

    @abstractmethod
    def read_column(self, name: str, positions: np.ndarray) -> list[str | None]:
        """Each item's canonical value, None or `SEVERAL`, in a column with no published list. The host reads it."""

    @abstractmethod
    def read_field(self, name: str, positions: np.ndarray) -> list[Any]:
        """Each item's value as `Model.item` gives it. A pass reads the published attributes itself."""

    @abstractmethod
    def read_sids(self, positions: np.ndarray) -> list[list[int]]:
        """Each item's Semantic ID, in a model that has a decoder."""

    @abstractmethod
    def read_rule(self, position: int) -> str:
        """An item's targeting as it was written, or "" if it has none."""

    @abstractmethod
    def titles(self, ids: list[str]) -> dict[str, str]:
        """The start of the text of each of those items that came to this segment with content."""


class IndexSnapshot(ABC):
    """The published index and the upserted items, as they stand between two edits."""

    module: Retriever  # as it was published
    encoding: RequestEncoding  # for all the segments
    segments: Sequence[Segment]
    executor: Executor  # whose pipeline searches all the segments
    slots: Tensor | None  # the `id_slots` of every row

    @abstractmethod
    def activate(self) -> None:
        """Makes the executor's pipeline read this snapshot, and `encoding` read the published numbers as they are now.

        The caller holds the engine's lock.
        """

    @abstractmethod
    def admit(self, requests: Sequence[PackedRequest]) -> None:
        """Arranges whatever eligibility the pipeline does not decide itself, for the requests of its next pass."""

    def encode(self, request: Request, lenient: bool = False) -> Prepared:
        """Encodes a request, or raises InputError. With `lenient`, a column that the catalog lacks is null."""
        return Prepared(request, self, self.encoding.encode(request, lenient))

    def submit(self, requests: Sequence[Prepared]) -> Running:
        return self.submit_packed([one.encoded for one in requests], True)

    def submit_packed(self, requests: Sequence[PackedRequest], with_slots: bool) -> Running:
        """Queues requests that `encoding` made, as `Executor.submit` does."""
        assert {one.generation for one in requests} <= {self.encoding.generation}
        slots = self.slots if with_slots else None
        return self.executor.submit(requests, slots, lambda indices: self.admit([requests[at] for at in indices]))

    def trace(self, prepared: Prepared) -> tuple[Trace, Stages]:
        """Runs one request, and keeps every step. The caller holds the engine's lock, in the executor's `running`."""
        self.admit([prepared.encoded])
        batch, stages = self.executor.stage(prepared.encoded)
        return self.executor.pipeline.trace(batch, stages), stages

    def columns(self) -> list[str]:
        """The catalog's attributes, with those that only upserts have brought."""
        return self.segments[-1].filters.names

    def find(self, ids: list[str]) -> np.ndarray:
        """The row that serves each id, even while it is paused, or -1."""
        rows = np.full(len(ids), -1, np.int32)
        for segment in self.segments:
            positions = segment.find(ids)
            rows = np.where(positions >= 0, segment.first + positions, rows)
        return rows

    def history_rows(self, ids: list[str]) -> np.ndarray:
        """The newest row of each id (int32), or -1. A deleted or former item has one too."""
        return self.encoding.history_rows(joined(ids))

    def titles(self, ids: list[str]) -> list[str]:
        """The start of each item's text, or "" where there is none."""
        found = {item_id: title for segment in self.segments for item_id, title in segment.titles(ids).items()}
        return [found.get(item_id, "") for item_id in ids]

    def read_ids(self, rows: np.ndarray) -> list[str]:
        return self.read(rows, lambda segment, positions: segment.ids.read(torch.from_numpy(positions)))

    def read(self, rows: np.ndarray, read: Callable[[Segment, np.ndarray], list[T]]) -> list[T]:
        """Calls `read` with each segment's positions among `rows`, and returns what it gives in the order of `rows`."""
        if len(self.segments) == 1:
            return read(self.segments[0], rows)
        found = np.empty(len(rows), object)
        for segment in self.segments:
            if len(at := np.flatnonzero((rows >= segment.first) & (rows < segment.end))):
                found[at] = np.fromiter(read(segment, rows[at] - segment.first), object, len(at))
        return found.tolist()
