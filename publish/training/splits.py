"""Divides a log among the stages of training.

With a trend, the log's latest span validates. It is 2% of the events, widened to hold 12,000 requests but never past
half of `training.validation_share`. It chooses the epoch and how far taste is trusted beside trend, and it trains the
ranker. The fewer items its events fall on, the closer the ranker keeps to the dense score, because it would otherwise
learn which of those few happened to rise. A span with under 100 users, or one that coarse times stretch past 30% of the
log, is not used.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from silvergrace.config import Config
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.histories import (
    MIN_VALIDATION_USERS,
    Spans,
    Validation,
    histories_until,
    requests_at,
    split_events,
    without_last,
)
from silvergrace.publish.training.trend import HORIZON

SPAN_MOMENTS = 12_000  # that the latest span is widened to hold, up to half of `validation_share`
LARGEST_SPAN = 0.3  # of the events, where so many share a time
TARGETS_PER_BASKET = 16
CATCH_UP = 0.2  # of the events, at least: the towers then train on these, so that the span does not displace all else


class Split(NamedTuple):
    """Each user's events, as each stage may read them."""

    first: Spans  # what the towers and the ranker learn from while `validation` is kept back
    validation: Validation
    latest: Spans | None  # what the towers then catch up on, where a span of time was kept back
    learned: Spans  # what they have learned from in the end
    counted: Spans  # all but what --holdout keeps back


def split_log(
    events: Events,
    config: Config,
    catalog_size: int,
    holdout: bool,
    by_time: bool,
    random: np.random.Generator,
    new: np.ndarray | None = None,
    unseen: np.ndarray | None = None,
) -> Split:
    """Keeps back the log's latest span if `by_time` and enough users are in it, and else some users' last events.

    In a refresh, only the `new` events are learned from. Only the `unseen` ones validate, as no count holds them.
    """
    share, max_history, ends = config.training.validation_share, config.encoder.max_history, events.offsets[1:]
    if new is not None:
        events = replace(events, weights=new * (np.float32(1) if events.weights is None else events.weights))
    marked = np.ones(len(events.items), bool) if new is None else new
    unseen = marked if unseen is None else unseen
    share = share if unseen.any() else 0
    counted = histories_until(events, without_last(events, ends) if holdout else ends)
    if by_time and share and not holdout:
        if split := _by_time(events, counted, marked, unseen, share / 2, max_history, catalog_size, random):
            return split
    first, validation = split_events(events, holdout, share, max_history, random, catalog_size)
    return Split(first, validation[unseen[validation.histories.ends()]], None, first, counted)


def _by_time(
    events: Events,
    every: Spans,
    marked: np.ndarray,
    unseen: np.ndarray,
    most: float,
    max_history: int,
    catalog_size: int,
    random: np.random.Generator,
) -> Split | None:
    """What is popular changes, so only events later than all that was learned can tell how a model will serve."""
    moments, users, times = events.moments(), events.users(), events.times[marked]
    share = min(max(HORIZON, SPAN_MOMENTS / marked[moments].sum()), most)
    start, catch_up = np.quantile(times, [1 - share, max(1 - max(CATCH_UP, 3 * share), 0)], method="higher")
    earlier = events.times < start
    weights = np.ones(len(users), np.float32) if events.weights is None else events.weights
    asking = random.permutation(np.flatnonzero((unseen & ~earlier)[moments]))
    cuts, baskets = moments[asking], np.diff(moments, append=len(users))[asking]
    requests = requests_at(events, users[cuts], cuts, baskets, max_history, TARGETS_PER_BASKET)
    met = np.bincount(events.items[earlier], minlength=catalog_size)[:catalog_size].nonzero()[0]
    validation = requests[np.isin(requests.targets, met)]
    enough = len(np.unique(validation.histories.users)) >= MIN_VALIDATION_USERS
    if not (enough and (times >= start).mean() <= LARGEST_SPAN and weights[earlier].any() and weights[~earlier].any()):
        return None
    first = histories_until(events, events.offsets[:-1] + np.bincount(users[earlier], minlength=len(events.user_ids)))
    return Split(first, validation, replace(every, weights=weights * (events.times >= catch_up)), every, every)
