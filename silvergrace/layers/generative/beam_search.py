"""The beam search: the one loop that takes a decoder down a trie."""

from typing import Any

import torch
from torch import Tensor

from silvergrace.kernels.decode.beams import Beams, Matchers, root_beams
from silvergrace.kernels.decode.subtree import count_under, score_children
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.runtime.branches import always, decide, only_if
from silvergrace.kernels.select.counting import Counted
from silvergrace.kernels.select.top_k import top_k
from silvergrace.layers.generative.decoder_interface import Prompt, StepDecoder
from silvergrace.layers.generative.trie import Trie


class BeamSearch:
    """Finds the likeliest Semantic IDs that hold an eligible item. To be scripted, it is mixed into a module.

    `widths` gives the beam's width after each level. A request with at most `tree_items[l]` eligible items under its
    beam before step l takes no further step: all that is left is verified in one pass. Where that is 0, none is.
    """

    def __init__(self, decoder: StepDecoder[Any], trie: Trie, widths: list[int], tree_items: list[int]) -> None:
        super().__init__()
        self.decoder = decoder
        self.trie = trie
        self.widths = widths
        self.tree_items = tree_items
        self.cache_rows = sum(widths[:-1]) + len(widths) * max(tree_items)

    def search(
        self,
        prompt: Prompt,
        bitmap: Counted,
        matchers: Matchers | None = None,
        wanted: Tensor | None = None,
        planes: Tensor | None = None,
        least: int = 0,
    ) -> list[Beams]:
        """The beams after each level. If some requests of a batch are verified and some are not, only the last holds.

        `bitmap` has the eligible items in the trie's order, and steers the beam unless `matchers` do. A request whose
        `wanted` [B] is 0 may get no beams. `planes` [B] say which of the trie's lifts steer each request. With a
        `least` width above 0, no level is narrower unless it holds every child, and nothing is verified.
        """
        # TorchScript infers the state's type from the decoder, so no other function can be handed it.
        rows = self.cache_rows if least == 0 else sum([max(width, least) for width in self.widths[:-1]])
        state = self.decoder.prefill(prompt, rows)
        beams = root_beams(prompt.lengths.size(0), prompt.lengths.device)
        levels: list[Beams] = []
        verifies, done, final = max(self.tree_items) > 0 and least == 0, beams.nodes, beams
        if verifies:
            done = (beams.nodes > 0) if wanted is None else (wanted <= 0).unsqueeze(1)
            dead = beams.nodes.new_full([done.size(0), self.widths[-1]], -1)
            final = Beams(torch.full_like(dead, -float("inf"), dtype=torch.float32), dead, dead.long(), dead.long())
        for level, width in enumerate(self.widths):
            limit = self.tree_items[level]
            if verifies and limit > 0:
                through = count_under(beams.nodes, self.trie.nodes(), bitmap)
                counts = through[:, -1:].masked_fill(done, -1)
                bounds = [-1, (limit + 3) // 4, limit, self.trie.rows.size(0)]  # a small pass, a large one, or a step
                chosen = decide(counts[:, 0], bounds)
                below: list[Beams] = []
                for size in range(2):
                    if only_if(chosen, size):
                        tree = self.trie.subtree(beams, through, bitmap, level, bounds[size + 1])
                        parents, codes = [one.parents for one in tree[:-1]], [one.codes for one in tree[:-1]]
                        lifts = self.trie.lifts_for(planes)
                        below = _score_subtree(self.decoder.verify(state, parents, codes), tree, lifts, self.widths[-1])
                        _settle(final, below[-1], (counts > bounds[size]) & (counts <= bounds[size + 1]))
                if not only_if(chosen, 2):
                    return levels + below[:-1] + [final]
                done = counts <= limit
            logits, state = self.decoder.step(state, beams.parents, beams.codes)
            kept = width if least == 0 else max(width, min(least, logits.size(1) * logits.size(2)))
            beams = self.trie.step(logits, beams, bitmap, matchers, level, kept, planes)
            levels.append(beams)
        if verifies:
            _settle(final, beams, ~done)
            always()
            levels[-1] = final
        return levels


def _score_subtree(logits: list[Tensor], tree: list[Beams], lifts: Boosts | None, width: int) -> list[Beams]:
    """The levels below the first of `tree` with their scores, and of the last only the best `width` once lifted."""
    scored = tree[:1]
    for index, children in enumerate(tree[1:-1]):
        scored.append(score_children(logits[index], scored[-1].scores, children, None)[0])
    leaves, lifted = score_children(logits[-1], scored[-1].scores, tree[-1], lifts)
    best = top_k(lifted, leaves.nodes.new_full([leaves.nodes.size(0)], width), width)
    places = best.indices.clamp(min=0)
    dead = best.indices < 0
    nodes = leaves.nodes.gather(1, places).masked_fill(dead, -1)
    scores = best.scores if lifts is None else leaves.scores.gather(1, places).masked_fill(dead, -float("inf"))
    return scored[1:] + [Beams(scores, nodes, leaves.parents.gather(1, places), leaves.codes.gather(1, places))]


def _settle(final: Beams, found: Beams, requests: Tensor) -> None:
    """Copies `found` into `final`, for the `requests` [B, 1]."""
    for kept, new in zip(list(final), list(found)):
        torch.where(requests, new, kept, out=kept)
