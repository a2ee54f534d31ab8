"""Counts the events into the ranker's summary of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.publish.tables.columns import Events, Impressions
from silvergrace.publish.training.histories import Spans, enumerate_runs

FOLLOWERS = 64  # kept for each item
REACH = 6  # an event follows this many before it,
FADING = 0.7  # less by this much for each event between them
PRIOR = 3  # events added to each item's count, so that one chance pair of rare items does not look like a rule


class _Log(NamedTuple):
    """The training events as flat tensors, in order."""

    entries: Tensor
    before: Tensor  # how many events of its user are older
    after: Tensor
    weights: Tensor


class EarlierSummary(NamedTuple):
    """What a refresh counts on from, by today's entries."""

    summary: EventSummary
    events: Events  # the log, with the weights and the impressions that are to be counted
    disjoint: bool  # whether the events to count are known to be others than its own. If not, each sum is the greater.


def summarize(
    histories: Spans, entries: Tensor, shown: Impressions | None = None, earlier: EarlierSummary | None = None
) -> EventSummary:
    """Builds the summary on the device of `entries` [N], which gives each item's entry."""
    runs, steps = enumerate_runs(histories.sizes)
    places = histories.starts[runs] + steps
    arrays = histories.items[places], steps, histories.sizes[runs] - 1 - steps
    items, before, after = (torch.from_numpy(array.astype(np.int64)).to(entries.device) for array in arrays)
    weights = torch.ones(len(places)) if histories.weights is None else torch.from_numpy(histories.weights[places])
    log = _Log(entries[items].long(), before, after, weights.to(entries.device))
    impressions = entries[:0] if shown is None else entries[torch.from_numpy(shown.items).to(entries.device)]
    totals, rates = _totals(log, impressions, int(entries.max()) + 1), shown is not None
    if earlier is not None:
        held, rates = earlier.summary.totals.to(totals), earlier.summary.statistics.size(1) == totals.size(1)
        totals = totals + held if earlier.disjoint else torch.where(totals[:, :1] > held[:, :1], totals, held)
    return EventSummary(_statistics(totals, rates), *_followers(log, totals[:, 0], earlier), totals)


def _totals(log: _Log, impressions: Tensor, size: int) -> Tensor:
    """Each entry's events, how many end and begin histories, how late in them they come, and its impressions.

    An item that tends to end histories is on the rise, and one that tends to begin them is on the wane.
    """
    lateness = (log.before + 0.5) / (log.before + log.after + 1) - 0.5
    weights = torch.stack([torch.ones_like(lateness), 0.5**log.after, 0.5**log.before, lateness], 1)
    sums = weights.new_zeros(size, 4).index_add_(0, log.entries, weights * log.weights[:, None])
    return torch.cat([sums, torch.bincount(impressions, minlength=size)[:, None]], 1)


def _statistics(totals: Tensor, rates: bool) -> Tensor:
    """Each entry's standardised statistics, with `rates` also how often it is chosen when shown."""
    counts, ends, beginnings, lateness, impressions = totals.unbind(1)
    columns = [counts.log1p(), ends.log1p(), beginnings.log1p(), lateness / (counts + PRIOR)]
    if rates:  # the log of its events over those that its showings would bring an average item
        showings = counts + impressions
        columns.append(((counts + PRIOR) / (showings * (counts.sum() / showings.sum()) + PRIOR)).log())
    known = torch.stack(columns, 1)[1:]
    standard = (known - known.mean(0)) / known.std(0, correction=0).clamp(min=0.05)
    return torch.nn.functional.pad(standard, [0, 0, 1, 0])


def _earlier_pairs(summary: EventSummary) -> tuple[Tensor, Tensor]:
    """The pairs that a summary kept, as keys, and how often each came together."""
    earlier, places = summary.strengths.nonzero().unbind(1)
    later, counts = summary.followers[earlier, places].long(), summary.totals[:, 0] + PRIOR
    together = summary.strengths[earlier, places].float().square() * (counts[earlier] * counts[later]).sqrt()
    return earlier * len(counts) + later, together


def _followers(log: _Log, counts: Tensor, before: EarlierSummary | None) -> tuple[Tensor, Tensor]:
    size = len(counts)
    keys, weights = [], []
    for gap in range(1, REACH + 1):
        at = (log.after >= gap).nonzero()[:, 0]
        at = at[(log.entries[at] > 0) & (log.entries[at + gap] > 0) & (log.weights[at + gap] > 0)]
        keys.append(log.entries[at] * size + log.entries[at + gap])
        weights.append(log.weights[at + gap] * FADING ** (gap - 1))
    if before is not None:
        old_keys, old_together = (tensor.to(counts.device) for tensor in _earlier_pairs(before.summary))
        keys.append(old_keys)
        weights.append(torch.zeros_like(old_together))
    pairs, pair_of = torch.cat(keys).unique(return_inverse=True)
    earlier, later = pairs // size, pairs % size
    together = counts.new_zeros(len(pairs)).index_add_(0, pair_of, torch.cat(weights))
    if before is not None:
        old = pair_of[len(pair_of) - len(old_keys) :]
        together[old] = together[old] + old_together if before.disjoint else together[old].maximum(old_together)
    strength = (together / ((counts[earlier] + PRIOR) * (counts[later] + PRIOR)).sqrt()).sqrt()

    order = strength.argsort(descending=True, stable=True)
    order = order[earlier[order].argsort(stable=True)]  # by item as the pairs are, and its strongest first
    places = torch.arange(len(pairs), device=counts.device) - torch.searchsorted(earlier, earlier)
    kept = places < FOLLOWERS
    cells, chosen = (earlier[kept], places[kept]), order[kept]
    followers = later.new_zeros(size, FOLLOWERS, dtype=torch.int32).index_put_(cells, later[chosen].int())
    strengths = counts.new_zeros(size, FOLLOWERS).index_put_(cells, strength[chosen])
    followers, ascending = followers.sort(dim=1, stable=True)
    return followers, strengths.gather(1, ascending).half()
