"""The index interface over the published segment and the fresh ones."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.kernels.runtime.backend import power_of_two
from silvergrace.layers.codec.batch import Batch
from silvergrace.layers.pipeline import candidates_of, constraints_of
from silvergrace.live.fresh_buffers import FreshBuffers
from silvergrace.live.fresh_segment import FreshSegment
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor, names_candidates, widened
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
        self._replays: dict[tuple[int, Widths], tuple[Staging, Callable[[], Tensor]]] = {}
        if executor.captures:  # compiles any kernel that this segment is the first to need, and writes nothing
            self._eligible(Staging(1, 1, self._widths, executor.device).upload([]), False)

    def admit(self, packed: Sequence[PackedRequest]) -> None:
        executor, requests = self._executor, list(map(self._segment.constrain, packed))
        widths, named = widened(self._widths, requests), names_candidates(requests)
        if not executor.captures or not all(map(widths.hold, requests)):
            self._mark(Staging(len(requests), 1, Widths.of(requests), executor.device).upload(requests), named)
            return
        size = power_of_two(len(requests))
        if (size, widths) not in self._replays:
            staging = Staging(size, 1, widths, executor.device)
            work = functools.partial(self._mark, staging.upload([]), named)
            self._replays[size, widths] = staging, self._buffers.capture(work)
        staging, replay = self._replays[size, widths]
        staging.upload(requests)
        replay()

    def _eligible(self, batch: Batch, named: bool) -> Tensor:
        constraints, only = constraints_of(batch), candidates_of(batch, named)
        return self._segment.eligibility(self._segment.targeting(constraints), constraints, batch.exclude, only)

    def _mark(self, batch: Batch, named: bool) -> Tensor:
        words, first = self._eligible(batch, named), (self._segment.first - self._buffers.first) // 32
        return self._buffers.bitmap[: len(words), first : first + words.size(1)].copy_(words)
