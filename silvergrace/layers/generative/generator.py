"""Generative retrieval: from a request's constraints and encoding to the items under its likeliest Semantic IDs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from silvergrace.kernels.decode.beams import Beams, Leaves, Matchers
from silvergrace.kernels.decode.expand import expand
from silvergrace.kernels.quant.int8 import Boosts, Int8
from silvergrace.kernels.select.counting import Counted, count_bits
from silvergrace.kernels.select.top_k import Top
from silvergrace.layers.eligibility.index import Candidates, Eligibility
from silvergrace.layers.eligibility.targeting import Constraints
from silvergrace.layers.generative.beam_decoder import prompt_of
from silvergrace.layers.generative.beam_search import BeamSearch
from silvergrace.layers.generative.decoder_interface import Prompt, StepDecoder
from silvergrace.layers.generative.matcher import PrefixMatcher
from silvergrace.layers.generative.trie import Trie
from silvergrace.layers.towers.encoder import Encoding


class Generator(BeamSearch, nn.Module):
    """The generative retriever: a beam search, what steers it, and the expansion of its Semantic IDs to items.

    `eligibility` sees the items in the trie's order. A `matcher` steers the beam in its place, and it then only checks
    the items under the beam. `most_decoded` is the items under as many of the fullest SIDs as the last beam holds.
    """

    if TYPE_CHECKING:  # TorchScript would take an annotated child for a plain attribute
        decoder: Any  # ours, or a pretrained one

    def __init__(
        self,
        decoder: StepDecoder[Any],
        trie: Trie,
        eligibility: Eligibility,
        matcher: PrefixMatcher | None,
        widths: list[int],
        items_per_sid: int,
        most_decoded: int,
        tree_items: list[int],
    ) -> None:
        super().__init__(decoder, trie, widths, tree_items)
        self.eligibility = eligibility
        self.matcher = matcher
        self.items_per_sid = items_per_sid
        self.most_decoded = most_decoded

    def eligible(
        self, facts: Tensor, constraints: Constraints, exclude: Tensor, only: Candidates | None = None
    ) -> Counted:
        """Each request's eligible positions. `exclude` and `only` hold rows."""
        if only is not None:
            only = Candidates(only.named, self._positions(only.positions))
        return count_bits(self.eligibility(facts, constraints, self._positions(exclude), only))

    def _positions(self, rows: Tensor) -> Tensor:
        return torch.where(rows >= 0, self.trie.positions[rows], rows)

    def decode(self, encoding: Encoding, lengths: Tensor, bitmap: Counted, constraints: Constraints) -> Beams:
        """The likeliest SIDs that hold an eligible item. `lengths` [B] are those of the histories."""
        return self.steps(prompt_of(encoding, lengths), bitmap, constraints)[-1]

    def steps(
        self,
        prompt: Prompt,
        bitmap: Counted,
        constraints: Constraints,
        wanted: Tensor | None = None,
        planes: Tensor | None = None,
        least: int = 0,
    ) -> list[Beams]:
        """The beams after each level, as `search` gives them. Only the bitmap steers a beam that has a `least`."""
        matchers: Matchers | None = None
        if self.matcher is not None:
            if least == 0:
                matchers = self.matcher(constraints)
        return self.search(prompt, bitmap, matchers, wanted, planes, least)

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
        """Up to `budgets` [B] <= size eligible rows under the beams, in the beams' order."""
        trie, widened = self.trie, (beams.nodes.size(1) + self.widths[-1] - 1) // self.widths[-1]
        most = max(min(widened * self.most_decoded, trie.rows.size(0)), self.most_decoded)
        leaves = Leaves(beams.scores, beams.nodes, trie.starts, trie.rows, self.items_per_sid, most)
        return expand(items, queries, bitmap, leaves, budgets, size, boosts)
