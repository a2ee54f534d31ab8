"""Chooses the rows of a log that say what users wanted. Training and `compare` both read a log through it.

Every limit follows the log's own users, so that a shop whose customers reorder weekly keeps its repeats.

The rules leave out 139 of Online Retail's 386,326 purchases, though 31% are repeats, and none of Beauty's events.
"""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from silvergrace.publish.tables.columns import Events, Impressions

RETRY_SECONDS = 60.0  # at most
COARSE = 0.05  # a clock that gives this share of different items one time cannot tell a retry from a repeat
BUSY = 0.9  # the quantile of users that sets the limits, so up to a tenth of them may be bots
REPEATS = 8  # times a busy user's most events on one item
BOT_REPEATS = 50  # events, of a user who spends most of them past that limit
BOT_EVENTS, LEAST_BOT_EVENTS = 50, 200  # times a busy user's events
YEAR = 365 * 86_400
MAX_FORMER = 100_000  # items that have events and are not in the catalog; training numbers them after the catalog's


class _Findings(NamedTuple):
    """The noise among rows of one kind: events, or impressions."""

    bots: np.ndarray  # bool [users]
    originals: np.ndarray  # [rows]: the row that each is a copy of, or itself
    excess: np.ndarray  # bool [rows]: past the limit for its user and item
    seconds: float  # within which a repeat is a copy
    most_repeats: int
    most_events: int


def clean_events(events: Events) -> Events:
    """The log without copies, bots and excessive repeats, and with the impressions apart. Its `report` counts each."""
    events = _without_future(events)
    users, rows = events.users(), np.arange(len(events.items))
    positive = np.ones(len(rows), bool) if events.positive is None else events.positive
    found = _find_noise(events.keep(positive))
    originals, excess, by_bot = rows.copy(), np.zeros(len(rows), bool), found.bots[users]
    originals[positive], excess[positive] = rows[positive][found.originals], found.excess
    if not positive.all():  # a limit on repeated impressions would overstate the rate of clicks
        shown = _find_noise(events.keep(~positive))
        originals[~positive] = rows[~positive][shown.originals]
        by_bot |= shown.bots[users] & ~positive
    copies = (originals != rows) & ~by_bot
    excess &= ~by_bot & ~copies
    kept = ~(by_bot | copies | excess)

    labels = {task: values.copy() for task, values in events.labels.items()}
    for values in labels.values():  # a later copy may bring the purchase
        np.fmax.at(values, originals[copies], values[copies])
    soon = f"within {found.seconds:.3g} s" if found.seconds else "at the same time or position"
    dropped = {
        "duplicates": (copies, f"repeat their user's row for the same item {soon}"),
        "bots": (
            by_bot,
            f"are from {len(np.unique(users[by_bot])):,} of {len(events.user_ids):,} users, who have over "
            f"{found.most_events:,} events or mostly repeat the same items",
        ),
        "repeats": (excess, f"come after their user's first {found.most_repeats:,} events on the same item"),
        "impressions": (
            kept & ~positive,
            f"have no true {events.report.get('positives')}, so they teach only the tasks and the ranker",
        ),
    }
    cleaned = _without_impressions(replace(events, labels=labels).keep(kept))
    for kind, (marked, why) in dropped.items():
        cleaned = _left_out(cleaned, kind, int(marked.sum()), why)
    return cleaned


def forget_oldest(events: Events, count: int) -> Events:
    """Keeps the MAX_FORMER former items whose events are the newest, newest first. The catalog has `count` items."""
    if not len(events.former_ids):
        return events
    # Positions of different users cannot be compared, but nearness to the end of a history can.
    times = events.times if events.timed else np.arange(len(events.items)) - events.offsets[1:][events.users()]
    former, latest = events.items >= count, np.full(len(events.former_ids), -np.inf)
    np.maximum.at(latest, events.items[former] - count, times[former])
    newest = np.argsort(-latest, kind="stable")[: min(MAX_FORMER, np.isfinite(latest).sum())]
    numbers = np.full(count + len(latest), -1, np.int32)
    numbers[np.concatenate([np.arange(count), count + newest])] = np.arange(count + len(newest))
    items, shown = numbers[events.items], events.impressions
    lost = int((items < 0).sum())
    if shown is not None:
        shown = replace(shown, items=numbers[shown.items]).keep(numbers[shown.items] >= 0)
    events = replace(events, items=items, former_ids=events.former_ids.take(newest), impressions=shown)
    why = f"are for items that the catalog lacks, other than the {MAX_FORMER:,} with the newest events"
    return _left_out(events.keep(items >= 0), "old_items", lost, why)


