"""An earlier model's tables under today's numbers of items and features.

`source` [entries] gives the entry that each of today's had in that model, or 0 for a new item.
"""

import copy

import torch
from torch import Tensor, nn

from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.publish.training.trained import TrainedLayers
from silvergrace.publish.training.two_tower import TwoTowerModel

_TOTALS = 5  # columns


def load_towers(model: TwoTowerModel, earlier: TrainedLayers, source: Tensor) -> None:
    """Gives the towers the earlier weights. A new item or feature starts by adding nothing."""
    assert earlier.encoder is not None
    assert earlier.item_encoder.tower is not None
    tower, encoder = earlier.item_encoder.tower.state_dict(), earlier.encoder.state_dict()
    model.tower.load_state_dict(tower | {"ids": nn.functional.pad(tower["ids"], [0, 0, 1, 0])[source[1:]]})
    features = _grown(encoder["features"], len(model.encoder.features))
    model.encoder.load_state_dict(encoder | {"features": features, "feature_lists": model.encoder.feature_lists})


def renumbered_tasks(earlier: TaskHeads, source: Tensor, feature_count: int) -> TaskHeads:
    heads = copy.deepcopy(earlier)
    heads.item_logits = nn.Buffer(earlier.item_logits[source] * (source > 0)[:, None])
    if len(earlier.bias):
        heads.feature_count, heads.features = feature_count, nn.Parameter(_grown(earlier.features, feature_count + 1))
    return heads


def renumbered_summary(earlier: EventSummary, source: Tensor) -> EventSummary:
    """Its followers are no longer in order, so it serves only to count on from. A file of format 1 gives no counts."""
    kept = (source > 0)[:, None] & bool(len(earlier.totals))
    today = source.new_zeros(len(earlier.statistics)).index_put_((source,), torch.arange(len(source)) * (source > 0))
    followers = today[earlier.followers[source]]
    totals = earlier.totals[source] * kept if len(earlier.totals) else torch.zeros(len(source), _TOTALS)
    strengths = earlier.strengths[source] * (kept & (followers > 0))
    return EventSummary(earlier.statistics[source], followers, strengths, totals)


def _grown(table: Tensor, rows: int) -> Tensor:
    return nn.functional.pad(table.detach(), [0, 0, 0, rows - len(table)])
