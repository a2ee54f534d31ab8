"""Where the pipeline reads the fresh segment: buffers of a fixed size, which each upsert overwrites.

So its CUDA graphs outlive an upsert. Only the segment's eligibility has shapes that change, and the `Usher` runs that
in the middle of each pass and leaves a bitmap here.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace import graphs
from silvergrace.executor import MOST_REQUESTS
from silvergrace.kernels.backend import power_of_two
from silvergrace.kernels.beam_step import Nodes
from silvergrace.kernels.branches import meanwhile
from silvergrace.kernels.int8 import Int8
from silvergrace.layers.pipeline import Pipeline
from silvergrace.live.segment import Segment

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
        self.waiting: Callable[[], None] | None = None  # writes the bitmap of the pass that is being launched
        self._pool = torch.cuda.graph_pool_handle() if self.bitmap.is_cuda else None

    def eligible(self, requests: int) -> Tensor:
        """int32 [B, NW]. The later a pass asks, the more of the usher's time on the host is hidden."""
        meanwhile(self._admit)
        return self.bitmap[:requests]

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """In memory apart from the pipeline's, which is midway. The last graph is kept, as a pool ends with it."""
        self._kept = graphs.capture(work, self._pool, small=True)
        return self._kept

    def _admit(self) -> None:
        waiting, self.waiting = self.waiting, None
        if waiting is not None:
            waiting()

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
