"""The trained towers, as the later stages of training read them."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.towers.encoder import Encoding, UserEncoder
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.metrics import ndcg
from silvergrace.publish.training.trend import TrendHistory

TEMPERATURE = 0.07  # of the softmax over dense scores, in training
TRUSTS = 1, 0.85, 0.7, 0.55, 0.4  # that taste may be given beside trend


class FrozenTowers(NamedTuple):
    """The user encoder and every item's vector, which later stages learn from and do not change."""

    encoder: UserEncoder
    features: np.ndarray  # [users, F]: each user's feature ids
    vectors: Tensor  # [N + former, D]
    entries: Tensor  # int32 [N + former]: each item's entry in the ranker's tables, or 0
    catalog_size: int  # N: only these items may be returned
    trend: TrendHistory | None = None
    temperature: float = TEMPERATURE  # as served: the difference of scores that is an e-fold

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

    def states(self, histories: Spans, runs: np.ndarray, steps: np.ndarray) -> Tensor:
        """The states [any, E] after the first `steps` items of each of these `runs`."""
        return self.encode(histories)[0].states[self.tensor(runs), self.tensor(steps)]

    def scores(self, queries: Tensor) -> Tensor:
        """The dense scores [B, N] of the catalog's items."""
        return queries @ self.vectors[: self.catalog_size].T

    def periods(self, histories: Spans) -> Tensor:
        """The period of the trend [B] in which the event after each history came."""
        following = histories.ends()
        return self.tensor(np.zeros_like(following) if self.trend is None else self.trend.periods[following])

    def trend_of(self, periods: Tensor, items: Tensor | None = None) -> Tensor | float:
        """What trend added in the `periods` [B] to the scores of `items` [B, C], or of the whole catalog."""
        if self.trend is None:
            return 0.0
        table = self.trend.table
        logits = table[periods, : self.catalog_size] if items is None else table[periods[:, None], items]
        return self.temperature * logits.float()

    def ranks(self, validation: Validation) -> Tensor:
        """Each target's place in the whole catalog. A request's own history is not counted as above it."""
        ranks = []
        for rows in validation.batches(len(self.vectors)):
            encoding, history = self.encode(validation[rows].histories)
            targets = self.tensor(validation.targets[rows]).unsqueeze(1)
            scores = encoding.query @ self.vectors.T
            scores[:, : self.catalog_size] += self.trend_of(self.periods(validation[rows].histories))
            scores[:, self.catalog_size :] = -math.inf
            wanted = scores.gather(1, targets)
            scores.scatter_(1, torch.where(history >= 0, history, targets), -math.inf)
            ranks.append((scores > wanted).sum(1))
        return torch.cat(ranks)

    def calibrate(self, later: Validation) -> float:
        """The temperature that ranks `later` events best. Tastes drift, so they are less sure than they were fitted."""

        def gain(temperature: float) -> float:
            return float(ndcg(self._replace(temperature=temperature).ranks(later)).mean())

        return max((TEMPERATURE / trust for trust in TRUSTS), key=gain)

    def lookup(self, items: Tensor) -> Cached:
        """What the embedding cache would give, if each item were its own row."""
        return Cached(items, F.embedding(items.clamp(min=0), self.vectors), self.entries[items])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.vectors.device, non_blocking=True)
