"""Builds the `Boost` layer: each item's trend, and what its value under the formula is worth as a score."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.indexing.boosts import SHARPNESS
from silvergrace.layers.ranking.boost import Boost, Worth, boost_table, typical_values
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.publish.training.trained import TrainedLayers

CANDIDATE = -7.0  # the log-odds of a typical candidate
REACH = 15.0  # units of score from a typical item to a very valuable one, under a formula that ignores the score
ITEMS = 100_000  # that the formula is tried on
SAMPLE = 2048  # vectors, which stand in for queries where no encoder was trained


class _Scale(NamedTuple):
    """The scores that candidates have."""

    typical: float
    unit: float  # a difference that matters: in a trained model, an e-fold of relevance
    query_length: float  # that gives such scores, where queries may have any


def build_boost(
    layers: TrainedLayers | None, value: ValueModel | None, vectors: Tensor | None, entries: Tensor
) -> tuple[Boost, float] | None:
    """The layer and the unit of its scores, or None without trend or a formula. `entries` are by row.

    Without `vectors`, a score is a pretrained decoder's log-probability.
    """
    trend, tasks = (None, None) if layers is None else (layers.trend, layers.tasks)
    if trend is None and value is None:
        return None
    # Copies, as the check of an earlier shard has left these layers on the device.
    trend, tasks = trend and copy.deepcopy(trend).cpu(), tasks and copy.deepcopy(tasks).cpu()
    if tasks is None:
        scale = _Scale(CANDIDATE, SHARPNESS, 0.0) if vectors is None else _scale_of(vectors)
        entries = torch.zeros(value.columns.size(1) if value else 0, dtype=torch.int32)
    else:
        scale = _Scale(tasks.level + CANDIDATE * tasks.temperature, tasks.temperature, 0.0)
    worth = None if value is None else _fit_worth(value, tasks, entries, scale)
    return Boost(boost_table(trend, worth, value, tasks, entries), trend, worth, SHARPNESS / scale.unit), scale.unit


def _scale_of(vectors: Tensor) -> _Scale:
    """The scores of the catalog's own vectors with those that are near them."""
    vectors = vectors[:: max(len(vectors) // SAMPLE, 1)].cpu().double()
    scores = vectors[:: max(len(vectors) // 64, 1)] @ vectors.T
    typical, spread = float(scores.quantile(0.99, dim=1).median()), float(scores.std(1, correction=0).median())
    return _Scale(typical, spread / 2 or abs(typical) / 8 or 1.0, float(vectors.norm(dim=1).median()))


def _fit_worth(value: ValueModel, tasks: TaskHeads | None, entries: Tensor, scale: _Scale) -> Worth:
    """Fits the layer to a sample of the items, at the typical score and one and two units above it.

    A formula that multiplies by a column adds in logs, and one that adds a column does so as it is. The form in which
    the items' boosts depend less on the score is taken, which is exact for both kinds and a guide for others.
    """
    sample = slice(None, None, max(len(entries) // ITEMS, 1))

    def values_of(columns: Tensor) -> Tensor:
        some = ValueModel(value.steps, value.operands, value.constants, columns)
        scores = [scale.typical + step * scale.unit for step in range(3)]
        return torch.stack([typical_values(some, tasks, entries[sample], score) for score in scores]).double()

    def logs(values: Tensor) -> Tensor:
        return values[:, (values > 0).all(0)].log()

    values = values_of(value.columns[:, sample])
    # With other cells too, as the items may all have one bid today and others after an upsert.
    varied = torch.cat([values, values_of(3 * value.columns[:, sample].clamp(-1e30, 1e30) + 1)], 1)
    logarithmic = logs(varied).size(1) > 0 and _drift(logs(varied)) <= _drift(varied)
    levels = max(logs(values), logs(varied)[:, :1], key=torch.numel) if logarithmic else values
    centre, (first, second) = float(levels[0].median()), levels.diff(dim=0).median(1).values.tolist()
    high = float(levels[0].kthvalue(max(math.floor(0.999 * levels.size(1)) - 2, 1)).values)
    slope = first if first > 0 else max(high - centre, 0) / REACH or 1.0
    powerlike = logarithmic and 0 < second < 0.99 * first
    return Worth(scale.typical, logarithmic, centre, slope / scale.unit, scale.query_length if powerlike else 0.0)


def _drift(levels: Tensor) -> float:
    """How much the items differ in their gain from a higher score, as a share of the typical gain."""
    gains = levels[1] - levels[0]
    return float((gains - gains.median()).abs().mean() / gains.abs().mean().clamp(min=1e-300))
