"""Learns trend: how the decayed counts of an item's events foretell its share of the next ones.

    trend(item) = the sum over half-lives of weight * log(decayed count + FLOOR)

The log is cut into periods with equal numbers of events. An event is trained on with the trend as it stood before its
period, so the towers are left to learn taste alone. All that it takes from later is that an item exists by its first
period, as a catalog would have said.

Items without events share the events that new items got in the log.
"""

import copy
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import log_softmax
from torch import Tensor
from torch.nn import functional as F

from silvergrace.config import TrendConfig
from silvergrace.layers.items.log_record import LogRecord
from silvergrace.layers.ranking.boost import Trend
from silvergrace.publish.tables.columns import Events

log = logging.getLogger("silvergrace")

FLOOR = 0.02
PERIODS, LEAST_PERIODS = 256, 16
PERIOD_EVENTS = 50  # at least
MOST_CELLS = 1 << 28  # periods times items
HORIZON = 0.02  # the share of the log that a forecast must hold for, as a model serves until the next is published
ORIGINS = 12  # forecasts, from the end of the log backwards
SAMPLE = 30_000  # items that they are made for
STRAYS = 0.1  # times that have not come yet, as a share of those that lie as near before them
LEAST_GAIN = 0.05  # in the log-likelihood of an event, over counts that never fade, from which a log has a trend


class TrendHistory(NamedTuple):
    """Trend through the log, as logits. The last row of `table` is for the time after it."""

    table: Tensor  # float16 [periods + 1, items]
    periods: np.ndarray  # of each event of the log
    layer: Trend  # after the log, as logits, with every item as an entry
    report: dict[str, Any]

    def to(self, device: torch.device) -> "TrendHistory":
        return self._replace(table=self.table.to(device))