def _left_out(events: Events, kind: str, count: int, why: str) -> Events:
    """Notes in the report that `count` rows enter no history. `why` goes on from "They"."""
    found = events.report.get("left_out", {}) | ({kind: {"rows": count, "why": f"They {why}."}} if count else {})
    return replace(events, report=events.report | {"left_out": found})


def _without_future(events: Events) -> Events:
    """Leaves out stray times such as 2099, which would pass for the log's end and for their users' latest events."""
    if not events.timed or not len(events.times):
        return events
    first, last = np.quantile(events.times, [0.01, 0.99], method="lower")
    future = events.times > max(last + max(last - first, YEAR), time.time())
    why = "have a time in the future, over a year after the rest of the log"
    return _left_out(events.keep(~future), "future", int(future.sum()), why) if future.any() else events


def _without_impressions(events: Events) -> Events:
    if events.positive is None or events.positive.all():
        return replace(events, positive=None)
    shown, moments = np.flatnonzero(~events.positive), events.moments()
    places = moments[np.searchsorted(moments, shown, side="right") - 1]  # a page's click is no history to its other ads
    labels = {task: values[shown] for task, values in events.labels.items()}
    impressions = Impressions(events.users()[shown], places, events.items[shown], labels)
    return replace(events, positive=None, impressions=impressions).keep(events.positive)


def _find_noise(events: Events) -> _Findings:
    users, count = events.users(), len(events.user_ids)
    seconds, coarse = _clock(events, users)
    order = np.lexsort((events.items, users))  # stable, so the rows of each user and item stay oldest first
    users = users[order]
    again = (np.diff(users, prepend=-1) == 0) & (np.diff(events.items[order], prepend=-1) == 0)
    gaps = np.diff(events.times[order], prepend=0)
    exact = again & (gaps == 0)
    if coarse and events.positions is not None:
        exact[1:] &= events.positions[order[1:]] == events.positions[order[:-1]]
    copy = exact | (again & (gaps > 0) & (gaps < seconds))

    def nth(counted: np.ndarray) -> np.ndarray:
        """How many such rows its user has had for its item, with itself."""
        total = np.cumsum(counted)
        return total - np.maximum.accumulate(np.where(again, 0, total - 1))

    repeats, most = nth(~copy), np.zeros(count, np.int64)
    np.maximum.at(most, users, repeats)
    most_repeats = REPEATS * _busy_user_count(most)
    # Quick reloads count against a user, and rows that were only written twice do not.
    sizes = np.bincount(users[~exact], minlength=count)
    past = np.bincount(users[~exact & (nth(~exact) > most_repeats)], minlength=count)
    most_events = max(LEAST_BOT_EVENTS, BOT_EVENTS * _busy_user_count(sizes))
    reloading = (sizes >= max(BOT_REPEATS, _busy_user_count(sizes) + 1)) & (2 * past > sizes)

    originals, excess = np.empty_like(order), np.empty(len(order), bool)
    originals[order] = order[np.maximum.accumulate(np.where(copy, 0, np.arange(len(order))))]
    excess[order] = repeats > most_repeats
    return _Findings(reloading | (sizes > most_events), originals, excess, seconds, most_repeats, most_events)


def _clock(events: Events, users: np.ndarray) -> tuple[float, bool]:
    """How soon a repeat must come to be a retry, and whether the clock is coarse.

    That is well before the usual user would reach another item. Each user has one vote, so a bot cannot set the pace.
    """
    if not events.timed:
        return 0.0, False
    moves = (np.diff(users) == 0) & (np.diff(events.items) != 0)
    gaps, movers = np.diff(events.times)[moves], users[1:][moves]
    coarse = not len(gaps) or bool((gaps == 0).mean() > COARSE)
    if not gaps.any():
        return 0.0, coarse
    counts = np.bincount(movers[gaps > 0])
    paces = np.bincount(movers[gaps > 0], np.log(gaps[gaps > 0]))[counts > 0] / counts[counts > 0]
    return min(RETRY_SECONDS, round(float(np.exp(np.median(paces))) / 2, 3)), coarse


def _busy_user_count(counts: np.ndarray) -> int:
    return int(np.quantile(counts[counts > 0], BUSY, method="lower"))
