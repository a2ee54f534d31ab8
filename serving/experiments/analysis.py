"""Turns an experiment's exposures and outcomes into verdicts. The unit is the user, and not the request."""

from collections.abc import Callable, Iterable

import numpy as np

from silvergrace.serving.experiments import intervals
from silvergrace.serving.experiments.population import Matched, Population
from silvergrace.serving.experiments.schemas import (
    LATENCY_STEP,
    Analysis,
    Estimate,
    Experiment,
    Metric,
    Traffic,
    Verdict,
)

Counts = dict[tuple[int, str], dict[int, int]]  # by arm and name, and then by bucket


def analyse(
    experiment: Experiment, users: np.ndarray, counts: Counts, posted: Iterable[str], read: Callable[[str], np.ndarray]
) -> Analysis:
    """Judges each metric. `users` are USER, and `read` gives the TOTAL rows of any name, both in order of key."""
    population = Population(experiment, users)
    split = intervals.sample_ratio(population.exposed, population.weights)
    parts = {name for ratio in experiment.ratios.values() for name in ratio}
    kept = {name: population.match(read(name)) for name in parts}
    names = {*posted, *parts, *experiment.ratios, *experiment.caps, *filter(None, [experiment.primary])}
    metrics = []
    for name in sorted(names, key=lambda name: (name != experiment.primary, name)):
        matched = {part: kept.get(part) or population.match(read(part)) for part in experiment.ratios.get(name, [name])}
        # Each metric is another chance of a false winner, so all but the primary share one alpha.
        rivals = 1 if name == experiment.primary else len(names - {experiment.primary})
        metrics.append(_metric(experiment, name, population, matched, intervals.ALPHA / rivals, split.flagged))
    exposed = population.exposed.sum(0)
    traffic = [
        _traffic(arm.name, at, exposed[at], population.moved[at], counts) for at, arm in enumerate(experiment.arms)
    ]
    winner, reason = _decide(metrics, experiment.primary)
    dropped = sum(_count(counts, arm, "dropped") for arm in range(len(traffic)))
    return Analysis(_verdict(winner), winner, reason, traffic, dropped, split, metrics)


def _metric(
    experiment: Experiment, name: str, population: Population, parts: dict[str, Matched], alpha: float, flagged: bool
) -> Metric:
    """`parts` has the metric's own outcomes, or those of a ratio's numerator and denominator."""
    ratio, names = experiment.ratios.get(name), [arm.name for arm in experiment.arms]
    rarer = min(parts.values(), key=lambda part: part.counts.sum())  # a ratio is as far on as its rarer part
    horizons, arms = population.horizons(rarer), {}
    for horizon in sorted(set(horizons), key=sum):  # the longest comes last, and gives the control's own figures
        view = population.view(horizon)
        totals = [view.sum(matched, matched.totals) for matched in parts.values()]
        caps = [_cap(values, experiment.caps.get(part)) for part, values in zip(parts, totals)]
        x, *y = (values if cap is None else np.minimum(values, cap) for values, cap in zip(totals, caps))
        outcomes = view.by_cell(view.sum(rarer, rarer.counts))
        cells, skew = intervals.summarise(x, y[0] if ratio else None, view.cells, view.by_cell(), outcomes)
        arms[0], *others = intervals.estimates(names, cells, skew, alpha)
        arms |= {arm: one for arm, one in enumerate(others, 1) if horizons[arm - 1] == horizon}
    estimates, cap = [arms[arm] for arm in range(len(names))], None if ratio else caps[0]
    winner, reason = _judge(estimates, flagged, bool(rarer.counts.any()))
    return Metric(
        name,
        _verdict(winner),
        winner,
        reason,
        secondary=experiment.primary not in (None, name),
        ratio=ratio,
        cap=cap,
        capped_users=0 if cap is None else int((totals[0] > cap).sum()),
        unexposed_users=len(np.unique(np.concatenate([part.unexposed for part in parts.values()]))),
        early_outcomes=sum(part.early for part in parts.values()),
        arms=estimates,
    )


def _cap(values: np.ndarray, quantile: float | None) -> float | None:
    """The quantile of all users' totals, or the median of those above 0 if it would leave none of them.

    Where under 1% of users buy, the 0.99 quantile is 0, and would wipe the metric out.
    """
    if quantile is None or not len(values):
        return None
    cap, positive = float(np.quantile(values, quantile)), values[values > 0]
    return float(np.median(positive)) if cap <= 0 and len(positive) else cap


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
        ordered = sorted(buckets)
        running = np.cumsum([buckets[one] for one in ordered])  # NumPy 1 has no weighted quantile
        bucket = ordered[np.searchsorted(running, quantile * running[-1])]
        return round(LATENCY_STEP**bucket, 3)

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