class _Periods(NamedTuple):
    """The events that training may see, by period."""

    starts: np.ndarray  # [periods + 1] seconds. The last is the log's end.
    of_event: np.ndarray
    times: np.ndarray
    items: np.ndarray
    weights: np.ndarray | float
    item_count: int

    def counts(self, half_life: float, earlier: np.ndarray | float = 0.0) -> Iterator[np.ndarray]:
        """Each item's decayed count of the events before each of the `starts`. It had `earlier` by the first."""
        weights = np.exp2((self.times - self.starts[1:][self.of_event]).clip(max=0) / half_life)
        added, counts = self.by_period(weights), np.zeros(self.item_count) + earlier
        yield counts
        for period, seconds in enumerate(np.diff(self.starts)):
            yield (counts := counts * 2 ** (-seconds / half_life) + added[[period]].toarray()[0])

    def firsts(self) -> np.ndarray:
        """Each item's first period with an event, or one that never comes."""
        first = np.full(self.item_count, len(self.starts))
        np.minimum.at(first, self.items, self.of_event)
        return first

    def by_period(self, weights: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array(
            (weights * self.weights, (self.of_event, self.items)), (len(self.starts) - 1, self.item_count)
        )


class _Forecast(NamedTuple):
    """A choice of half-lives, with its weights and how well it does."""

    half_lives: list[float]
    weights: np.ndarray
    likelihoods: np.ndarray  # at each origin, the mean log-likelihood of the events that follow


def fit_trend(events: Events, given: np.ndarray, items: int, config: TrendConfig, holdout: bool) -> TrendHistory | None:
    """The trend of the events that `given` marks, or None where the config or the log has none."""
    asked = config.seconds()
    # The events that --holdout keeps back lie all over the past, where the trend at the log's end would mislead.
    if config.half_lives == () or (holdout and not asked):
        return None
    periods = _cut(events, given, items) if events.timed and given.any() else None
    if periods is None or len(periods.starts) < 5:
        if asked:
            log.warning("trend.half_lives is not used: the log has no timestamps, or too few different ones.")
        return None
    trials = _Trials(periods, first := periods.firsts())
    steady, best = trials.fit([math.inf]), trials.fit(asked) if asked else trials.best()
    gains = best.likelihoods - steady.likelihoods
    if not asked and gains.mean() < max(LEAST_GAIN, 3 * gains.std() / math.sqrt(len(gains))):
        return None
    said = " and ".join(map(_said, best.half_lives))
    log.info("Trend: half-lives of %s, which gain %.2f nats an event.", said, gains.mean())
    none, weights = torch.zeros(len(best.half_lives), items), best.weights.tolist()
    start = Trend(none[0], none, periods.starts[0], best.half_lives, weights, trials.level, trials.debut, trials.debuts)
    report = {"half_lives_s": best.half_lives, "weights": weights, "gain": float(gains.mean())}
    return _history(start, periods, first, events.times, report)


def continue_trend(earlier: Trend, entries: Tensor, events: Events, new: np.ndarray, report: Any) -> TrendHistory:
    """The trend once the `new` events are counted too. `entries` [items] are those that the items had in `earlier`."""
    periods = _cut(events, new, len(entries), earlier.end)
    first = np.where(entries.numpy() > 0, -1, periods.firsts())
    start = _changed(earlier, counts=earlier.counts[:, entries] * (entries > 0))
    return _history(start, periods, first, events.times, report)


def replay_trend(
    today: TrendHistory, record: LogRecord, entries: Tensor, events: Events, new: np.ndarray
) -> TrendHistory:
    """The history to train with where some `new` events were counted already, so that none is in its own trend."""
    trained = _changed(today.layer, counts=record.trend_counts, end=record.trend_end)
    past = continue_trend(trained, entries * (record.trend_counts[0, entries] >= 0), events, new, today.report)
    past.table[-1] = today.table[-1]
    return past._replace(layer=today.layer)


def _history(start: Trend, periods: _Periods, first: np.ndarray, times: np.ndarray, report: Any) -> TrendHistory:
    """Counts through the periods. `start` has every item's counts before them, and `first` its first period."""
    table, idle = torch.empty(len(periods.starts), len(first), dtype=torch.float16), periods.starts[0] - start.end
    earlier = start.counts.double().numpy() * np.exp2(-idle / np.array(start.half_lives))[:, None]
    for period, counts in enumerate(zip(*map(periods.counts, start.half_lives, earlier))):
        logits, seen = start.weights @ np.log(np.stack(counts) + FLOOR), first < period
        logits -= np.logaddexp.reduce(logits[seen]) if seen.any() else logits.max()
        logits[first == period] = start.debut  # an item is in the catalog by its first period, and is new there
        logits[(first > period) & (first < len(table))] = -math.inf
        table[period] = torch.from_numpy((logits + start.level).clip(-60, 60))
    latest = torch.from_numpy(np.stack(counts)).float()
    layer = _changed(start, scores=table[-1].float(), counts=latest, end=float(periods.starts[-1]))
    return TrendHistory(table, np.searchsorted(periods.starts[1:-1], times, side="right"), layer, report)


def trend_layer(history: TrendHistory, known: np.ndarray, new: int, unit: float) -> Trend:
    """The trend after the log, whose entries are the items `known`. The rest is as for `with_new_items`."""
    scores, counts = history.layer.scores[known], history.layer.counts[:, known]
    layer = _changed(history.layer, scores=F.pad(unit * scores, [1, 0]), counts=F.pad(counts, [1, 0]))
    return with_new_items(layer, new, unit)


def with_new_items(trend: Trend, count: int, unit: float) -> Trend:
    """The trend for a catalog in which `count` items have no events. A `unit` of score is an e-fold.

    They share what new items got in the log, so that a large idle catalog cannot crowd out the rest. But none is held
    less likely than the median of the items with events.
    """
    scores, shared = trend.scores.clone(), trend.debut - math.log(max(count / trend.debuts, 1))
    scores[0] = max(unit * (shared + trend.level), float(scores[1:].median()))
    return _changed(trend, scores=scores)


def _changed(trend: Trend, **fields: Any) -> Trend:
    changed = copy.deepcopy(trend)
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed


def _cut(events: Events, given: np.ndarray, item_count: int, since: float = -math.inf) -> _Periods:
    """The periods of the `given` events. Those before `since` came late, and are in the first."""
    times, weights = events.times[given], 1.0 if events.weights is None else events.weights[given]
    count = max(min(PERIODS, max(MOST_CELLS // item_count, LEAST_PERIODS), len(times) // PERIOD_EVENTS), 1)
    ordered = np.sort(times).clip(min=since) if len(times) else np.array([since])
    end = _end_of(ordered)
    starts = np.unique(ordered[np.arange(count) * len(times) // count].clip(max=end))
    return _Periods(
        np.append(starts, end),
        np.searchsorted(starts[1:], times, side="right"),
        times,
        events.items[given],
        weights,
        item_count,
    )


def _end_of(ordered: np.ndarray) -> float:
    """The log's end. Stray times may lie far ahead. They count as the latest, and do not make the rest look old."""
    count = len(ordered)
    if 0 < (past := int(np.searchsorted(ordered, time.time()))) < count:
        # Local times that were read as UTC lie ahead too, but as densely as the times before them.
        before = past - np.searchsorted(ordered, 2 * ordered[past - 1] - ordered[(past + count) // 2])
        count = past if count - past < STRAYS * before else count
    return ordered[max(count - 1 - max(3, len(ordered) // 1000), 0)]


class _Trials:
    """Forecasts of the log's latest spans from the events before each. `first` is each item's first period."""

    def __init__(self, periods: _Periods, first: np.ndarray) -> None:
        count = len(periods.starts) - 1
        span = max(round(HORIZON * count), 1)
        self._periods, self._origins = periods, list(range(count - span, count // 2 - 1, -span))[:ORIGINS][::-1]
        events = periods.by_period(np.ones(len(periods.items)))
        following = np.stack([events[origin : origin + span].sum(0) for origin in self._origins])
        seen = first < np.array(self._origins)[:, None]
        new = following * ~seen
        self.debuts = max(float((new > 0).sum(1).mean()), 1.0)
        # The log of a new item's events, as a share of those of the items that had some.
        self.debut = math.log((new.sum() + 1) / (following.sum() - new.sum() + 1) / self.debuts)
        shares = following[following > 0] / following.sum(1).mean()
        self.level = -float(np.average(np.log(shares), weights=shares))

        used = np.flatnonzero(seen[-1])
        self._sample = used if len(used) <= SAMPLE else np.random.default_rng(0).choice(used, SAMPLE, replace=False)
        self._seen = seen[:, self._sample] | ~seen[:, self._sample].any(1, keepdims=True)
        self._following = following[:, self._sample] * self._seen
        self._features: dict[float, np.ndarray] = {}

    def best(self) -> _Forecast:
        """The best half-life and its best partner, of those from half a period to twice the log's span."""
        lengths = np.diff(self._periods.starts[1:-1])
        shortest = max(float(np.median(lengths)) / 2, 1.0)
        choices = [float(f"{shortest * 3**step:.2g}") for step in range(math.ceil(math.log(4 * len(lengths), 3)) + 1)]

        def best_with(chosen: list[float]) -> _Forecast:
            fits = [self.fit(sorted([*chosen, one])) for one in choices if one not in chosen]
            return max(fits, key=lambda fit: fit.likelihoods.mean())

        return best_with(best_with([]).half_lives)

    def fit(self, half_lives: Sequence[float]) -> _Forecast:
        """The weights that make the events that followed likeliest, by Newton's method."""
        features = np.stack(list(map(self._feature, half_lives)), 2)  # [origins, items, half-lives]
        totals = self._following.sum(1)

        def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_shares = log_softmax(np.where(self._seen, features @ weights, -1e30), 1)
            return float((self._following * log_shares).sum() - weights @ weights), log_shares

        weights = np.full(len(half_lives), 1 / len(half_lives))
        score, log_shares = evaluate(weights)
        for _ in range(20):
            shares = np.exp(log_shares)
            centred = features - np.einsum("oi,oih->oh", shares, features)[:, None]
            gradient = np.einsum("oi,oih->h", self._following, centred) - 2 * weights
            flat = centred.reshape(-1, len(weights))
            curvature = flat.T @ (flat * (totals[:, None] * shares).reshape(-1, 1)) + 2 * np.eye(len(weights))
            step = np.linalg.solve(curvature, gradient)
            if step @ gradient < 1e-3:
                break
            while (trial := evaluate(weights + step))[0] < score and abs(step).max() > 1e-6:
                step /= 2
            weights, (score, log_shares) = weights + step, trial
        return _Forecast(list(half_lives), weights, (self._following * log_shares).sum(1) / totals.clip(min=1))

    def _feature(self, half_life: float) -> np.ndarray:
        if half_life not in self._features:
            counts = enumerate(self._periods.counts(half_life))
            rows = [one[self._sample] for period, one in counts if period in self._origins]
            self._features[half_life] = np.log(np.stack(rows) + FLOOR)
        return self._features[half_life]


def _said(seconds: float) -> str:
    length, unit = next((one for one in ((86_400, "d"), (3600, "h"), (60, "m")) if seconds >= one[0]), (1, "s"))
    return f"{seconds / length:.3g}{unit}"
