"""Decides which fresh items each request of a pass may be shown."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from silvergrace.executor import Executor
from silvergrace.kernels.backend import power_of_two
from silvergrace.layers.batch import Batch
from silvergrace.layers.pipeline import constraints_of
from silvergrace.live.room import Room
from silvergrace.live.segment import Deferred, Segment
from silvergrace.staging import Staging, Widths


class Usher:
    """Writes the room's bitmap, in a small CUDA graph of its own where the requests fit one."""

    def __init__(self, segment: Segment, room: Room, executor: Executor) -> None:
        self._segment, self._room, self._executor = segment, room, executor
        self._widths = executor.widths._replace(history=1, features=1, tokens=1)
        self._replays: dict[int, tuple[Staging, Callable[[], Tensor]]] = {}

    def admit(self, requests: Sequence[Deferred]) -> None:
        """For the next pass. The work is done when that asks for the bitmap."""
        self._room.waiting = functools.partial(self._admit, requests)

    def _admit(self, deferred: Sequence[Deferred]) -> None:
        executor, size, requests = self._executor, len(deferred), list(map(self._segment.finish, deferred))
        if not executor.captures or not all(map(self._widths.hold, requests)):
            self._mark(Staging(size, 1, Widths.of(requests), executor.device).upload(requests))
            return
        size = power_of_two(size)
        if size not in self._replays:
            staging = Staging(size, 1, self._widths, executor.device)
            self._replays[size] = staging, self._room.capture(functools.partial(self._mark, staging.upload([])))
        staging, replay = self._replays[size]
        staging.upload(requests)
        replay()

    def rehearse(self) -> None:
        """Compiles any kernel that the segment is the first to need. It leaves the room as it is."""
        if self._executor.captures:
            self._eligible(Staging(1, 1, self._widths, self._executor.device).upload([]))

    def _eligible(self, batch: Batch) -> Tensor:
        constraints = constraints_of(batch)
        return self._segment.eligibility(self._segment.targeting(constraints), constraints, batch.exclude)

    def _mark(self, batch: Batch) -> Tensor:
        words = self._eligible(batch)
        return self._room.bitmap[: len(words), : words.size(1)].copy_(words)
