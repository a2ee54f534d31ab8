"""Turns an experiment's exposures and outcomes into verdicts. The unit is the user, and not the request.

P periods, A arms, U users. A user belongs to the period and the arm of their first exposure.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from silvergrace.serving.experiments import intervals
from silvergrace.serving.experiments.assignment import assign_all
from silvergrace.serving.experiments.schemas import (
    LATENCY_STEP,
    Analysis,
    Estimate,
    Experiment,
    Metric,
    Traffic,
    Verdict,
)

# A user's first exposure, and the sum and number of some of a user's outcomes. `at` is in Unix microseconds.
USER = np.dtype([("key", np.int64), ("period", np.int32), ("arm", np.int32), ("at", np.int64)])
TOTAL = np.dtype([("key", np.int64), ("at", np.int64), ("total", np.float64), ("count", np.int64)])
Counts = dict[tuple[int, str], dict[int, int]]  # by arm and name, and then by bucket


class _Totals(NamedTuple):
    """The outcomes of one name."""

    values: np.ndarray  # [U], of the users who stayed in their arm
    outcomes: np.ndarray  # [P, A]
    unexposed: np.ndarray  # the users' keys
    early: int
    cap: float | None
    capped: int


class _Users:
    """The exposed users, to whom outcomes are matched."""

    def __init__(self, users: np.ndarray, weights: np.ndarray) -> None:
        self._keys, self._at = np.ascontiguousarray(users["key"]), users["at"]
        self._stayed, self._shape = ~_moved(users, weights), weights.shape
        cells = users["period"].astype(np.intp) * weights.shape[1] + users["arm"]
        self.cells = cells[self._stayed]
        self.exposed, self.stayed = self._by_cell(cells), self._by_cell(self.cells)

    def totals(self, rows: np.ndarray, quantile: float | None) -> _Totals:
        places = np.searchsorted(self._keys, rows["key"])
        known = self._keys.take(places, mode="clip") == rows["key"] if len(self._keys) else places > 0
        counted = known.copy()
        counted[known] = rows["at"][known] >= self._at[places[known]]
        places = places[counted]
        values, outcomes = (
            np.bincount(places, rows[field][counted], len(self._keys))[self._stayed] for field in ("total", "count")
        )
        cap, capped = None, 0
        if quantile is not None and len(values):
            cap = _cap(values, quantile)
            values, capped = np.minimum(values, cap), int((values > cap).sum())
        early = int(rows["count"][known & ~counted].sum())
        return _Totals(values, self._by_cell(self.cells, outcomes), rows["key"][~known], early, cap, capped)

    def _by_cell(self, cells: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(cells, values, self._shape[0] * self._shape[1]).reshape(self._shape)


def analyse(
    experiment: Experiment, users: np.ndarray, counts: Counts, posted: Iterable[str], read: Callable[[str], np.ndarray]
) -> Analysis:
    """Judges each metric. `users` are USER, and `read` gives the TOTAL rows of any name, both in order of key."""
    weights = np.array([period.weights for period in experiment.periods], float)  # [P, A]
    population = _Users(users, weights)
    split = intervals.sample_ratio(population.exposed, weights)
    parts = {name for ratio in experiment.ratios.values() for name in ratio}
    kept = {name: population.totals(read(name), experiment.caps.get(name)) for name in parts}
    names = {*posted, *parts, *experiment.ratios, *experiment.caps, *filter(None, [experiment.primary])}
    metrics = []
    for name in sorted(names, key=lambda name: (name != experiment.primary, name)):
        totals = [
            kept.get(part) or population.totals(read(part), experiment.caps.get(part))
            for part in experiment.ratios.get(name, [name])
        ]
        # Each metric is another chance of a false winner, so all but the primary share one alpha.
        rivals = 1 if name == experiment.primary else len(names - {experiment.primary})
        metrics.append(_metric(experiment, name, population, totals, intervals.ALPHA / rivals, split.flagged))
    exposed, stayed = population.exposed.sum(0), population.stayed.sum(0)
    traffic = [
        _traffic(arm.name, at, exposed[at], exposed[at] - stayed[at], counts) for at, arm in enumerate(experiment.arms)
    ]
    winner, reason = _decide(metrics, experiment.primary)
    dropped = sum(_count(counts, arm, "dropped") for arm in range(len(traffic)))
    return Analysis(_verdict(winner), winner, reason, traffic, dropped, split, metrics)


def _metric(
    experiment: Experiment, name: str, users: _Users, totals: list[_Totals], alpha: float, flagged: bool
) -> Metric:
    """`totals` has the metric's own, or a ratio's numerator and denominator."""
    first, ratio = totals[0], experiment.ratios.get(name)
    outcomes = min((part.outcomes for part in totals), key=np.sum)  # a ratio is as far on as its rarer part
    cells, skew = intervals.summarise(
        first.values, totals[1].values if ratio else None, users.cells, users.stayed, outcomes
    )
    arms = intervals.estimates([arm.name for arm in experiment.arms], cells, skew, alpha)
    winner, reason = _judge(arms, flagged, bool(outcomes.any()))
    unexposed = np.concatenate([part.unexposed for part in totals])
    return Metric(
        name,
        _verdict(winner),
        winner,
        reason,
        secondary=experiment.primary not in (None, name),
        ratio=ratio,
        cap=None if ratio else first.cap,
        capped_users=0 if ratio else first.capped,
        unexposed_users=len(np.unique(unexposed)),
        early_outcomes=sum(part.early for part in totals),
        arms=arms,
    )


def _cap(values: np.ndarray, quantile: float) -> float:
    """The quantile of all users' totals, but no less than the median of those above 0, or their own lower quantile.

    Where under 1% of users buy, the 0.99 quantile is 0, and would wipe the metric out.
    """
    cap = float(np.quantile(values, quantile))
    positive = values[values > 0]
    return max(cap, float(np.quantile(positive, min(quantile, 0.5)))) if len(positive) else cap


def _moved(users: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The users whom later weights put in another arm, whether or not they came back.

    To leave out only those who were seen in two arms would take the keenest users from the arm that shrank.
    """
    moved = np.zeros(len(users), bool)
    for period in range(1, len(weights)):
        moved |= (users["period"] < period) & (assign_all(users["key"], weights[period].tolist()) != users["arm"])
    return moved


