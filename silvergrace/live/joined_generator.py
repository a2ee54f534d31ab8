"""Generative retrieval over the published items and the upserted ones."""

from typing import Self

import torch
from torch import Tensor

from silvergrace.kernels.decode.beams import Beams, Leaves, Matchers
from silvergrace.kernels.decode.expand import expand
from silvergrace.kernels.decode.joined_step import Fresh, joined_step
from silvergrace.kernels.decode.lifts import lifts_by_code
from silvergrace.kernels.quant.int8 import Boosts, Int8, boosts_at
from silvergrace.kernels.select.counting import Counted, count_bits
from silvergrace.kernels.select.top_k import Top, picked, picked_scores, top_k
from silvergrace.layers.generative.generator import Generator
from silvergrace.layers.generative.trie import Trie
from silvergrace.live.fresh_buffers import FreshBuffers


class JoinedBeams(Beams):
    """Beams that are in the fresh trie too. One that is alive has a node in either trie or in both."""

    fresh: Fresh

    def __new__(cls, beams: Beams, fresh: Fresh) -> Self:
        joined = super().__new__(cls, *beams)
        joined.fresh = fresh
        return joined


class JoinedTrie(Trie):
    """The published trie, whose buffers it shares, and the fresh one. One beam goes down both."""

    def __init__(self, trie: Trie, buffers: FreshBuffers) -> None:
        super().__init__(trie.eldest, trie.starts, trie.codes, trie.rows, trie.positions, trie.widest, trie.lifts)
        self._fresh = buffers

    def step(
        self,
        logits: Tensor,
        beams: Beams,
        bitmap: Counted,
        matchers: Matchers | None,
        level: int,
        width: int,
        planes: Tensor | None = None,
    ) -> JoinedBeams:
        if isinstance(beams, JoinedBeams):
            fresh = beams.fresh
        else:  # at the root, where the decoder's first step hides the host's time for the fresh bitmap
            eligible = count_bits(self._fresh.eligible_in_trie(len(logits)))
            fresh = Fresh(self._fresh.trie, eligible, beams.nodes, self._fresh.lifts)
        widest, lifts = self.widest[level], self.lifts_for(planes)
        chosen, nodes = joined_step(logits, beams, self.nodes(), bitmap, fresh, widest, width, matchers, lifts)
        return JoinedBeams(chosen, fresh._replace(nodes=nodes))

    def child_lifts(self, beams: Beams, planes: Tensor, codes: int) -> Tensor:
        """The greater of a child's lifts in the two tries."""
        nodes = beams.fresh.nodes if isinstance(beams, JoinedBeams) else beams.nodes
        fresh = lifts_by_code(self._fresh.trie, nodes, Boosts(self._fresh.lifts, planes), codes)
        return torch.maximum(super().child_lifts(beams, planes, codes), fresh)


class JoinedGenerator(Generator):
    """The published generator over a `JoinedTrie`, with beams up to `beams` wide. It never verifies in parallel."""

    def __init__(self, generator: Generator, buffers: FreshBuffers, beams: list[int], gain: float) -> None:
        """`gain` turns boosts into log-probabilities."""
        super().__init__(
            generator.decoder,
            JoinedTrie(generator.trie, buffers),
            generator.eligibility,
            generator.matcher,
            [min(wanted, width + buffers.size.places) for wanted, width in zip(beams, generator.widths)],
            generator.items_per_sid,
            generator.most_decoded,
            tree_items=[0] * len(beams),
        )
        self._fresh, self._gain = buffers, gain

    def expand(
        self,
        beams: Beams,
        bitmap: Counted,
        items: Int8,
        queries: Int8,
        budgets: Tensor,
        size: int,
        boosts: Boosts | None = None,
    ) -> Top:
        assert isinstance(beams, JoinedBeams)
        buffers, published = self._fresh, super().expand(beams, bitmap, items, queries, budgets, size, boosts)
        trie, fresh_bitmap, nodes, _ = beams.fresh
        leaves = Leaves(beams.scores, nodes, trie.items, buffers.order, self.items_per_sid, buffers.size.places)
        by_place = None if boosts is None else Boosts(boosts.table[:, buffers.first :], boosts.planes)
        fresh = expand(buffers.items, queries, fresh_bitmap, leaves, budgets, size, by_place)
        scores = torch.cat([published.scores, fresh.scores], 1)
        rows = torch.cat([published.indices, fresh.indices + buffers.first], 1)
        if boosts is None:
            top = top_k(scores, budgets, size)
            return Top(top.scores, picked(rows, top, -1))
        top = top_k(scores + self._gain * boosts_at(boosts, rows), budgets, size)
        return Top(picked_scores(scores, top), picked(rows, top, -1))
