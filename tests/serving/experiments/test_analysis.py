"""Assignment, and simulated experiments through the host's own analysis."""

import json

import msgspec
import numpy as np
import pytest
from scipy import integrate, stats

from benchmarks import experiments
from benchmarks.experiments.simulation import Scenario, conduct, rate, revenue
from silvergrace.serving.experiments import intervals
from silvergrace.serving.experiments.analysis import analyse
from silvergrace.serving.experiments.assignment import assign, assign_all, user_key
from silvergrace.serving.experiments.population import TOTAL, USER
from silvergrace.serving.experiments.schemas import Arm, Experiment, Period


def arrive(random, periods, count):
    """`count` new users in each period."""
    users = np.zeros(count * len(periods), USER)
    users["key"] = np.sort(random.integers(2**63, size=len(users)))
    users["period"] = np.arange(len(users)) % len(periods)
    users["arm"] = np.choose(users["period"], [assign_all(users["key"], weights) for weights in periods])
    return users


def dated(periods):
    return [Period(f"2026-03-{day:02}", one) for day, one in enumerate(periods, 1)]


def analysed(periods, users, clicks, more=None, **definition):
    """Each user has one outcome of each metric, in the last period."""
    arms = [Arm(name, weight) for name, weight in zip("abcd", periods[-1])]
    experiment = Experiment(1, "ads", "test", "salt", arms, dated(periods), **definition)
    values = {"clicks": clicks, **(more or {})}

    def read(name):
        totals = np.zeros(len(users), TOTAL)
        totals["key"], totals["total"], totals["count"] = users["key"], values.get(name, 0), 1
        totals["at"] = 2**61
        return totals[totals["total"] != 0]

    return analyse(experiment, users, {}, values, read)


def errors_in(arm, outcomes, alpha=0.05):
    """The standard error behind an arm's interval of its difference, if the arms are of one size."""
    return (arm.difference_interval[1] - arm.difference) / intervals.boundary(outcomes / 4, alpha)


def test_the_assignment_never_changes():
    assert [user_key("ads/test", user) for user in ("u1", "né")] == [5841911304785235167, 2179777334919020410]
    keys = [user_key("ads/test", str(user)) for user in range(32)]
    assert "".join(str(assign(key, [50, 50])) for key in keys) == "01011111010011101000011101010011"
    assert "".join(str(assign(key, [1, 0, 2, 3])) for key in keys) == "32333333222332230223322333332222"


def test_shares_follow_the_weights_and_salts_are_independent():
    weights = [1, 0, 2, 7]
    keys, others = ([user_key(salt, str(user)) for user in range(20_000)] for salt in ("one", "two"))
    arms = assign_all(np.array(keys), weights)
    assert arms.tolist() == [assign(key, weights) for key in keys]
    assert np.bincount(arms) / len(arms) == pytest.approx([0.1, 0, 0.2, 0.7], abs=0.01)
    assert stats.chi2_contingency(stats.contingency.crosstab(arms, assign_all(np.array(others), weights))[1])[1] > 0.01


@pytest.mark.parametrize("arms", [2, 3, 16])
def test_raising_a_weight_moves_users_only_into_its_arm(arms):
    random = np.random.default_rng(arms)
    keys, weights = random.integers(2**63, size=5000), random.uniform(1, 10, arms).tolist()
    for arm in range(arms):
        before = assign_all(keys, weights)
        weights[arm] *= 2
        after = assign_all(keys, weights)
        assert set(after[after != before]) == {arm}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rate", "ratio", "revenue_unequal"])
def test_identical_arms_seldom_have_a_winner_in_100_looks(name):
    """The `experiments` suite has more tests and more kinds. The usual intervals fail on the same data."""
    rows = experiments.false_winners("", experiments.IDENTICAL[name], 20)
    assert max(rows["_false_winners"], rows["_false_flags"], rows["_means_missed"]) <= 0.05
    assert rows["_fixed_false_winners"] >= 0.2


