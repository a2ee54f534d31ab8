"""The item tower and the encoder as one model, with its loss."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.config import Config
from silvergrace.items.placing import Catalog
from silvergrace.layers.encoder import Encoding, UserEncoder
from silvergrace.layers.item_encoder import ItemTower
from silvergrace.publish.training.histories import Spans, by_length
from silvergrace.publish.training.softmax import softmax_loss

TEMPERATURE = 0.07
ID_DROPOUT = 0.1  # items that lose their id embedding for a step, so that a new item works without one
FEATURE_DROPOUT = 0.2  # likewise for requests that lack a user attribute
CPU_PADDING = 96  # places of padding that cost as much as one more pass through the layers


class Positions(NamedTuple):
    """Every position of some windows of about one length."""

    states: Tensor  # [windows, T + 1, E]
    valid: Tensor  # [rows]: the positions that are not padding, flat
    queries: Tensor  # [rows, D]
    targets: Tensor  # [rows]: the item that came next


class Model(nn.Module):
    """`features` [users, F] holds each user's feature ids, of which there are `feature_count`."""

    def __init__(
        self, catalog: Catalog, codes: list[int], features: np.ndarray, feature_count: int, config: Config
    ) -> None:
        super().__init__()
        self.catalog = catalog
        self.features = features
        self.settings = config.training
        self.device = catalog.rows.device
        encoder, width = config.encoder, config.encoder.width
        self.tower = ItemTower(int(catalog.rows.max()) + 1, catalog.content.size(1), codes, width)
        self.encoder = UserEncoder(
            vector_width=width,
            width=width,
            heads=encoder.heads,
            layers=encoder.layers,
            max_history=encoder.max_history,
            feature_count=feature_count,
            input_dropout=self.settings.input_dropout,
            dropout=self.settings.dropout,
        )
        self.to(self.device)

    def forward(self, windows: Spans, random: np.random.Generator) -> Tensor:
        """The mean loss of predicting each event of the windows from those before it."""
        groups = self._groups(windows)
        events = [group.padded() for group in groups]
        candidates, log_weights = self._candidates(np.concatenate([rows[rows >= 0] for rows in events]), random)
        chosen = self._tensor(candidates)
        rows = self.catalog.rows[chosen].masked_fill(self._tensor(random.random(len(candidates)) < ID_DROPOUT), -1)
        vectors = self.tower(rows, self.catalog.content[chosen], self.catalog.tokens[chosen])

        # From here on an item is its place among the candidates.
        read = self._read(groups, [np.searchsorted(candidates, rows) for rows in events], vectors, random)
        queries = torch.cat([group.queries for group in read]) / TEMPERATURE
        return softmax_loss(queries, vectors, self._tensor(log_weights), torch.cat([group.targets for group in read]))

    @torch.no_grad()
    def read(self, windows: Spans, vectors: Tensor, random: np.random.Generator) -> list[Positions]:
        """The windows as training sees them, given every item's vector, but in float32 as serving encodes them."""
        groups = self._groups(windows)
        with torch.autocast(self.device.type, enabled=False):
            return self._read(groups, [group.padded().clip(min=0) for group in groups], vectors, random)

    def _groups(self, windows: Spans) -> list[Spans]:
        return list(by_length(windows, CPU_PADDING if self.device.type == "cpu" else math.inf))

    def _read(
        self, groups: list[Spans], events: list[np.ndarray], vectors: Tensor, random: np.random.Generator
    ) -> list[Positions]:
        # One look-up serves all groups, as the gradient of each is as large as `vectors`.
        inputs = self._tensor(np.concatenate([rows[:, :-1].ravel() for rows in events]))
        histories = F.embedding(inputs, vectors).split([rows[:, :-1].size for rows in events])
        read = []
        for group, following, history in zip(groups, events, histories):
            count, size = following.shape
            # With no history the best guess is any event of the user's, not the oldest.
            following[:, 0] = following[np.arange(count), random.integers(group.sizes)]
            features = self.features[group.users]
            features = np.where(random.random(features.shape) < FEATURE_DROPOUT, -1, features).astype(np.int64)
            history = history.view(count, size - 1, self.tower.width)
            states = self.encoder(history, self._tensor(group.sizes - 1), self._tensor(features)).states
            places = np.flatnonzero(np.arange(size) < group.sizes[:, None])
            valid = self._tensor(places)
            queries = self.encoder.queries(states.flatten(0, 1).index_select(0, valid))
            read.append(Positions(states, valid, queries, self._tensor(following.ravel()[places])))
        return read

    def encode(self, histories: Spans, vectors: Tensor) -> tuple[Encoding, Tensor]:
        """Encode requests as serving does. Also gives their histories' items [B, T], padded with -1."""
        rows = self._tensor(histories.padded())
        features = self._tensor(self.features[histories.users]).long()
        return self.encoder(vectors[rows], self._tensor(histories.sizes), features), rows

    def _candidates(self, used: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The sorted items of one step's softmax, and the log of how many items each stands for.

        They are the batch's own and a uniform sample of the rest, so the softmax's denominator is unbiased.
        """
        count = len(self.catalog)
        drawn = random.choice(count, min(count, self.settings.negatives), replace=False)
        candidates = np.union1d(used, drawn).astype(np.int64)
        return candidates, np.where(np.isin(candidates, used), 0, math.log(count / len(drawn))).astype(np.float32)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)
