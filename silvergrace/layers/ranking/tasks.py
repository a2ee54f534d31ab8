"""The task heads: the chances that the user's next event is on an item, and that it has each label."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.layers.ann.cache import Cached

ESTIMATES = ("score", "relevance")  # what `TaskHeads` gives before the tasks


class TaskHeads(nn.Module):
    """Turns scores into chances. `level` is an even chance, and the odds grow e-fold with each `temperature` above.

    One hidden layer serves all tasks: a projection of the item's vector, which the user scales and shifts. The user's
    features have weights of their own, as the state holds only what bears on the next item.
    `item_logits` [entries, tasks] is what each item's own labels add to that.
    """

    def __init__(
        self,
        item_logits: Tensor,
        level: float,
        temperature: float,
        vector_width: int,
        state_width: int,
        feature_count: int,
        hidden: int,
    ) -> None:
        super().__init__()
        self.item_logits = nn.Buffer(item_logits)
        self.level = level
        self.temperature = temperature
        self.vector_width = vector_width
        self.state_width = state_width
        self.feature_count = feature_count
        self.hidden = hidden
        self.item = nn.Parameter(torch.randn(hidden, vector_width))
        self.context = nn.Linear(state_width, 2 * hidden)
        self.features = nn.Parameter(0.1 * torch.randn(feature_count + 1, 2 * hidden))  # row 0 is for padding
        self.out = nn.Parameter(torch.zeros(item_logits.size(1), hidden))
        self.bias = nn.Parameter(torch.zeros(item_logits.size(1)))

    def forward(self, scores: Tensor, last: Tensor, features: Tensor, candidates: Cached) -> Tensor:
        """The ranker's scores [B, C] -> [B, C, 2 + tasks]: the `ESTIMATES`, and each task's chance."""
        return self._estimates(scores, self.logits(last, features, candidates) if self.bias.size(0) > 0 else None)

    def rescale(self, length: float, unit: float) -> None:
        """As `Ranker.rescale`."""
        self.item.data /= length
        self.level, self.temperature = self.level * unit, self.temperature * unit

    def typical(self, scores: Tensor, entries: Tensor) -> Tensor:
        """As `forward`, from what is known of the items [B, C] alone."""
        return self._estimates(scores, self.bias + self.item_logits[entries])

    def _estimates(self, scores: Tensor, logits: Tensor | None) -> Tensor:
        relevance = ((scores - self.level) / self.temperature).sigmoid().unsqueeze(2)
        estimates = [scores.unsqueeze(2), relevance]
        if logits is not None:
            estimates.append(relevance * logits.sigmoid())
        return torch.cat(estimates, 2)

    def logits(self, last: Tensor, features: Tensor, candidates: Cached) -> Tensor:
        """Each label's log-odds [B, C, tasks], should the next event be there, from last [B, E] and features [B, F]."""
        by_features = (F.embedding(features + 1, self.features) * (features >= 0).unsqueeze(2)).sum(1)
        scale, shift = (self.context(last / self.state_width**0.5) + by_features).unsqueeze(1).chunk(2, 2)
        hidden = F.silu(F.linear(candidates.vectors, self.item) * (1 + scale) + shift)
        return F.linear(hidden, self.out, self.bias) + self.item_logits[candidates.entries]