def test_the_suite_measures_power():
    rows = experiments.power("", Scenario(rate(0.1), 3000, lift=1), 3)
    assert rows["_fixed_users"] < rows["_users"] < 3000
    assert rows["_differences_missed"] == 0


@pytest.mark.parametrize(("outcomes", "alpha"), [(2, 0.05), (80, 0.05), (5000, 0.001)])
def test_the_boundary_is_where_the_mixture_of_likelihood_ratios_reaches_one_over_alpha(outcomes, alpha):
    total = intervals.boundary(outcomes, alpha) * outcomes**0.5

    def mixed(slope):
        return np.exp(slope * total - slope**2 * outcomes / 2 - 5 * slope**2) * (5 / np.pi) ** 0.5

    assert integrate.quad(mixed, -9, 9, points=np.array([-1, 1, 3]) * total / outcomes / 3)[0] == pytest.approx(
        1 / alpha, rel=1e-4
    )


def test_the_boundary_moves_on_while_the_same_users_totals_grow():
    margins = []
    for at, look in enumerate(
        conduct(Scenario(revenue(100, 0), 200, joining=1, is_delayed=True), np.random.default_rng(0))
    ):
        if at in (2, 99):
            arm = look.analysis().metrics[0].arms[1]
            test = stats.ttest_ind(*(look.totals["x"]["total"][0, look.users["arm"] == one] for one in (1, 0)))
            margins.append((arm.difference_interval[1] - arm.difference) * test.statistic / arm.difference)
    assert margins == pytest.approx([3.07, 3.5], abs=0.1)


@pytest.mark.parametrize(("effects", "winner"), [([0, 0.03], "b"), ([0, -0.03], "a"), ([0, 0.03, 0.06], "c")])
def test_a_planted_effect_is_found(effects, winner):
    random, periods = np.random.default_rng(1), [[1] * len(effects)]
    users = arrive(random, periods, 20_000)
    (metric,) = analysed(periods, users, random.random(len(users)) < 0.1 + np.take(effects, users["arm"])).metrics
    assert (metric.verdict, metric.winner) == ("winner", winner)
    for arm, effect in zip(metric.arms[1:], effects[1:], strict=True):
        assert arm.interval[0] < 0.1 + effect < arm.interval[1]
        assert arm.difference_interval[0] < effect < arm.difference_interval[1]


def test_the_error_is_the_greater_of_scipys_and_the_level_is_corrected_for_the_arms():
    random, periods = np.random.default_rng(2), [[3, 1, 1]]
    users = arrive(random, periods, 500)
    values = random.normal(0, np.take([2, 1, 4], users["arm"]))
    for arm, pooled in ((1, True), (2, False)):
        ours, control = values[users["arm"] == arm], values[users["arm"] == 0]
        difference = ours.mean() - control.mean()
        error = difference / stats.ttest_ind(ours, control, equal_var=pooled).statistic
        margin = error * intervals.boundary(1 / (1 / len(ours) + 1 / len(control)), 0.025)
        found = analysed(periods, users, values).metrics[0].arms[arm].difference_interval
        assert found == pytest.approx((difference - margin, difference + margin))


def test_a_small_arm_neither_wins_by_one_large_value_nor_loses_for_want_of_rare_ones():
    users = arrive(np.random.default_rng(6), [[99, 1]], 20_000)
    small = np.flatnonzero(users["arm"])
    rare = (np.arange(len(users)) % 100 == 0) & (users["arm"] == 0)
    (metric,) = analysed([[99, 1]], users, rare).metrics
    assert (metric.winner, metric.arms[1].mean) == (None, 0)
    assert metric.arms[1].interval[1] > 0.01
    lucky = np.ones(len(users))
    lucky[small[0]] = 10**6
    assert analysed([[99, 1]], users, lucky).winner is None


