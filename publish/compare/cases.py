"""The held-out events as requests, with the items that their users went on to, and slices of those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from silvergrace.publish.tables.columns import Events, Users, attributes_of
from silvergrace.publish.training.histories import enumerate_runs, without_last

MAX_REQUESTS = 100_000  # more would narrow the intervals little, and every arm's results are held at once

Groups = dict[str, np.ndarray]  # one way of slicing the targets: name -> bool [targets], with each target in one


@dataclass(frozen=True)
class Cases:
    """Requests and their targets. Target t is item `targets[t]` of the log, and belongs to request `owners[t]`.

    The owners ascend. An item's number is its row in the catalog, and those that the catalog lacks come after.
    """

    requests: list[dict[str, Any]]
    history_lengths: np.ndarray
    owners: np.ndarray
    targets: np.ndarray
    popularity: np.ndarray  # [N]: each item's events before the scored ones, over all users
    users: np.ndarray | None = None  # each request's, where a user may have several. Every target then counts alike.

    def __len__(self) -> int:
        return len(self.requests)

    def parts(self, size: int) -> Iterator[slice]:
        return (slice(first, first + size) for first in range(0, len(self), size))


def choose_users(unseen: np.ndarray, events: Events, known: np.ndarray, validation: bool) -> np.ndarray:
    """The users who have an event to score on a `known` item, in order."""
    ends, answerable = _scored_ends(events, validation), np.concatenate([[0], np.cumsum(known[events.items])])
    return np.flatnonzero(unseen & (answerable[ends] > answerable[without_last(events, ends)]))


def before_validation(events: Events) -> int:
    """The number of events that come before their user's validation events."""
    return int((without_last(events, _scored_ends(events, True)) - events.offsets[:-1]).sum())


def sample_users(users: np.ndarray) -> np.ndarray:
    """Whole users with about MAX_REQUESTS at most, of `users` that are listed once for each of their requests.

    They are the same for every model, so that reports on one log can be set side by side.
    """
    distinct = np.unique(users)
    if len(users) <= MAX_REQUESTS:
        return distinct
    count = max(1, MAX_REQUESTS * len(distinct) // len(users))
    return np.sort(np.random.default_rng(0).choice(distinct, count, False))


@dataclass(frozen=True)
class CaseBuilder:
    """Makes cases of a log. A request is made at its event's time, or at `default_time` where the log has none."""

    events: Events
    item_ids: pa.Array  # the catalog's
    users: Users | None
    exclude_seen: bool
    default_time: str

    def last_events(self, chosen: np.ndarray, known: np.ndarray, validation: bool) -> Cases:
        """A request for each chosen user. Its targets are the `known` items of their last moment, or the one before."""
        events, ends = self.events, _scored_ends(self.events, validation)
        cuts = without_last(events, ends)
        earlier = np.arange(len(events.items)) < cuts[events.users()]
        return self._cases(chosen, cuts[chosen], ends[chosen], known, earlier)

    def events_between(self, after: float, until: float) -> tuple[Cases, bool]:
        """A request for each moment of a user from `after` and before `until`, and whether users were sampled."""
        events, moments = self.events, self.events.moments()
        users, ends = events.users()[moments], np.append(moments[1:], len(events.items))
        within = (events.times[moments] >= after) & (events.times[moments] < until)
        chosen = within & np.isin(users, sample_users(users[within]))
        every = np.ones(len(self.item_ids) + len(events.former_ids), bool)
        cases = self._cases(users[chosen], moments[chosen], ends[chosen], every, events.times < after)
        return replace(cases, users=users[chosen]), bool(chosen.sum() < within.sum())

    def _cases(
        self, users: np.ndarray, cuts: np.ndarray, ends: np.ndarray, known: np.ndarray, earlier: np.ndarray
    ) -> Cases:
        """Request i has its user's events before `cuts[i]`, and the targets from there to `ends[i]`."""
        events, count = self.events, len(self.item_ids)
        item_ids, starts = pa.concat_arrays([self.item_ids, events.former_ids]), events.offsets[users]
        requests = []
        for index, attributes in enumerate(attributes_of(self.users, events.user_ids.take(users))):
            if index == 0 or users[index] != users[index - 1]:  # a user's requests share these strings
                whole = item_ids.take(events.items[starts[index] : events.offsets[users[index] + 1]]).to_pylist()
            history = whole[: cuts[index] - starts[index]]
            time = float(events.times[cuts[index]]) if events.timed else self.default_time
            exclude = list(dict.fromkeys(history)) if self.exclude_seen else []
            requests.append({"history": history, "user": attributes, "time": time, "exclude": exclude})
        owners, steps = enumerate_runs(ends - cuts)
        owners, targets = np.divmod(np.unique(owners * len(known) + events.items[cuts[owners] + steps]), len(known))
        popularity = np.bincount(events.items[earlier], minlength=count)[:count]
        return Cases(requests, cuts - starts, owners[known[targets]], targets[known[targets]], popularity)


def _scored_ends(events: Events, validation: bool) -> np.ndarray:
    ends = events.offsets[1:]
    return without_last(events, ends) if validation else ends


def slice_targets(cases: Cases, eligible: np.ndarray, new: np.ndarray | None) -> dict[str, Groups]:
    """Groups the targets. `eligible` counts each request's items, and `new` [N] marks those that training never met."""
    count = len(cases.popularity)
    lacking, rows = cases.targets >= count, cases.targets.clip(max=count - 1)
    events = np.where(lacking, 0, cases.popularity[rows])
    # The share of the catalog that is more popular, so that items with equal counts stay together.
    more_popular = count - np.searchsorted(np.sort(cases.popularity), events, side="right")
    above = np.where(events > 0, more_popular, count) / count
    return {
        "history_length": _bands(
            cases.history_lengths[cases.owners], [1, 5, 10, 30], ["0", "1 to 4", "5 to 9", "10 to 29", "30 or more"]
        ),
        "item_popularity": _bands(above, [0.01, 0.2], ["top 1%", "next 19%", "other 80%"]),
        "new_items": _bands(
            np.where(lacking, 2, 0 if new is None else new[rows]), [1, 2], ["known", "new", "not in the catalog"]
        ),
        "eligible_share": _bands(
            eligible[cases.owners] / count, [0.01, 0.1, 0.5], ["under 1%", "1% to 10%", "10% to 50%", "50% or more"]
        ),
    }


def _bands(values: np.ndarray, edges: list[float], names: list[str]) -> Groups:
    """Groups values by range. An edge begins the next band, and empty bands are left out."""
    bands = np.searchsorted(edges, values, side="right")
    return {names[band]: bands == band for band in np.unique(bands)}
