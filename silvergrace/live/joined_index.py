"""The index interface over the published segment and the fresh ones."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.kernels.runtime.backend import power_of_two
from silvergrace.layers.codec.batch import Batch
from silvergrace.layers.pipeline import constraints_of
from silvergrace.live.fresh_buffers import FreshBuffers
from silvergrace.live.fresh_segment import FreshSegment
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.id_slots import concat_slots
from silvergrace.runtime.index import IndexSnapshot, Segment
from silvergrace.runtime.staging import Staging, Widths


class JoinedIndex(IndexSnapshot):
    """The snapshot of a catalog that has upserted items."""

    def __init__(
        self, earlier: IndexSnapshot, fresh: list[FreshSegment], buffers: FreshBuffers, executor: Executor
    ) -> None:
        """`executor` runs a pipeline that reads `buffers`. The segments that `earlier` has too keep their graphs."""
        self.module, self.executor = earlier.module, executor
        self.segments, self.fresh, self._buffers = [earlier.segments[0], *fresh], fresh, buffers
        self.slots = concat_slots([segment.slots for segment in self.segments])
        self.encoding = self._encoding_after(earlier.encoding)
        kept = earlier._eligibility if isinstance(earlier, JoinedIndex) and earlier.executor is executor else {}
        self._eligibility: dict[Segment, FreshEligibility] = {
            segment: kept.get(segment) or FreshEligibility(segment, buffers, executor) for segment in fresh
        }

    def activate(self) -> None:
        self.encoding = self._encoding_after(self.encoding)
        self._buffers.fill(self.fresh)
        for name, column in rewritten_columns(self.segments[0].constraints.compiler).items():
            self._buffers.regroup(self.fresh, name, column)

    def admit(self, requests: Sequence[PackedRequest]) -> None:
        """Leaves each fresh segment to be decided when the pass asks for the bitmap."""
        self._buffers.waiting = [functools.partial(one.admit, requests) for one in self._eligibility.values()]

    def _encoding_after(self, earlier: RequestEncoding) -> RequestEncoding:
        return earlier.over(self.segments[0].filters, [segment.encoding for segment in self.fresh])


class FreshEligibility:
    """Decides which of a fresh segment's items each request may be shown, and writes that into the buffers' bitmap.

    It runs in a small CUDA graph of its own where the requests fit one.
    """

    def __init__(self, segment: FreshSegment, buffers: FreshBuffers, executor: Executor) -> None:
        self._segment, self._buffers, self._executor = segment, buffers, executor
        self._widths = executor.widths._replace(history=1, features=1, tokens=1)
        self._replays: dict[int, tuple[Staging, Callable[[], Tensor]]] = {}
        if executor.captures:  # compiles any kernel that this segment is the first to need, and writes nothing
            self._eligible(Staging(1, 1, self._widths, executor.device).upload([]))

    def admit(self, packed: Sequence[PackedRequest]) -> None:
        executor, requests = self._executor, list(map(self._segment.constrain, packed))
        if not executor.captures or not all(map(self._widths.hold, requests)):
            self._mark(Staging(len(requests), 1, Widths.of(requests), executor.device).upload(requests))
            return
        size = power_of_two(len(requests))
        if size not in self._replays:
            staging = Staging(size, 1, self._widths, executor.device)
            self._replays[size] = staging, self._buffers.capture(functools.partial(self._mark, staging.upload([])))
        staging, replay = self._replays[size]
        staging.upload(requests)
        replay()

    def _eligible(self, batch: Batch) -> Tensor:
        constraints = constraints_of(batch)
        return self._segment.eligibility(self._segment.targeting(constraints), constraints, batch.exclude)

    def _mark(self, batch: Batch) -> Tensor:
        words, first = self._eligible(batch), (self._segment.first - self._buffers.first) // 32
        return self._buffers.bitmap[: len(words), first : first + words.size(1)].copy_(words)
