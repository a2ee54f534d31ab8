"""The events as training sees them: split from the ones that validate, and cut into windows."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from silvergrace.errors import InputError
from silvergrace.publish.tables.columns import Events

MIN_VALIDATION_USERS = 100  # fewer would stop training by chance
MAX_VALIDATION_USERS = 30_000
TARGETS_PER_USER = 4  # of one basket, so that the largest baskets do not decide


@dataclass(frozen=True)
class Spans:
    """Runs of events. Run i belongs to user `users[i]` and is `items[starts[i]:starts[i] + sizes[i]]`."""

    items: np.ndarray
    users: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray | None = None  # beside `items`: how much each counts. An event with 0 is only history.
    baskets: np.ndarray | None = None  # [2, events]: where its user's next moment starts, and its events; 0 for none

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: np.ndarray | slice) -> "Spans":
        return Spans(self.items, self.users[rows], self.starts[rows], self.sizes[rows], self.weights, self.baskets)

    def ends(self) -> np.ndarray:
        """The place in the log that follows each run, which for a history is where its request is made."""
        return self.starts + self.sizes

    def padded(self) -> np.ndarray:
        """The runs' items as int64 [runs, the longest]: left-aligned, padded with -1."""
        steps = np.arange(self.sizes.max())
        valid = steps < self.sizes[:, None]
        return np.where(valid, self.items[(self.starts[:, None] + steps) * valid], -1).astype(np.int64)

    def draw_targets(self, rows: np.ndarray, steps: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The event to predict after the first `steps` events of each of these runs.

        With no history it is any of the run's, and not the oldest. Events of one moment, such as a basket, have no
        order and are all in the past when a request comes, so it is then any of the next moment's.
        """
        starts, draws = self.starts[rows], random.random(len(rows))
        events = starts + np.where(steps > 0, steps, (draws * self.sizes[rows]).astype(np.int64))
        if self.baskets is None:
            return events
        firsts, sizes = self.baskets[:, starts + steps - 1]
        return np.where((steps > 0) & (sizes > 0), firsts + (draws * sizes).astype(np.int64), events)

    def incidence(self, item_count: int) -> sparse.csr_array:
        """How often each run holds each item, as [N, runs]."""
        runs, steps = enumerate_runs(self.sizes)
        cells = (self.items[self.starts[runs] + steps], runs)
        return sparse.csr_array((np.ones(len(runs), np.float32), cells), shape=(item_count, len(self)))


@dataclass(frozen=True)
class Validation:
    """Requests, in a random order, and for each an item that came next and that the towers never fit."""

    histories: Spans
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray | slice) -> "Validation":
        return Validation(self.histories[rows], self.targets[rows])

    def batches(self, item_count: int) -> list[np.ndarray]:
        """The rows of requests of similar length, few enough to be scored against every item at once."""
        size = min(256, max(16, (1 << 26) // item_count))
        return np.array_split(np.argsort(self.histories.sizes, kind="stable"), math.ceil(len(self) / size))


def without_last(events: Events, ends: np.ndarray) -> np.ndarray:
    """Each user's end in the log, moved back past all the events of the last moment before it."""
    changes = events.moments()
    return np.maximum(events.offsets[:-1], changes[np.searchsorted(changes, ends) - 1]).clip(max=ends)


def split_events(
    events: Events,
    holdout: bool,
    validation_share: float,
    max_history: int,
    random: np.random.Generator,
    catalog_size: float = math.inf,
) -> tuple[Spans, Validation]:
    """Each user's training events, and the validation requests. The events of one moment stay on one side.

    With `holdout`, every user's last events go to neither, and the ones before validate. Without it only a share of
    users give up their last events, so that the model still learns from the newest. Only the first
    `catalog_size` items can be returned, so only they validate.
    """
    starts, ends = events.offsets[:-1], events.offsets[1:]
    if holdout:
        ends = without_last(events, ends)
    cuts = without_last(events, ends)
    answerable = np.concatenate([[0], np.cumsum(events.items < catalog_size)])
    validating = random.permutation(np.flatnonzero((cuts > starts) & (answerable[ends] > answerable[cuts])))
    if not holdout:
        validating = validating[: int(len(validating) * validation_share)]
    validating = validating[: MAX_VALIDATION_USERS if len(validating) >= MIN_VALIDATION_USERS else 0]

    training_ends = cuts if holdout else ends.copy()
    training_ends[validating] = cuts[validating]
    training = histories_until(events, training_ends)
    if not len(training):
        raise InputError(
            f"{events.name}: --holdout keeps back the events at each user's last two times, which leaves none to "
            "train on. Give longer histories, or publish without --holdout."
        )
    validation = requests_at(events, validating, cuts[validating], (ends - cuts)[validating], max_history)
    return training, validation[validation.targets < catalog_size]


def histories_until(events: Events, ends: np.ndarray) -> Spans:
    """Each user's events before their place in `ends`, for those who have any."""
    starts = events.offsets[:-1]
    users = np.flatnonzero(ends > starts)
    return Spans(
        events.items, users, starts[users], (ends - starts)[users], events.weights, _next_moments(events, ends)
    )


def requests_at(
    events: Events,
    users: np.ndarray,
    cuts: np.ndarray,
    baskets: np.ndarray,
    max_history: int,
    most: int = TARGETS_PER_USER,
) -> Validation:
    """Requests for at `most` so many of the `baskets` events at each of the `cuts`, with the history before it."""
    counts = np.minimum(baskets, most)
    rows, steps = enumerate_runs(counts)
    users, cuts = users[rows], cuts[rows]
    targets = events.items[cuts + steps * baskets[rows] // counts[rows]].astype(np.int64)
    sizes = np.minimum(cuts - events.offsets[users], max_history)
    return Validation(Spans(events.items, users, cuts - sizes, sizes), targets)


def _next_moments(events: Events, ends: np.ndarray) -> np.ndarray | None:
    """The `baskets` of spans that stop at each user's `ends`, or None if no two events share a moment."""
    moments, count = events.moments(), len(events.items)
    if len(moments) == count:
        return None
    edges, following = np.append(moments, [count, count]), np.searchsorted(moments, np.arange(count), side="right")
    firsts = edges[following]
    return np.stack([firsts, (edges[following + 1] - firsts) * (firsts < ends[events.users()])])


def cut_windows(histories: Spans, max_history: int) -> Spans:
    """Runs of at most `max_history` + 1 events. They overlap by one, so each step of a history is in one run."""
    rows, steps = enumerate_runs(np.maximum(1, -((1 - histories.sizes) // max_history)))
    ends = histories.sizes[rows] - steps * max_history
    sizes = np.minimum(ends, max_history + 1)
    windows = replace(histories[rows], starts=histories.starts[rows] + ends - sizes, sizes=sizes)
    if windows.weights is None:
        return windows
    counted = np.concatenate([[0], np.cumsum(windows.weights > 0)])
    return windows[counted[windows.ends()] > counted[windows.starts]]


def enumerate_runs(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The run that each place is in, and how far into it, for runs laid end to end."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - (np.cumsum(sizes) - sizes)[runs]
