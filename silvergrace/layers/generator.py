"""Generative retrieval: beam search down the trie, steered by eligibility."""

import torch
from torch import Tensor, nn

from silvergrace.kernels.beam_step import Beams, beam_step
from silvergrace.kernels.counting import Counted, count_bits
from silvergrace.kernels.expand import Leaves, expand
from silvergrace.kernels.int8 import Int8
from silvergrace.kernels.prefix_step import prefix_step
from silvergrace.kernels.top_k import Top
from silvergrace.layers.beam_decoder import BeamDecoder
from silvergrace.layers.eligibility import Eligibility
from silvergrace.layers.encoder import Encoding
from silvergrace.layers.matcher import PrefixMatcher
from silvergrace.layers.targeting import Constraints
from silvergrace.layers.trie import Trie


class Generator(nn.Module):
    """`eligibility` sees the items in the trie's order. `widths` gives the beam's width after each level, and
    `most_decoded` the items under as many of the fullest SIDs as the last beam holds. A `matcher` steers the beam in
    place of eligibility, which then only checks the items under it.
    """

    def __init__(
        self,
        decoder: BeamDecoder,
        trie: Trie,
        eligibility: Eligibility,
        matcher: PrefixMatcher | None,
        widths: list[int],
        items_per_sid: int,
        most_decoded: int,
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.trie = trie
        self.eligibility = eligibility
        self.matcher = matcher
        self.widths = widths
        self.items_per_sid = items_per_sid
        self.most_decoded = most_decoded

    def eligible(self, facts: Tensor, constraints: Constraints, exclude: Tensor) -> Counted:
        """Each request's eligible positions. `exclude` holds rows."""
        positions = torch.where(exclude >= 0, self.trie.positions[exclude], exclude)
        return count_bits(self.eligibility(facts, constraints, positions))

    def decode(self, encoding: Encoding, lengths: Tensor, bitmap: Counted, constraints: Constraints) -> Beams:
        """The likeliest SIDs that hold an eligible item. `lengths` [B] are those of the histories."""
        return self.steps(encoding, lengths, bitmap, constraints)[-1]

    def steps(self, encoding: Encoding, lengths: Tensor, bitmap: Counted, constraints: Constraints) -> list[Beams]:
        """The beams after each level."""
        context, step = self.decoder.begin(encoding.states, lengths + 1, encoding.last, sum(self.widths[:-1]))
        root = torch.zeros([lengths.size(0), 1], dtype=torch.int32, device=lengths.device)
        beams = Beams(root.float(), root, root, root)
        levels: list[Beams] = []
        if self.matcher is not None:
            matchers = self.matcher(constraints)
        for level, width in enumerate(self.widths):
            step = self.decoder.advance(context, step, beams)
            if self.matcher is not None:
                beams = prefix_step(step.logits, beams, self.trie.nodes(), matchers, self.trie.widest[level], width)
            else:
                beams = beam_step(step.logits, beams, self.trie.nodes(), bitmap, self.trie.widest[level], width)
            levels.append(beams)
        return levels

    def expand(self, beams: Beams, bitmap: Counted, items: Int8, queries: Int8, budgets: Tensor, size: int) -> Top:
        """Up to `budgets` [B] <= size eligible rows under the beams, likeliest first."""
        trie = self.trie
        leaves = Leaves(beams.scores, beams.nodes, trie.starts, trie.rows, self.items_per_sid, self.most_decoded)
        return expand(items, queries, bitmap, leaves, budgets, size)