def _verdict(winner: str | None) -> Verdict:
    return "inconclusive" if winner is None else "winner"


def _decide(metrics: list[Metric], primary: str | None) -> tuple[str | None, str]:
    """The experiment's own winner, and the reason."""
    if primary is not None or len(metrics) == 1:
        return metrics[0].winner, metrics[0].reason
    if metrics:
        return None, "There are several metrics and no primary one, so read each metric's own verdict."
    return None, "No outcomes have been posted yet."


def _judge(arms: list[Estimate], flagged: bool, has_outcomes: bool) -> tuple[str | None, str]:
    if flagged:
        return None, "The arms' users do not fit the weights, so no comparison can be trusted. Find the cause."
    if not has_outcomes:
        return None, "No outcome counts yet. One counts if it has this name, and its user was exposed before its time."
    control, *others = arms
    gaps = {arm.name: arm.difference_interval for arm in others if arm.difference_interval}
    if better := [name for name, (low, _) in gaps.items() if low > 0]:
        best = max(better, key=lambda name: sum(gaps[name]))
        if len(better) == 1:
            return best, "It is higher than the control."
        return best, "It is the highest of the arms that beat the control, which were not tested against each other."
    if len(gaps) < len(others):
        return None, (
            f"Too few users: an arm and the control each need {intervals.LEAST_USERS} from the same periods, whose "
            "values are not all the same."
        )
    if all(high < 0 for _, high in gaps.values()):
        return control.name, "Every other arm is lower than the control."
    return None, "No arm is clearly higher than the control, and an interval of the difference includes 0."


def _count(counts: Counts, arm: int, name: str) -> int:
    return sum(counts.get((arm, name), {}).values())


def _traffic(name: str, arm: int, users: int, moved: int, counts: Counts) -> Traffic:
    def share(part: str, whole: str) -> float | None:
        return _count(counts, arm, part) / total if (total := _count(counts, arm, whole)) else None

    def latency(quantile: float) -> float | None:
        if not (buckets := counts.get((arm, "latency"))):
            return None
        bucket = np.quantile(list(buckets), quantile, weights=list(buckets.values()), method="inverted_cdf")
        return round(LATENCY_STEP ** int(bucket), 3)

    return Traffic(
        name,
        users=int(users),
        moved_users=int(moved),
        requests=_count(counts, arm, "requests"),
        error_share=share("errors", "requests"),
        fallback_share=share("fallbacks", "hybrid_results"),
        latency_p50_ms=latency(0.5),
        latency_p99_ms=latency(0.99),
    )
