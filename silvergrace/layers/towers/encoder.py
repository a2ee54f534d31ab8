"""The user encoder: a causal transformer over the item vectors of a history."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Encoding(NamedTuple):
    """What the user encoder makes of a batch of histories."""

    states: Tensor  # [B, T + 1, E]: position t has read t items, so the first `length + 1` are valid
    last: Tensor  # [B, E]: the last valid state
    query: Tensor  # [B, D], of unit length: its dot product with an item's vector is the dense score


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Dropout from uniform draws, which a CPU makes faster than Bernoulli ones."""
    if not training or rate == 0:
        return x
    return x * torch.rand_like(x).ge_(rate).div_(1 - rate)


def _state_at(states: Tensor, positions: Tensor) -> Tensor:
    """One of each request's states, as [B, 1, E]."""
    return states.gather(1, positions[:, None, None].expand(-1, 1, states.size(2)))


class EncoderBlock(nn.Module):
    """One pre-norm transformer block, with causal attention that is biased by distance."""

    def __init__(self, width: int, heads: int, max_history: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.heads = heads
        self.max_history = max_history
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        # Attention is biased by distance rather than by position, so that every length of history trains every
        # other. The heads start with different tastes for recent items. The last row is for the start token.
        distances = torch.arange(max_history + 1) % max_history
        self.bias = nn.Parameter(-torch.outer(distances.log1p(), torch.arange(1, heads + 1) / heads))

    def forward(self, x: Tensor, distances: Tensor, future: Tensor, only: Tensor | None = None) -> Tensor:
        """Transforms x [B, T + 1, E], or gives `only` [B] one position of each, as [B, 1, E].

        distances (rows of `bias`) and future (bool) are [T + 1, T + 1].
        """
        bias = F.embedding(distances, self.bias).permute(2, 0, 1).masked_fill(future, float("-inf"))
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, [3, self.heads, -1])
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        if only is None:
            bias = bias.unsqueeze(0)
        else:
            x, bias = _state_at(x, only), bias.transpose(0, 1).index_select(0, only).unsqueeze(2)
            q = q.gather(2, only[:, None, None, None].expand(-1, self.heads, 1, q.size(3)))
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.to(q.dtype).contiguous())
        x = x + dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout, self.training)
        return x + dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))), self.dropout, self.training)


class UserEncoder(nn.Module):
    """Encodes a history and a user's features, of which `UserFeatures` can give `feature_count`.

    `feature_lists`, int32 [feature_count + 1], gives the features of one list attribute one number, and padding -1.
    It is empty if no attribute is a list.
    """

    def __init__(
        self,
        vector_width: int,
        width: int,
        heads: int,
        layers: int,
        max_history: int,
        feature_count: int,
        input_dropout: float,
        dropout: float,
        feature_lists: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.vector_width = vector_width
        self.width = width
        self.heads = heads
        self.layers = layers
        self.max_history = max_history
        self.feature_count = feature_count
        self.input_dropout = input_dropout
        self.dropout = dropout
        self.feature_lists = nn.Buffer(torch.zeros(0, dtype=torch.int32) if feature_lists is None else feature_lists)
        self.start = nn.Parameter(torch.randn(width))
        self.features = nn.Parameter(0.3 * torch.randn(feature_count + 1, width))  # row 0 is for padding
        # Both projections start as the identity, so that an untrained query already points at items like the last.
        self.to_state = nn.Parameter(torch.eye(width, vector_width))
        self.to_query = nn.Parameter(torch.eye(vector_width, width))
        self.blocks = nn.ModuleList(EncoderBlock(width, heads, max_history, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, history: Tensor, lengths: Tensor, features: Tensor, last_only: bool = False) -> Encoding:
        """Encodes history [B, T, D] (oldest first, left-aligned), its lengths [B] and features [B, F] (then -1).

        With `last_only`, the last block works on each request's last state alone, and `states` holds no other.
        """
        steps = torch.arange(history.size(1) + 1, device=history.device)
        history = history.masked_fill((steps[1:] > lengths[:, None]).unsqueeze(2), 0.0)
        items = F.linear(history, self.to_state) * self.vector_width**0.5
        start = self.start + (F.embedding(features + 1, self.features) * self._weights(features).unsqueeze(2)).sum(1)
        x = dropout(torch.cat([start.unsqueeze(1), items], 1), self.input_dropout, self.training)

        distances = steps[:, None] - steps
        future = distances < 0
        distances = distances.clamp(min=0).masked_fill(steps == 0, self.max_history)
        for layer, block in enumerate(self.blocks):
            x = block(x, distances, future, lengths if last_only and layer == self.layers - 1 else None)
        states = self.norm(x)
        last = (states if last_only and self.layers > 0 else _state_at(states, lengths)).squeeze(1)
        return Encoding(states, last, self.queries(last))

    def _weights(self, features: Tensor) -> Tensor:
        """Each feature's weight [B, F]. However long a list is, its values together weigh about as much as one."""
        if self.feature_lists.size(0) == 0:
            return features >= 0
        lists = self.feature_lists[features + 1]
        return (features >= 0) * (lists.unsqueeze(2) == lists.unsqueeze(1)).sum(2).float().rsqrt()

    def earlier_query(self, states: Tensor, lengths: Tensor, part: int, parts: int) -> Tensor:
        """The query [B, D] as it was `part` / `parts` of the way through each history."""
        read = torch.minimum((lengths * part // parts).clamp(min=1), lengths)
        return self.queries(_state_at(states, read).squeeze(1))

    def queries(self, states: Tensor) -> Tensor:
        """The dense head: [..., E] -> [..., D]."""
        return F.normalize(F.linear(states, self.to_query), dim=-1)
