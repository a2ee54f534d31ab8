"""The `experiments` suite: how often A/B tests that are read 100 times name a false winner, and their power.

Its figures are shares of seeded simulations, so they are the same on any machine.
"""

import numpy as np
import torch

from benchmarks.experiments.simulation import LOOKS, Scenario, click_through, conduct, fixed_z, rate, revenue
from benchmarks.report import Rows, gathered, require

IDENTICAL = {
    "rate": Scenario(rate(0.1), 4000),
    "ratio": Scenario(click_through(), 2000, is_delayed=True),
    "revenue": Scenario(revenue(0.2, 2), 4000, is_delayed=True),
    "rare_unequal": Scenario(rate(0.005), 6000, [[95, 5]]),
    "ratio_unequal": Scenario(click_through(), 2000, [[95, 5]], is_delayed=True),
    "revenue_unequal": Scenario(revenue(0.2, 2), 4000, [[95, 5]], is_delayed=True),
    "revenue_capped": Scenario(revenue(0.02, 2), 4000, is_delayed=True, cap=0.99),
    "same_users": Scenario(revenue(20, 1), 500, joining=1, is_delayed=True),
    "four_arms_ramped": Scenario(rate(0.1), 4000, [[7, 1, 1, 1], [1, 1, 1, 1]]),
    "arm_closed": Scenario(click_through(), 1500, [[1, 1, 1], [1, 1, 0]], is_delayed=True),
    "arm_shrunk": Scenario(revenue(20, 1), 500, [[1, 1], *[[4, 1]] * 3], joining=1, is_delayed=True),
}
BETTER = {
    "rate": Scenario(rate(0.1), 24_000, lift=0.2),
    "ratio": Scenario(click_through(), 12_000, lift=0.25),
    "revenue": Scenario(revenue(0.2, 2), 80_000, lift=0.5),
}
_Z, _POWER = 1.96, 0.8


def run(small: bool, device: torch.device) -> Rows:
    identical, better = (1, 1) if small else (400, 200)
    rows = gathered(false_winners(name, scenario, identical) for name, scenario in IDENTICAL.items())
    require(max(rows[f"{name}_false_winners"] for name in IDENTICAL) <= 0.05, "at most 5% of tests named a winner")
    return rows | gathered(power(name, scenario, better) for name, scenario in BETTER.items())


def false_winners(name: str, scenario: Scenario, tests: int) -> Rows:
    """The shares of tests between identical arms in which something was wrong at any look."""
    wrong = np.zeros((tests, 4), bool)
    for test in range(tests):
        for look in conduct(scenario, np.random.default_rng([0, test])):
            found = look.analysis()
            intervals = [arm.interval for arm in found.metrics[0].arms if arm.interval]
            missed = any(not low <= look.true_mean <= high for low, high in intervals)
            wrong[test] |= found.winner is not None, abs(fixed_z(look)) > _Z, found.sample_ratio.flagged, missed
    is_known = scenario.cap is None and (len(scenario.periods) == 1 or not scenario.is_delayed)  # the true mean
    figures = ["false_winners", "fixed_false_winners", "false_flags", *["means_missed"] * is_known]
    return {f"{name}_{figure}": float(share) for figure, share in zip(figures, wrong.mean(0))}


def power(name: str, scenario: Scenario, tests: int) -> Rows:
    """The users with which a better arm wins 4 times in 5, beside a fixed test that is read only at that look."""
    ours, fixed, missed = np.zeros((3, tests, LOOKS), bool)
    for test in range(tests):
        for at, look in enumerate(conduct(scenario, np.random.default_rng([1, test]))):
            found = look.analysis()
            low, high = found.metrics[0].arms[1].difference_interval or (-np.inf, np.inf)
            ours[test, at] = ours[test, at - 1] or found.winner == "1"
            missed[test, at] = not low <= scenario.lift * look.true_mean <= high
            fixed[test, at] = fixed_z(look) > _Z
    ours_at, fixed_at = (int(np.argmax([*(won.mean(0) >= _POWER), True])) for won in (ours, fixed))
    users = [*(np.arange(1, LOOKS + 1) * scenario.users / LOOKS), np.inf]
    return {
        f"{name}_users": float(users[ours_at]),
        f"{name}_fixed_users": float(users[fixed_at]),
        f"{name}_power_at_fixed_users": float(ours[:, min(fixed_at, LOOKS - 1)].mean()),
        f"{name}_differences_missed": float(missed.any(1).mean()),
    }
