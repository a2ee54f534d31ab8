"""Where the pipeline reads the fresh segments: buffers of a fixed size, in which each edit overwrites what it changed.

So its CUDA graphs outlive an edit. Only the segments' eligibility has shapes that change. A `FreshEligibility` for each
runs that in the middle of a pass, and leaves a bitmap here.

When the items outgrow the buffers, new graphs are captured before the swap.
"""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.indexing.number_column import NumberColumn, find_codes
from silvergrace.kernels.decode.beams import Nodes
from silvergrace.kernels.quant.int8 import Int8
from silvergrace.kernels.runtime.backend import power_of_two
from silvergrace.kernels.runtime.branches import meanwhile
from silvergrace.kernels.select.bitmap import gather_bits
from silvergrace.layers.pipeline import Pipeline
from silvergrace.live.fresh_segment import FreshSegment
from silvergrace.runtime import graphs
from silvergrace.runtime.executor import MOST_REQUESTS

LEAST_PLACES = {"cpu": 2048, "cuda": 32_768}  # empty places cost a GPU next to nothing, and new buffers cost it seconds
SPARE_COLUMNS = 8
_PAST_CODES = 2**30


class Capacity(NamedTuple):
    """How many rows and columns the buffers have space for."""

    places: int
    columns: int

    @classmethod
    def at_least(cls, places: int, columns: int, device: torch.device) -> "Capacity":
        return cls(power_of_two(places, LEAST_PLACES[device.type]), columns + SPARE_COLUMNS)


class FreshBuffers:
    """The fresh items on the device, each at its row less `first`, which is called its place.

    `entries`, `values` and `boosts` go on from those of the published catalog, so that one index reads both.
    """

    def __init__(self, size: Capacity, published: Pipeline) -> None:
        cache, generator, value = published.cache, published.generator, published.value
        self.size, self.first = size, len(cache.halves)  # after any former items
        ints = functools.partial(torch.zeros, dtype=torch.int32, device=cache.codes.device)
        nodes = 0 if generator is None else 2 + len(generator.widths) * size.places
        self.bitmap = ints(MOST_REQUESTS, size.places // 32)
        self.vectors = cache.scales.new_zeros(size.places, cache.halves.size(1))  # less the cache's centre
        self.items = Int8(cache.codes.new_zeros(size.places, cache.codes.size(1)), cache.scales.new_zeros(size.places))
        self.trie = Nodes(ints(nodes), ints(nodes), ints(nodes).short())
        self.order = ints(size.places)  # the place of the item at each position of the trie
        self.groups = ints(size.columns, size.places)
        self.entries = torch.cat([cache.entries, ints(size.places)])
        more = self.first - cache.size() + size.places
        self.values = None if value is None else torch.nn.functional.pad(value.columns, [0, more])
        self.boosts = None if published.boost is None else torch.nn.functional.pad(published.boost.table, [0, more])
        self.lifts = cache.scales.new_zeros(0 if self.boosts is None else len(self.boosts), nodes)
        self._filled = weakref.WeakSet[FreshSegment]()
        self.waiting: list[Callable[[], None]] = []  # what writes the bitmap of the pass that is being launched
        self._pool = torch.cuda.graph_pool_handle() if self.bitmap.is_cuda else None

    def eligible(self, requests: int) -> Tensor:
        """The bitmap of eligible places, int32 [B, NW]. The later a pass asks, the more host time is hidden."""
        meanwhile(self._admit)
        return self.bitmap[:requests]

    def eligible_in_trie(self, requests: int) -> Tensor:
        """As `eligible`, in the trie's order."""
        return gather_bits(self.eligible(requests), self.order)

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures a graph in a pool apart from the running pipeline's. It keeps the last, as a pool ends with it."""
        self._kept = graphs.capture(work, self._pool, small=True)
        return self._kept

    def _admit(self) -> None:
        waiting, self.waiting = self.waiting, []
        for admit in waiting:
            admit()

    def fill(self, fresh: list[FreshSegment]) -> None:
        """Copies in the segments that it lacks, and the trie over them all. No pass may be launched meanwhile."""
        self.bitmap.zero_()
        for segment in fresh:
            if segment not in self._filled:
                self._fill_segment(segment)
        self._filled = weakref.WeakSet(fresh)
        if (trie := fresh[-1].trie) is not None:
            for target, source in zip(self.trie, trie.nodes):
                target[: len(source)].copy_(source)
            self.lifts[:, : trie.lifts.size(1)].copy_(trie.lifts)
            self.order[: len(trie.rows)].copy_(torch.from_numpy(trie.rows)).sub_(self.first)
            self.order[len(trie.rows) :] = self.size.places - 1  # which is a spare bit

    def regroup(self, fresh: list[FreshSegment], name: str, column: NumberColumn) -> None:
        """Gives the items the groups that their numbers have in a published column whose codes have changed."""
        for segment in fresh:
            numbers, groups = segment.numbers_and_groups(name)
            codes, first = find_codes(column.numbers, numbers), segment.first - self.first
            groups = torch.where((codes >= 0) | (groups < 0), codes, groups + _PAST_CODES)
            self.groups[segment.filters.names.index(name), first : first + len(groups)] = groups

    def _fill_segment(self, segment: FreshSegment) -> None:
        encodings, first = segment.items.encodings, segment.first - self.first
        places = slice(first, first + len(segment.items.rows))
        self.items.codes[places].copy_(encodings.codes)
        self.items.scales[places].copy_(encodings.scales)
        self.vectors[places].copy_(encodings.centred)
        self.groups[len(segment.groups) :, places] = -1
        self.groups[: len(segment.groups), places].copy_(segment.groups)
        if len(self.entries) > self.size.places:  # a model that was not trained has none
            self.entries[self.first :][places].copy_(encodings.entries)
        if self.values is not None:
            self.values[:, self.first :][:, places].copy_(segment.values)
        if self.boosts is not None:
            self.boosts[:, self.first :][:, places].copy_(segment.boosts)
