"""What a change of weights does to the results so far."""

import numpy as np
import pytest

from silvergrace.serving.experiments.analysis import analyse
from silvergrace.serving.experiments.assignment import assign_all
from silvergrace.serving.experiments.population import TOTAL, UNDATED, period_starts
from silvergrace.serving.experiments.schemas import Arm, Experiment
from tests.serving.experiments.test_analysis import arrive, dated


def estimates(periods, users, *days, at=None, **definition):
    """`days` has each period's clicks of every user."""
    arms = [Arm(name, weight) for name, weight in zip("abc", periods[-1])]
    experiment = Experiment(1, "ads", "test", "salt", arms, dated(periods), **definition)
    rows = np.zeros((len(days), len(users)), TOTAL)
    rows["key"], rows["total"], rows["count"] = users["key"], days, days
    rows["at"] = at or np.array(period_starts(experiment))[: len(days), None]
    (metric,) = analyse(experiment, users, {}, ["clicks"], lambda _: rows.ravel()).metrics
    return metric.winner, metric.arms


def figures(arm):
    return np.round([arm.mean, arm.control_mean, arm.difference, *arm.difference_interval], 9).tolist()


@pytest.mark.parametrize("later", [[1, 0], [0, 1], [999, 1], [5, 95]])
def test_results_stand_when_an_arm_is_closed_or_nearly(later):
    random, periods = np.random.default_rng(0), [[1, 1], later]
    users = arrive(random, periods, 4000)
    first = users["period"] == 0
    before = random.poisson(1 + 0.3 * users["arm"]) * first
    _, (control, arm) = estimates(periods[:1], users[first], before[first])
    winner, kept = estimates(periods, users[first], before[first], random.poisson(3, first.sum()))
    assert (winner, kept[0].mean, figures(kept[1])) == ("b", control.mean, figures(arm))
    if 0 in later:  # those who come later have no other arm beside them
        assert figures(estimates(periods, users, before, random.poisson(9, len(users)))[1][1]) == figures(arm)


def test_the_arms_that_go_on_count_later_outcomes_of_their_own_users():
    random, periods = np.random.default_rng(1), [[1, 1, 1], [1, 1, 0]]
    users = arrive(random, periods[:1], 3000)
    before, after = random.poisson(2 - (users["arm"] == 2)), random.poisson(5 + 2 * assign_all(users["key"], [1, 1, 0]))
    winner, (control, better, closed) = estimates(periods, users, before, after)
    early, whole = ([values[users["arm"] == arm].mean() for arm in range(3)] for values in (before, before + after))
    assert (winner, control.mean, better.mean) == ("b", pytest.approx(whole[0]), pytest.approx(whole[1]))
    assert [closed.control_mean, closed.mean] == pytest.approx([early[0], early[2]])
    assert closed.difference_interval[0] < -1 < closed.difference_interval[1] < 0


def test_those_who_stayed_take_over_once_they_have_more_to_say():
    random, periods = np.random.default_rng(2), [[1, 1], [4, 1]]
    users = arrive(random, periods[:1], 2000)
    before, after = random.poisson(1, 2000), random.poisson(5, 2000)
    stayed = (users["arm"] == 1) & (assign_all(users["key"], periods[1]) == 1)
    _, (_, arm) = estimates(periods, users, before, after)
    assert (arm.users, arm.mean) == (stayed.sum(), pytest.approx((before + after)[stayed].mean()))


def test_outcomes_from_schema_1_belong_to_the_period_of_the_upgrade():
    random, periods = np.random.default_rng(3), [[1, 1], [1, 2], [1, 0]]
    users = arrive(random, periods[:2], 1000)
    clicks = random.poisson(1, 2000)
    before, after = (estimates(some, users, clicks, at=UNDATED, undated_period=1) for some in (periods[:2], periods))
    assert figures(before[1][1]) == figures(after[1][1])
    assert before[1][0].users == ((users["arm"] == 0) & (assign_all(users["key"], periods[1]) == 0)).sum()


def test_users_of_a_period_that_only_another_replica_knows_yet_are_left_out():
    users = arrive(np.random.default_rng(4), [[1, 1], [1, 2]], 100)
    assert sum(arm.users for arm in estimates([[1, 1]], users, np.ones(200))[1]) == 100


def test_latencies_are_quantiles_of_the_buckets():
    experiment = Experiment(1, "ads", "test", "salt", [Arm("a", 1), Arm("b", 1)], dated([[1, 1]]))
    users, counts = arrive(np.random.default_rng(5), [[1, 1]], 0), {(0, "latency"): {300: 1, 0: 50, 100: 48, 200: 1}}
    arm, _ = analyse(experiment, users, counts, [], None).arms
    assert (arm.latency_p50_ms, arm.latency_p99_ms) == (1, round(1.02**200, 3))
