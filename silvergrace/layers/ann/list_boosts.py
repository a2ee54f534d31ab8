"""What the IVF search knows of the items' boosts before it reads a list."""

from torch import Tensor, nn

from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class ListBoosts(nn.Module):
    """For each plane of boosts: the most boosted items, which every search scores, and a summary of each list's others.

    `hot` [planes, H] holds the rows whose boosts are above `floors` [planes], and then -1. `lifts` [planes, lists] is
    added to each list's nearness.
    """

    hot: Tensor
    floors: Tensor
    lifts: Tensor

    def forward(self, planes: Tensor) -> Tensor:
        """The lifts [B, lists] of requests with these `planes` [B]."""
        return self.lifts.index_select(0, planes)