def test_the_detectable_difference_is_found_four_times_in_five():
    random, periods = np.random.default_rng(7), [[1, 1]]
    users = arrive(random, periods, 2000)
    control, arm = analysed(periods, users, random.normal(5, 1, 2000)).metrics[0].arms
    assert control.detectable_difference is None
    assert arm.detectable_lift == pytest.approx(arm.detectable_difference / control.mean)
    tests = [random.normal(5 + arm.detectable_difference * users["arm"], 1) for _ in range(300)]
    assert np.mean([analysed(periods, users, one).winner == "b" for one in tests]) == pytest.approx(0.8, abs=0.07)


def test_a_ratio_divides_the_sums_and_has_the_error_of_a_bootstrap_over_users():
    random, periods = np.random.default_rng(8), [[1, 1]]
    users = arrive(random, periods, 3000)
    views = random.poisson(random.lognormal(2, 0.7, 3000))
    clicks = random.binomial(views, random.beta(0.5, 4, 3000))
    ctr, *_ = analysed(
        periods, users, clicks, {"views": views}, ratios={"ctr": ("clicks", "views")}, primary="ctr"
    ).metrics
    arms = [np.flatnonzero(users["arm"] == arm) for arm in (0, 1)]
    assert [arm.mean for arm in ctr.arms] == pytest.approx([clicks[one].sum() / views[one].sum() for one in arms])
    samples = [random.choice(one, (1000, len(one))) for one in arms]
    first, second = (clicks[one].sum(1) / views[one].sum(1) for one in samples)
    assert errors_in(ctr.arms[1], (clicks > 0).sum()) == pytest.approx((second - first).std(), rel=0.06)


@pytest.mark.parametrize("views", [0, 1e-320, np.arange(3000) < 40, 0.7 * np.arange(3000)])
def test_a_ratio_of_few_users_or_equal_values_is_inconclusive(views):
    users = arrive(np.random.default_rng(9), [[1, 1]], 3000)
    definition = {"ratios": {"ctr": ("clicks", "views")}, "primary": "ctr"}
    found = analysed([[1, 1]], users, 0.1 * np.arange(3000), {"views": views}, **definition)
    assert (found.winner, found.metrics[0].arms[1].difference_interval) == (None, None)
    json.dumps(msgspec.to_builtins(found), allow_nan=False)


@pytest.mark.parametrize("buyers", [1, 0.2, 0.015, 0.005, 0])
def test_a_cap_is_the_quantile_of_all_arms_and_never_wipes_out_rare_revenue(buyers):
    random, periods = np.random.default_rng(10), [[1, 1]]
    users = arrive(random, periods, 10_000)
    values = random.lognormal(users["arm"], 2) * (random.random(10_000) < buyers)
    cap = np.median(values[values > 0]) if buyers == 0.005 else np.quantile(values, 0.99)
    (metric,) = analysed(periods, users, values, caps={"clicks": 0.99}).metrics
    assert (metric.cap, metric.capped_users) == (cap, (values > cap).sum())
    means = [np.minimum(values, cap)[users["arm"] == arm].mean() for arm in (0, 1)]
    assert [arm.mean for arm in metric.arms] == pytest.approx(means)


def test_the_primary_metric_decides_and_the_others_share_one_alpha():
    random, periods = np.random.default_rng(11), [[1, 1]]
    users = arrive(random, periods, 2000)
    users["arm"] = np.arange(2000) % 2
    clicks, more = random.normal(users["arm"]), {"sales": random.normal(-users["arm"]), "a": random.normal(size=2000)}
    alone = analysed(periods, users, clicks)
    assert (alone.verdict, alone.winner, alone.metrics[0].secondary) == ("winner", "b", False)
    for primary, winner, alpha in [("clicks", "b", 0.05), ("sales", "a", 0.05 / 2), (None, None, 0.05 / 3)]:
        found = analysed(periods, users, clicks, more, primary=primary)
        metrics = {metric.name: metric for metric in found.metrics}
        assert (found.winner, found.metrics[0].name, metrics["clicks"].winner) == (winner, primary or "a", "b")
        assert [metric.secondary for metric in found.metrics] == [False, bool(primary), bool(primary)]
        error = errors_in(metrics["clicks"].arms[1], 2000, alpha)
        assert error == pytest.approx(errors_in(alone.metrics[0].arms[1], 2000))
    misspelt = analysed(periods, users, clicks, primary="click")
    assert (misspelt.winner, "No outcome counts" in misspelt.reason) == (None, True)


