"""The early ranker: the dense score, plus a learned correction that starts at zero."""

from typing import Final

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.ranking.event_summary import EventSummary


class Ranker(nn.Module):
    """Scores candidates, reading each one's vector once, in one product with a few probes that the request makes.

    The probes are the query, `interactions` learned variants of it, the history's `recent` newest items, and its means.
    An MLP of `hidden` units, which the user's state shifts, mixes those logits with what the event log says of the
    candidate, and with whether the user has seen it.
    """

    # Cosines differ by tenths, and the MLP learns fastest from inputs and an output that differ by about one.
    INPUT_GAIN: Final[float] = 5.0
    OUTPUT_GAIN: Final[float] = 0.1

    def __init__(
        self, summary: EventSummary, vector_width: int, state_width: int, interactions: int, recent: int, hidden: int
    ) -> None:
        super().__init__()
        self.summary = summary
        self.vector_width = vector_width
        self.state_width = state_width
        self.interactions = interactions
        self.recent = recent
        self.hidden = hidden
        self.gates = nn.Parameter(torch.randn(interactions, vector_width))
        self.fading = nn.Buffer(torch.tensor([0.5, 0.8, 1.0]))  # of an item's weight in each mean, for each newer item
        self.context = nn.Linear(state_width + 1, hidden)
        probes = 1 + interactions + len(self.fading) + recent
        self.up = nn.Linear(probes + recent + summary.statistics.size(1) + 5, hidden, bias=False)
        self.down = nn.Linear(hidden, 1, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, last: Tensor, query: Tensor, history: Cached, candidates: Cached) -> Tensor:
        """Scores candidates [B, C], from last [B, E], query [B, D] and history [B, T] (left-aligned, then -1)."""
        rows = F.pad(history.rows, [0, 1], value=-1.0)  # one more empty place, so that T may be 0
        valid = rows >= 0
        lengths = valid.sum(1, keepdim=True)
        vectors = F.pad(history.vectors, [0, 0, 0, 1]).masked_fill(~valid.unsqueeze(2), 0.0)
        newest = lengths - 1 - torch.arange(self.recent, device=rows.device)
        newest = newest.masked_fill(newest < 0, rows.size(1) - 1)

        products = candidates.vectors @ self._probes(query, vectors, lengths, newest).transpose(1, 2)
        entries = F.pad(history.entries, [0, 1]).masked_fill(~valid, 0).gather(1, newest)
        follows = self.summary.follows(entries, candidates.entries).transpose(1, 2) * self.INPUT_GAIN
        repeats = _repeats(rows, candidates.rows).to(products.dtype)
        closest = products[:, :, -1 - self.recent : -1].amax(2)
        single = torch.stack([closest, follows.amax(2), follows.sum(2), repeats.sign(), repeats.log1p()], 2)
        features = torch.cat([products[:, :, :-1], follows, self.summary(candidates.entries), single], 2)

        context = self.context(torch.cat([last / self.state_width, lengths.to(last.dtype).log1p()], 1))
        correction = self.down(F.silu(self.up(features) + context.unsqueeze(1))).squeeze(2)
        return products[:, :, -1] + self.OUTPUT_GAIN * correction

    def rescale(self, length: float, unit: float) -> None:
        """Changes the weights to suit item vectors that are `length` times as long, and scores `unit` times as far."""
        weights, by_query = self.up.weight.data, 1 + self.interactions
        weights[:, :by_query] /= length
        weights[:, by_query : by_query + len(self.fading) + self.recent] /= length**2
        weights[:, -5] /= length**2  # the closest of the newest items
        self.down.weight.data *= unit

    def _probes(self, query: Tensor, history: Tensor, lengths: Tensor, newest: Tensor) -> Tensor:
        """The probes [B, probes + 1, D]. The newest items come last, and then the plain query, for the dense score."""
        direction = F.normalize(query, dim=1).unsqueeze(1)  # a request's own vector may have any length
        ages = (lengths - 1 - torch.arange(history.size(1), device=history.device)).unsqueeze(1)
        weights = self.fading.unsqueeze(1).pow(ages.clamp(min=0)) * (ages >= 0)
        probes = [
            direction,
            direction * self.gates,
            weights / weights.sum(2, keepdim=True).clamp(min=1) @ history,
            history.gather(1, newest.unsqueeze(2).expand(-1, -1, self.vector_width)),
        ]
        return torch.cat([torch.cat(probes, 1) * self.INPUT_GAIN, query.unsqueeze(1)], 1)


def _repeats(history: Tensor, candidates: Tensor) -> Tensor:
    """How often each candidate's row [B, C] is in the history [B, T]."""
    ordered, rows = history.long().sort(1)[0], candidates.long().contiguous()
    return (torch.searchsorted(ordered, rows, right=True) - torch.searchsorted(ordered, rows)) * (rows >= 0)
