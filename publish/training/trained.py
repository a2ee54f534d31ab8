"""The results of training."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.packed_decoder import PackedDecoder
from silvergrace.layers.items.log_record import LogRecord
from silvergrace.layers.ranking.boost import Trend
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.towers.encoder import UserEncoder
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.publish.training.distillation import DistillationData


@dataclass(frozen=True)
class TrainedLayers:
    """Everything that was learned: on the CPU, in eval mode."""

    features: UserFeatures
    encoder: UserEncoder | None  # None beside the user's own
    decoder: Decoder | PackedDecoder | None  # None beside the user's own, or their encoder
    ranker: Ranker
    tasks: TaskHeads
    item_encoder: ItemEncoder
    trend: Trend | None = None
    record: LogRecord | None = None  # None without timestamps, or where events were held out

    def modules(self) -> list[nn.Module]:
        return [layer for layer in vars(self).values() if layer is not None]


class FormerItems(NamedTuple):
    """Items that a history may name and the catalog lacks, the most recent first."""

    ids: pa.LargeStringArray
    vectors: Tensor  # float32 [former, D], on the CPU
    entries: Tensor

    def take(self, rows: np.ndarray) -> "FormerItems":
        return FormerItems(self.ids.take(rows), self.vectors[rows], self.entries[rows])


@dataclass(frozen=True)
class TrainedModel:
    """The trained layers, with a catalog's vectors and SIDs under them."""

    layers: TrainedLayers
    vectors: Tensor  # float32 [N, D], in the order of Items; on any device
    sids: Tensor  # int64 [N, L]
    entries: Tensor  # [N]: each item's entry in the ranker's tables, or 0 if training never saw it
    report: dict[str, Any]  # plain JSON
    distillation: DistillationData | None = None  # where it was trained just now
    former: FormerItems | None = None

    @classmethod
    def of(
        cls, layers: TrainedLayers, data: DistillationData, report: dict[str, Any], ids: pa.Array, former: Tensor
    ) -> "TrainedModel":
        """What a training leaves, on the CPU. `ids` are those of all its items, and `former` the ones to remember."""
        for layer in layers.modules():
            layer.cpu().eval().requires_grad_(False)
        data = data.to(torch.device("cpu"))
        vectors, entries, count = data.teacher.vectors, data.teacher.entries.long(), data.teacher.catalog_size
        kept = FormerItems(ids.take(former.numpy()), vectors[former], entries[former])
        return cls(layers, vectors[:count], data.sids[:count], entries[:count], report, data, kept)

    def with_layers(self, **layers: Any) -> "TrainedModel":
        return replace(self, layers=replace(self.layers, **layers))
