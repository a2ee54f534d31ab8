"""The item tower and the encoder as one model, with its loss."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.config import Config
from silvergrace.indexing.embedding.items import TowerInputs, item_vectors
from silvergrace.layers.towers.encoder import UserEncoder
from silvergrace.layers.towers.item_encoder import ItemTower
from silvergrace.publish.training import distributed
from silvergrace.publish.training.batches import Group, encode_groups, lay_out
from silvergrace.publish.training.features import Features
from silvergrace.publish.training.frozen_towers import TEMPERATURE, FrozenTowers
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.loop import Objective
from silvergrace.publish.training.metrics import ndcg
from silvergrace.publish.training.trend import TrendHistory

CPU_CELLS, GPU_CELLS = 1 << 20, 1 << 28  # logits at once; on a CPU they stay in the cache
ID_DROPOUT = 0.1  # items that lose their id embedding for a step, so that a new item works without one


class FixedVectors(NamedTuple):
    """The vectors of items whose content is gone, which a refresh keeps as they were."""

    places: Tensor  # [N]: each item's among `vectors`, or -1
    vectors: Tensor

    def over(self, made: Tensor, items: Tensor | slice) -> Tensor:
        """The vectors that the tower `made` for the items, with these in their places."""
        places = self.places[items]
        return torch.where(places[:, None] >= 0, self.vectors[places], made)


class Candidates(NamedTuple):
    """The items [C] of one step's softmax: the batch's own, and a uniform sample of the rest."""

    items: Tensor  # ascending
    counts: Tensor  # float32: how many items each stands for, which keeps the softmax's denominator unbiased
    dropped: Tensor  # bool: it has no id embedding for this step


class TwoTowerModel(Objective):
    """The two towers with their loss. The first `catalog_size` items may be returned, and the rest are former items."""

    def __init__(
        self,
        catalog: TowerInputs,
        catalog_size: int,
        codes: list[int],
        features: Features,
        config: Config,
        trend: TrendHistory | None,
    ) -> None:
        super().__init__()
        encoder, width = config.encoder, config.encoder.width
        tower = ItemTower(int(catalog.rows.max()) + 1, catalog.content.size(1), codes, width)
        user_encoder = UserEncoder(
            vector_width=width,
            width=width,
            heads=encoder.heads,
            layers=encoder.layers,
            max_history=encoder.max_history,
            feature_count=features.layer.count,
            input_dropout=config.training.input_dropout,
            dropout=config.training.dropout,
            feature_lists=features.lists,
        )
        self.encoder, self.tower = user_encoder.to(catalog.rows.device), tower.to(catalog.rows.device)
        self.features = features.table
        self.catalog = catalog
        self.catalog_size = catalog_size
        self.trend = trend and trend.to(catalog.rows.device)
        self.fixed: FixedVectors | None = None
        self.temperature = TEMPERATURE  # as served
        self.negatives = config.training.negatives

    def frozen(self) -> FrozenTowers:
        vectors, entries = item_vectors(self.tower, self.catalog), (self.catalog.rows + 1).int()
        vectors = vectors if self.fixed is None else self.fixed.over(vectors, slice(None))
        return FrozenTowers(
            self.encoder, self.features, vectors, entries, self.catalog_size, self.trend, self.temperature
        )

    def batch(self, windows: Spans, random: np.random.Generator) -> list[Candidates | Group]:
        """The candidates, and then groups in which an item is its place among those."""
        count, device = len(self.catalog), self.catalog.rows.device
        groups, used = lay_out(windows, self.features, self.trend and self.trend.periods, device.type == "cpu", random)
        drawn = random.choice(count, min(count, self.negatives), replace=False)
        items = np.union1d(used, drawn).astype(np.int64)
        counts = np.full(len(items), count / len(drawn), np.float32)
        counts[np.searchsorted(items, used)] = 1
        candidates = Candidates(*map(torch.from_numpy, (items, counts, random.random(len(items)) < ID_DROPOUT)))
        if not distributed.is_single():
            self.rows_read = {self.tower.ids: self.catalog.rows[candidates.items].clamp(min=0)}

        def placed(tensor: Tensor) -> Tensor:
            return torch.from_numpy(np.searchsorted(items, tensor.numpy()))

        groups = [one._replace(histories=placed(one.histories), targets=placed(one.targets)) for one in groups]
        return [candidates, *groups] if groups else []

    def forward(self, candidates: Candidates, *groups: Group) -> Tensor:
        """The loss of predicting each target from the events before it."""
        items, biases = candidates.items, candidates.counts.log()[None]
        rows = self.catalog.rows[items].masked_fill(candidates.dropped, -1)
        vectors = self.tower(rows, self.catalog.content[items], self.catalog.tokens[items])
        vectors = vectors if self.fixed is None else self.fixed.over(vectors, items)
        queries = torch.cat([queries for _, queries in encode_groups(self.encoder, groups, vectors)]) / TEMPERATURE
        if self.trend is not None:
            biases = biases + self.trend.table[:, items]
        targets, periods, shares = map(torch.cat, zip(*((one.targets, one.periods, one.shares) for one in groups)))
        return SoftmaxLoss.apply(queries.float(), vectors.float(), biases, targets, periods, shares)

    def validate(self, validation: Validation) -> tuple[float, dict[str, float]]:
        rank = self.frozen().ranks(validation)
        gain = float(ndcg(rank).mean())
        return gain, {"validation_recall@10": float((rank < 10).float().mean()), "validation_ndcg": gain}


class SoftmaxLoss(torch.autograd.Function):
    """The cross-entropies of `queries` [B, D] @ `vectors`.T [D, C] against `targets` [B], summed with `weights` [B].

    Each query adds the row `periods` [B] of `biases` [any, C] to its logits. This is most of a step, so it is computed
    with its gradient a few rows at a time, and the logits never exist at once.
    """

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        vectors: Tensor,
        biases: Tensor,
        targets: Tensor,
        periods: Tensor,
        weights: Tensor,
    ) -> Tensor:
        step = max(64, (GPU_CELLS if queries.is_cuda else CPU_CELLS) // len(vectors))
        loss = queries.new_zeros(())
        by_query, by_vector = [], torch.zeros_like(vectors)
        for rows, wanted, period, weight in zip(
            *(one.split(step) for one in (queries, targets[:, None], periods, weights[:, None]))
        ):
            errors = torch.addmm(biases if len(biases) == 1 else biases[period], rows, vectors.T).softmax(1)
            hits = errors.gather(1, wanted)
            loss -= (hits.clamp(min=torch.finfo(hits.dtype).tiny).log() * weight).sum()
            errors.scatter_(1, wanted, hits - 1)
            by_query.append(errors @ vectors * weight)
            by_vector += errors.T @ (rows * weight)
        context.save_for_backward(torch.cat(by_query).float(), by_vector)
        return loss

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        by_query, by_vector = context.saved_tensors
        return by_query * gradients[0], by_vector * gradients[0], None, None, None, None
