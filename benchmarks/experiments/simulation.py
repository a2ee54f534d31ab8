"""Simulated A/B tests, which the host's own analysis reads 100 times as users come and their totals grow."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from silvergrace.serving.experiments.analysis import analyse
from silvergrace.serving.experiments.assignment import assign_all
from silvergrace.serving.experiments.population import TOTAL, USER
from silvergrace.serving.experiments.schemas import Analysis, Arm, Experiment, Period

LOOKS = 100
_START = 1_800_000_000  # of the first period, in Unix seconds. Each lasts one.

Events = dict[str, tuple[np.ndarray, np.ndarray]]  # by name: each outcome's user and value


class Behaviour(NamedTuple):
    """What users do. The metric is `x`, or `x` over `y`."""

    draw: Callable[[np.random.Generator, np.ndarray], Events]  # given the factor by which each user's x is raised
    mean: float


def _repeated(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def rate(share: float) -> Behaviour:
    def draw(random: np.random.Generator, lifts: np.ndarray) -> Events:
        users = np.flatnonzero(random.random(len(lifts)) < share * lifts)
        return {"x": (users, np.ones(len(users)))}

    return Behaviour(draw, share)


def click_through() -> Behaviour:
    """Users differ widely in their impressions, and each has their own chance of a click."""

    def draw(random: np.random.Generator, lifts: np.ndarray) -> Events:
        shown = _repeated(1 + random.poisson(random.lognormal(1, 1.2, len(lifts))))
        clicked = shown[random.random(len(shown)) < (random.beta(1, 19, len(lifts)) * lifts)[shown]]
        return {"x": (clicked, np.ones(len(clicked))), "y": (shown, np.ones(len(shown)))}

    return Behaviour(draw, 0.05)


def revenue(purchases: float, sigma: float) -> Behaviour:
    """Lognormal amounts. At a sigma of 2, 1% of the purchases bring 37% of the revenue."""

    def draw(random: np.random.Generator, lifts: np.ndarray) -> Events:
        users = _repeated(random.poisson(purchases * lifts))
        return {"x": (users, random.lognormal(0, sigma, len(users)))}

    return Behaviour(draw, purchases * float(np.exp(sigma**2 / 2)))


class Scenario(NamedTuple):
    """A kind of test."""

    behaviour: Behaviour
    users: int
    periods: Sequence[Sequence[float]] = ((1, 1),)  # the weights, for equal spans of the looks
    joining: int = LOOKS  # the looks over which users come
    is_delayed: bool = False  # whether a user's outcomes are spread over all later looks
    cap: float | None = None
    lift: float = 0  # in all arms but the control


class Look(NamedTuple):
    """A test as it stands at one look."""

    experiment: Experiment
    users: np.ndarray
    totals: dict[str, np.ndarray]  # TOTAL, for each period and user
    true_mean: float  # of the control, without a cap or a change of weights

    def analysis(self) -> Analysis:
        return analyse(self.experiment, self.users, {}, self.totals, lambda name: self.totals[name].ravel())


def conduct(scenario: Scenario, random: np.random.Generator) -> Iterator[Look]:
    size, weights = scenario.users, [list(one) for one in scenario.periods]
    users, joined = np.zeros(size, USER), np.arange(size) * scenario.joining // size
    users["key"] = np.sort(random.integers(2**63, size=size))
    users["period"] = joined * len(weights) // LOOKS
    users["arm"] = np.choose(users["period"], [assign_all(users["key"], one) for one in weights])
    spans = LOOKS - joined if scenario.is_delayed else np.ones(size, int)
    totals, arrivals = {}, {}
    for name, (whose, values) in scenario.behaviour.draw(random, 1 + scenario.lift * (users["arm"] > 0)).items():
        totals[name] = np.zeros((len(weights), size), TOTAL)
        totals[name]["key"], totals[name]["at"] = users["key"], (_START + np.arange(len(weights))[:, None]) * 10**6
        looks = joined[whose] + random.integers(spans[whose])
        order = np.argsort(looks)
        arrivals[name] = whose[order], values[order], np.searchsorted(looks[order], np.arange(LOOKS + 1))
    arms, is_ratio = [Arm(str(arm), weight) for arm, weight in enumerate(weights[-1])], "y" in totals
    ratios, caps = {"ratio": ("x", "y")} if is_ratio else {}, {"x": scenario.cap} if scenario.cap else {}
    for look, count in enumerate(np.searchsorted(joined, np.arange(LOOKS), "right")):
        period = look * len(weights) // LOOKS
        for name, (whose, values, starts) in arrivals.items():
            new = slice(*starts[look : look + 2])
            np.add.at(totals[name]["total"][period], whose[new], values[new])
            np.add.at(totals[name]["count"][period], whose[new], 1)
        periods = [Period(str(_START + at), one) for at, one in enumerate(weights[: 1 + period])]
        experiment = Experiment(1, "ads", "test", "", arms, periods, None, ratios, caps, "ratio" if is_ratio else "x")
        grown = 1 if is_ratio else np.minimum((look + 1 - joined[:count]) / spans[:count], 1).mean()
        so_far = {name: rows[: 1 + period, :count] for name, rows in totals.items()}
        yield Look(experiment, users[:count], so_far, scenario.behaviour.mean * grown)


def fixed_z(look: Look) -> float:
    """The usual z of the second arm against the first, for a test that is read once. It shares no code with ours."""
    x, means, variances = look.totals["x"]["total"].sum(0), [], []
    y = look.totals["y"]["total"].sum(0) if "y" in look.totals else np.ones(len(x))
    for arm in (0, 1):
        chosen = look.users["arm"] == arm
        own_x, own_y = x[chosen], y[chosen]
        if len(own_x) < 30 or not own_y.any():
            return 0
        means.append(own_x.sum() / own_y.sum())
        variances.append(np.square(own_x - means[-1] * own_y).sum() / own_y.sum() ** 2)
    return float((means[1] - means[0]) / np.sqrt(sum(variances) or np.inf))
