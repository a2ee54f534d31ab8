"""Boosts: one number for each item, in the units of a score, by which trend and value steer retrieval.

    prediction = taste + trend          what a ranked request retrieves by = prediction + worth

Taste is the dense score. An item's worth is how much more score a typical item would need to be as valuable as it is.

Up to 2,048 items that are boosted above all others are always scored, and each list's nearness is raised by a summary
of its other items. A node's lift is the log of the mean exponential of the boosts under it. That mean counts ineligible
items too, which can waste a place in the beam but changes no score, because a sum for each request would read every
item's boost. On Beauty with real rules and lognormal bids, such a sum took `generative` from 97.0% to 97.7% of the best
top 100's value, and left `hybrid` at 99.9%.
"""

import torch
from torch import Tensor, nn

from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.ranking.value import ValueModel


@dataclass_layer
class Trend(nn.Module):
    """What recent events add to each item's score, and all that a refresh needs to count on.

    Entries are those of the ranker's tables, where 0 stands for all items without events.
    """

    scores: Tensor  # [entries]
    counts: Tensor  # [half-lives, entries], as they had decayed by `end`
    end: float  # Unix seconds
    half_lives: list[float]
    weights: list[float]
    level: float  # added to the log of an item's share of the next events, so that a typical event's is near 0
    debut: float  # the log of the share that a new item got in the log
    debuts: float  # how many were new at a time

    def forward(self, entries: Tensor) -> Tensor:
        return self.scores[entries]


@dataclass_layer
class Worth(nn.Module):
    """Turns the formula's value of an item, at the typical `score`, into a boost.

    Near that score the value, or if `logarithmic` its log, is `centre` for a typical item and grows by `slope`.
    Where the formula is a power of the score, boosts suit queries of the length `query_length`. Otherwise that is 0.
    """

    score: float
    logarithmic: bool
    centre: float
    slope: float
    query_length: float

    def forward(self, values: Tensor) -> Tensor:
        values = values.double()
        if self.logarithmic:
            values = values.clamp(min=1e-38).log()  # what has no value comes last, and still by taste
        return ((values - self.centre) / self.slope).clamp(-1e30, 1e30).float()


@dataclass_layer
class Boost(nn.Module):
    """Every item's boosts. `table` [planes, N] has its trend, and with a formula then its trend plus its worth.

    The decoder's log-probabilities move by `beam_gain` for each unit of score.
    """

    table: Tensor
    trend: Trend | None
    worth: Worth | None
    beam_gain: float

    def forward(self, rank: Tensor) -> Boosts:
        """The boosts of requests that are ranked or not, [B]. Only a ranked one is steered by value."""
        return Boosts(self.table, rank.clamp(0, self.table.size(0) - 1).int())

    def trend_of(self, rows: Tensor) -> Tensor:
        return self.table[0][rows]

    def search_query(self, query: Tensor, rank: Tensor) -> Tensor:
        """The queries [B, D] at the length that the boosts suit. The ranked results are scored from their own."""
        if self.worth is not None:
            if self.worth.query_length > 0:
                scaled = nn.functional.normalize(query, dim=1, eps=1e-30) * self.worth.query_length
                query = torch.where(rank[:, None] > 0, scaled, query)
        return query


def typical_values(value: ValueModel, tasks: TaskHeads | None, entries: Tensor, score: float) -> Tensor:
    """The formula's value [N] of each of its items, for a typical user who gives them all this `score`."""
    values = []
    for rows in torch.arange(value.columns.size(1), device=value.columns.device).split(1 << 20):
        scores = value.columns.new_full([1, len(rows)], score)
        estimates = scores[:, :, None] if tasks is None else tasks.typical(scores, entries[rows][None])
        values.append(value(estimates, rows[None])[0])
    return torch.cat(values)


def boost_table(
    trend: Trend | None, worth: Worth | None, value: ValueModel | None, tasks: TaskHeads | None, entries: Tensor
) -> Tensor:
    """The `table` of a `Boost`, for items with these `entries` [N] and the columns of `value`."""
    planes = [torch.zeros(len(entries), device=entries.device) if trend is None else trend(entries)]
    if worth is not None and value is not None:
        planes.append(planes[0] + worth(typical_values(value, tasks, entries, worth.score)))
    return torch.stack(planes)
