"""The prefix tree of the catalog's Semantic IDs."""

import torch
from torch import Tensor, nn

from silvergrace.kernels.decode.beam_step import beam_step
from silvergrace.kernels.decode.beams import Beams, Matchers, Nodes
from silvergrace.kernels.decode.lifts import lifts_by_code
from silvergrace.kernels.decode.subtree import subtree
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.select.counting import Counted
from silvergrace.layers.dataclass_layer import dataclass_layer

NO_LIFTS = torch.zeros(0, 0, device="cpu")


@dataclass_layer
class Trie(nn.Module):
    """The tree that a beam search goes down. It moves only by `step`, which a trie of other items overrides.

    Items have positions in the order of their SIDs, so that every node is a range of positions.
    Nodes are numbered level by level from the root, 0, and one spare node closes each level. Node n has the code
    `codes[n]`, the children from `eldest[n]` and the positions from `starts[n]`, each up to those of node n + 1.
    """

    eldest: Tensor
    starts: Tensor
    codes: Tensor
    rows: Tensor  # by position
    positions: Tensor  # by row
    widest: list[int]  # the most children of a node at each depth
    lifts: Tensor = NO_LIFTS  # [planes, nodes]: the boosts of each node's items, summed up as a log-probability

    def nodes(self) -> Nodes:
        return Nodes(self.eldest, self.starts, self.codes)

    def step(
        self,
        logits: Tensor,
        beams: Beams,
        bitmap: Counted,
        matchers: Matchers | None,
        level: int,
        width: int,
        planes: Tensor | None = None,
    ) -> Beams:
        """The best `width` children of beams at the depth `level`, of those that the bitmap or the matchers admit.

        With `planes` [B], they are chosen and ordered with their lifts added. Their scores stay log-probabilities.
        """
        lifts = self.lifts_for(planes)
        return beam_step(logits, beams, self.nodes(), bitmap, self.widest[level], width, matchers, lifts)

    def lifts_for(self, planes: Tensor | None) -> Boosts | None:
        lifts: Boosts | None = None
        if planes is not None:
            lifts = Boosts(self.lifts, planes)
        return lifts

    def child_lifts(self, beams: Beams, planes: Tensor, codes: int) -> Tensor:
        """The lift [B, M, codes] that a step gives each beam's child by each code, or -inf where it has none."""
        return lifts_by_code(self.nodes(), beams.nodes, Boosts(self.lifts, planes), codes)

    def subtree(self, beams: Beams, through: Tensor, bitmap: Counted, level: int, items: int) -> list[Beams]:
        """The beams, and then each level of the nodes between them and the first `items` eligible items under them."""
        sizes = level_sizes(self.widest, level, beams.nodes.size(1), items)
        # Each beam that is alive holds an eligible item, and those come first.
        top = Beams(beams.scores, beams.nodes, beams.parents[:, : sizes[0]], beams.codes[:, : sizes[0]])
        return [top] + subtree(beams.nodes, through, self.nodes(), bitmap, sizes[1:], items)


def level_sizes(widest: list[int], level: int, beams: int, items: int) -> list[int]:
    """The most nodes above `items` items: among `beams` at the depth `level`, and at each depth below."""
    sizes = [min(beams, items)]
    for children in widest[level:]:
        sizes.append(min(sizes[-1] * children, items))
    return sizes
