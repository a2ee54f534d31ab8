"""The trained towers, as the later stages of training read them."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.towers.encoder import Encoding, UserEncoder
from silvergrace.publish.training.histories import Spans
from silvergrace.publish.training.trend import TrendHistory

TEMPERATURE = 0.07  # of the softmax over dense scores


class FrozenTowers(NamedTuple):
    """The user encoder and every item's vector, which later stages learn from and do not change."""

    encoder: UserEncoder
    features: np.ndarray  # [users, F]: each user's feature ids
    vectors: Tensor  # [N + former, D]
    entries: Tensor  # int32 [N + former]: each item's entry in the ranker's tables, or 0
    catalog_size: int  # N: only these items may be returned
    trend: TrendHistory | None = None

    def to(self, device: torch.device) -> "FrozenTowers":
        """The towers alone, without the trend."""
        encoder = copy.deepcopy(self.encoder).to(device)
        return self._replace(
            trend=None, encoder=encoder, vectors=self.vectors.to(device), entries=self.entries.to(device)
        )

    @torch.no_grad()
    def encode(self, histories: Spans) -> tuple[Encoding, Tensor]:
        """Encodes requests as serving does. Also gives their histories' items [B, T], padded with -1."""
        items, features = self.tensor(histories.padded()), self.tensor(self.features[histories.users]).long()
        return self.encoder(self.vectors[items], self.tensor(histories.sizes), features), items

    def scores(self, queries: Tensor) -> Tensor:
        """The dense scores [B, N] of the catalog's items."""
        return queries @ self.vectors[: self.catalog_size].T

    def periods(self, histories: Spans) -> Tensor:
        """The period of the trend [B] in which the event after each history came."""
        following = histories.starts + histories.sizes
        return self.tensor(np.zeros_like(following) if self.trend is None else self.trend.periods[following])

    def trend_of(self, periods: Tensor, items: Tensor | None = None) -> Tensor | float:
        """What trend added in the `periods` [B] to the scores of `items` [B, C], or of the whole catalog."""
        if self.trend is None:
            return 0.0
        table = self.trend.table
        logits = table[periods, : self.catalog_size] if items is None else table[periods[:, None], items]
        return TEMPERATURE * logits.float()

    def lookup(self, items: Tensor) -> Cached:
        """What the embedding cache would give, if each item were its own row."""
        return Cached(items, F.embedding(items.clamp(min=0), self.vectors), self.entries[items])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.vectors.device, non_blocking=True)
