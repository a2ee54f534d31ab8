"""An experiment's users with their outcomes, and which of those a comparison may use once the weights have changed.

P periods, A arms, U users. A user belongs to the period and the arm of their first exposure.

Later weights may put a user in another arm, and from then on their outcomes say nothing of either. So the users of
each period are followed up to a horizon, the same in both arms of a comparison, and those who were moved by then are
left out. That is decided by their hash, whether or not they came back: to leave out only those who were seen in two
arms would take the keenest users from the arm that shrank.
"""

from typing import NamedTuple

import numpy as np

from silvergrace.serving.experiments.assignment import assign_all
from silvergrace.serving.experiments.schemas import Experiment
from silvergrace.text.times import to_seconds

# A user's first exposure, and the sum and number of some of a user's outcomes. `at` is in Unix microseconds.
USER = np.dtype([("key", np.int64), ("period", np.int32), ("arm", np.int32), ("at", np.int64)])
TOTAL = np.dtype([("key", np.int64), ("at", np.int64), ("total", np.float64), ("count", np.int64)])
UNDATED = 2**62  # the time of the outcomes from schema 1

Horizon = tuple[int, ...]  # for the users of each period, the last period whose outcomes count


def period_starts(experiment: Experiment) -> list[int]:
    """In Unix microseconds and in order, even if the clock was set back."""
    return np.maximum.accumulate([round(to_seconds(one.since) * 10**6) for one in experiment.periods]).tolist()


class Matched(NamedTuple):
    """The rows of one name's outcomes that follow their user's first exposure, and what remains of the others."""

    users: np.ndarray  # their places in [U]
    periods: np.ndarray
    totals: np.ndarray
    counts: np.ndarray
    unexposed: np.ndarray  # the users' keys
    early: int


class View(NamedTuple):
    """The users who stayed in their arm up to a horizon."""

    last: np.ndarray  # [U], each user's horizon
    stayed: np.ndarray  # [U]
    cells: np.ndarray  # the place in the flat [P, A] of each who stayed
    shape: tuple[int, ...]

    def sum(self, matched: Matched, values: np.ndarray) -> np.ndarray:
        """For each user who stayed, the sum of their rows' `values` up to the horizon."""
        within = matched.periods <= self.last[matched.users]
        return np.bincount(matched.users, values * within, len(self.last))[self.stayed]

    def by_cell(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.cells, values, self.shape[0] * self.shape[1]).reshape(self.shape)


class Population:
    """The exposed users, to whom outcomes are matched."""

    def __init__(self, experiment: Experiment, users: np.ndarray) -> None:
        self.weights = np.array([period.weights for period in experiment.periods], float)  # [P, A]
        periods, arms = self.weights.shape
        # A replica that is ahead of this one may have enrolled some in a period that is not known here yet.
        users = users if users["period"].max(initial=0) < periods else users[users["period"] < periods]
        self._keys, self._at, self._period = np.ascontiguousarray(users["key"]), users["at"], users["period"]
        self._changes = period_starts(experiment)[1:] if periods > 1 else []
        self._undated, self._cells = experiment.undated_period, users["period"].astype(np.intp) * arms + users["arm"]
        self._stays = np.full(len(users), periods - 1)  # the last period before each user is first moved
        for period in range(periods - 1, 0, -1):
            elsewhere = assign_all(self._keys, self.weights[period].tolist()) != users["arm"]
            self._stays[elsewhere & (self._period < period)] = period - 1
        ends = np.bincount(self._cells * periods + self._stays, minlength=periods * arms * periods)
        self._staying = ends.reshape(periods, arms, periods)[..., ::-1].cumsum(2)[..., ::-1]  # [P, A, horizon]
        self.exposed = self._staying[..., 0]  # [P, A]
        self.moved = (self.exposed - self._staying[..., -1]).sum(0)  # [A]

    def match(self, rows: np.ndarray) -> Matched:
        places = np.searchsorted(self._keys, rows["key"])
        known = self._keys.take(places, mode="clip") == rows["key"] if len(self._keys) else places > 0
        counted = known.copy()
        counted[known] = rows["at"][known] >= self._at[places[known]]
        at, totals, counts = (rows[field][counted] for field in ("at", "total", "count"))
        periods = np.where(at == UNDATED, self._undated, np.searchsorted(self._changes, at, "right"))
        early = int(rows["count"][known & ~counted].sum())
        return Matched(places[counted], periods, totals, counts, rows["key"][~known], early)

    def horizons(self, matched: Matched) -> list[Horizon]:
        """For each arm after the control, the horizons at which their comparison rests on the most outcomes.

        A later one has more outcomes a user, and fewer users. So a change of weights takes nothing from the results so
        far, and an arm that is closed keeps its own. The outcomes are those of all arms, so the choice favours none.
        """
        periods = len(self.weights)
        if periods == 1:
            return [(0,)] * (self.weights.shape[1] - 1)
        cells = self._period[matched.users].astype(np.intp) * periods + matched.periods
        outcomes = np.bincount(cells, matched.counts, periods**2).reshape(periods, 1, periods).cumsum(2)
        control, others = self._staying[:, :1], self._staying[:, 1:]
        balanced = (control > 1) * (others > 1) * control * (others / np.maximum(control + others, 1))
        worth = balanced * outcomes * ~np.tri(periods, k=-1, dtype=bool)[:, None]
        latest = periods - 1 - worth[..., ::-1].argmax(2)  # of those that tie
        return list(map(tuple, latest.T.tolist()))

    def view(self, horizon: Horizon) -> View:
        last = np.array(horizon)[self._period]
        stayed = self._stays >= last
        return View(last, stayed, self._cells[stayed], self.weights.shape)
