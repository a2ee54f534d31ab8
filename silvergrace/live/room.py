"""Where the pipeline reads the fresh segment: buffers of a fixed size, which each upsert overwrites.

So its CUDA graphs outlive an upsert. Only the segment's eligibility has shapes that change, and that runs just before
each pass and leaves a bitmap here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.executor import MOST_REQUESTS, Executor
from silvergrace.kernels.backend import power_of_two
from silvergrace.kernels.beam_step import Nodes
from silvergrace.kernels.int8 import Int8
from silvergrace.layers.batch import Batch
from silvergrace.layers.codec import Encoded
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.targeting import Constraints
from silvergrace.live.segment import Segment
from silvergrace.staging import Staging, Widths

LEAST_PLACES = 2048


class Size(NamedTuple):
    places: int  # at least one more than the items, as every bitmap has a spare bit
    columns: int

    @classmethod
    def of(cls, segment: Segment) -> "Size":
        return cls(power_of_two(32 * segment.eligibility.words, LEAST_PLACES), len(segment.groups))


class Room:
    """`entries` and `values` go on from those of the published catalog, so that one index reads both."""

    def __init__(self, size: Size, published: Pipeline) -> None:
        cache, generator, value = published.cache, published.generator, published.value
        self.size, self.first = size, len(cache.codes)
        ints = functools.partial(torch.zeros, dtype=torch.int32, device=cache.codes.device)
        nodes = 0 if generator is None else 2 + len(generator.widths) * size.places
        self.bitmap = ints(MOST_REQUESTS, size.places // 32)
        self.vectors = cache.scales.new_zeros(size.places, cache.halves.size(1))
        self.items = Int8(cache.codes.new_zeros(size.places, cache.codes.size(1)), cache.scales.new_zeros(size.places))
        self.trie = Nodes(ints(nodes), ints(nodes), ints(nodes).short())
        self.positions = torch.arange(size.places, dtype=torch.int32, device=cache.codes.device)
        self.groups = ints(size.columns, size.places)
        self.entries = torch.cat([cache.entries, ints(size.places)])
        self.values = None if value is None else torch.nn.functional.pad(value.columns, [0, size.places])

    def fill(self, segment: Segment) -> None:
        """No pass may be launched meanwhile."""
        cache = segment.cache
        self.bitmap.zero_()
        pairs = [(self.vectors, cache.halves), *zip(self.items, cache.int8())]
        pairs.append((self.groups.T, segment.groups.T))
        if segment.trie is not None:
            pairs += [*zip(self.trie, segment.trie.nodes()), (self.entries[self.first :], cache.entries)]
        if self.values is not None:
            pairs.append((self.values[:, self.first :].T, segment.values.T))
        for target, source in pairs:
            target[: len(source)].copy_(source)
        self.vectors[: cache.size()].mul_(self.items.scales[: cache.size(), None])


class Usher:
    """Writes each request's eligible fresh items into the room, in a small CUDA graph of its own where they fit one."""

    def __init__(self, segment: Segment, room: Room, executor: Executor) -> None:
        self._segment, self._room, self._executor = segment, room, executor
        self._widths = executor.widths._replace(history=1, features=1, tokens=1)
        self._replays: dict[int, tuple[Staging, Callable[[], Tensor]]] = {}

    def admit(self, requests: Sequence[Encoded]) -> None:
        executor, size = self._executor, len(requests)
        if not executor.captures or not all(map(self._widths.hold, requests)):
            staging = Staging(size, 1, Widths.of(requests), executor.device)
            staging.fill(requests)
            self._mark(staging.upload())
            return
        size = power_of_two(size)
        if size not in self._replays:
            staging = self._blank(size)
            self._replays[size] = staging, executor.capture(functools.partial(self._mark, staging.upload()), small=True)
        staging, replay = self._replays[size]
        staging.fill(requests)
        staging.upload()
        replay()

    def rehearse(self) -> None:
        """Compiles any kernel that the segment is the first to need. It leaves the room as it is."""
        if self._executor.captures:
            self._eligible(self._blank(1).upload())

    def _blank(self, size: int) -> Staging:
        staging = Staging(size, 1, self._widths, self._executor.device)
        staging.fill([])
        return staging

    def _eligible(self, batch: Batch) -> Tensor:
        constraints = Constraints(batch.values, batch.number_slots, batch.numbers, batch.filter)
        return self._segment.eligibility(self._segment.targeting(constraints), constraints, batch.exclude)

    def _mark(self, batch: Batch) -> Tensor:
        words = self._eligible(batch)
        return self._room.bitmap[: len(words), : words.size(1)].copy_(words)