def test_the_check_of_the_split_holds_at_every_user():
    weights, size = np.array([[9.0, 0, 1]]), 300
    chances = np.array([1.0])
    for count in range(1, 101):  # the chances of the paths that have not been flagged
        chances = np.convolve(chances, [0.9, 0.1])
        for small in np.flatnonzero(chances > 1e-9):
            chances[small] *= not intervals.sample_ratio(np.array([[count - small, 0, small]]), weights).flagged
    assert 1e-6 < 1 - chances.sum() <= 0.001
    found = [intervals.sample_ratio(np.array([[size - small, 0, small]]), weights) for small in (0, 30, 45, 80)]
    assert [one.flagged for one in found] == [True, False, False, True]


def test_5300_and_4700_users_are_flagged_and_no_winner_is_named():
    users = arrive(np.random.default_rng(3), [[50, 50]], 10_000)
    users["arm"] = np.arange(10_000) >= 5300
    found = analysed([[50, 50]], users, users["arm"])
    assert (found.sample_ratio.flagged, found.sample_ratio.expected_users) == (True, [5000, 5000])
    mixed = np.mean([stats.betabinom.pmf(5300, 10_000, prior, prior) for prior in (0.5, 50, 5000, 500_000)])
    assert found.sample_ratio.p_value == pytest.approx(stats.binom.pmf(5300, 10_000, 0.5) / mixed, rel=1e-4)
    assert (found.metrics[0].verdict, found.metrics[0].winner) == ("inconclusive", None)
    assert analysed([[53, 47]], users, users["arm"]).metrics[0].winner == "b"


def test_an_arm_that_grew_on_a_good_day_does_not_win_by_it():
    random, periods = np.random.default_rng(4), [[90, 10], [50, 50]]
    users = arrive(random, periods, 20_000)
    moved = assign_all(users["key"], periods[1]) != users["arm"]
    base = np.where(users["period"], 0.5, 0.1)
    values = random.random(len(users)) < base - 0.03 * ((users["arm"] == 1) | moved)
    assert values[users["arm"] == 1].mean() > values[users["arm"] == 0].mean() + 0.1
    found = analysed(periods, users, values)
    assert (found.sample_ratio.flagged, found.metrics[0].winner) == (False, "a")
    assert [arm.moved_users for arm in found.arms] == [moved.sum(), 0]
    control, grown = found.metrics[0].arms
    assert grown.difference == pytest.approx(grown.mean - control.mean) == pytest.approx(-0.03, abs=0.01)
    assert analysed(periods, users, np.where(moved, 1000, values)).metrics[0].arms == [control, grown]


@pytest.mark.parametrize("count", [0, 1, 3, 25, 3000])
@pytest.mark.parametrize("periods", [[[1, 1]], [[1, 0]], [[0, 1]], [[999, 1, 1], [1, 3, 0]], [[1, 1], [0, 1]]])
def test_few_users_or_equal_values_are_inconclusive(count, periods):
    users = arrive(np.random.default_rng(5), periods, count)
    found = analysed(periods, users, 0.1 if count > 100 else users["arm"])
    assert (found.sample_ratio.flagged, found.metrics[0].verdict) == (False, "inconclusive")
    json.dumps(msgspec.to_builtins(found), allow_nan=False)
