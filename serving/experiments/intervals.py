"""An experiment's estimates, intervals and test of the sample ratio, over cells of P periods and A arms.

The intervals are confidence sequences: the chance that one ever misses is its alpha, however often it is read. They
put estimated variances into the two-sided normal mixture boundary, as in Waudby-Smith, Arbour, Sinha, Kennedy and
Ramdas, "Time-uniform central limit theory and asymptotic confidence sequences" (arXiv 2103.06476).

Every metric is a ratio of two sums over users, with its variance by the delta method. A plain one divides by 1 a user.

Arms are compared within each period and the periods then averaged. Pooled, an arm that grew on a good day would look
better for it, which is Simpson's paradox.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads `special` at its first use, so a host with no experiment starts sooner

from silvergrace.serving.experiments.schemas import Estimate, SampleRatio

ALPHA, RATIO_ALPHA = 0.05, 0.001
LEAST_USERS = 30

_MIXTURE_OUTCOMES = 10  # the boundary is tightest at about 8 times this, and widens slowly from there
_POWER_ERRORS = 0.8416  # standard errors beyond the margin, at which a difference is found 4 times in 5
_ROUNDING = 1e-7  # of a mean: equal values must not differ by the order of their sum
_LEAST_OUTCOMES = 20  # in all arms, for a mean's interval: fewer do not show how large one may be
_LEAST_CHECKED = 10  # users, for the sample ratio
_CONCENTRATIONS = np.array([1, 1e2, 1e4, 1e6])[:, None, None]  # of priors, for shares that are off by 100% to 0.1%


class Cells(NamedTuple):
    """A metric in each period and arm, as [P, A]. A user's numerator is x, and their denominator is y."""

    users: np.ndarray
    active: np.ndarray  # the users whose y is not 0
    outcomes: np.ndarray
    x: np.ndarray  # the means
    y: np.ndarray
    xx: np.ndarray  # the covariances
    xy: np.ndarray
    yy: np.ndarray

    def variances(self, ratios: np.ndarray) -> np.ndarray:
        """The variance of a user's x - ratio * y."""
        return np.maximum(self.xx - 2 * ratios * self.xy + ratios**2 * self.yy, 0)


@np.errstate(all="ignore")
def summarise(
    x: np.ndarray, y: np.ndarray | None, cells: np.ndarray, users: np.ndarray, outcomes: np.ndarray
) -> tuple[Cells, float]:
    """Summarises the users' totals, and gives their skew: how much further they reach above their mean than below.

    `cells` gives each user's place in the flat [P, A], and `users` and `outcomes` are the cells' counts.
    """

    def sums(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells, values, users.size).reshape(users.shape)

    sizes, freedoms = np.maximum(users, 1), np.maximum(users - 1, 1)
    mean_x = sums(x) / sizes
    dx = x - mean_x.ravel()[cells]
    xx = sums(dx * dx) / freedoms
    if y is None:
        zeros, residuals = np.zeros(users.shape), dx
        summary = Cells(users, users, outcomes, mean_x, zeros + 1, xx, zeros, zeros)
    else:
        mean_y = sums(y) / sizes
        dy = y - mean_y.ravel()[cells]
        residuals = dx - dy * (x.sum() / (y.sum() or math.inf))
        xy, yy = sums(dx * dy) / freedoms, sums(dy * dy) / freedoms
        summary = Cells(users, sums(y != 0), outcomes, mean_x, mean_y, xx, xy, yy)
    return summary, float(residuals.max(initial=0) + residuals.min(initial=0))


def boundary(outcomes: np.ndarray, alpha: float) -> np.ndarray:
    """The margin in standard errors, once an estimate rests on that many outcomes.

    The papers count users. Outcomes also measure how far a test has come when events are rare, and when the same
    users' totals go on growing, where a boundary by users would stand still and be crossed in the end.
    """
    time = outcomes / _MIXTURE_OUTCOMES
    return np.sqrt((1 + 1 / time) * (np.log1p(time) - 2 * math.log(alpha)))


def sample_ratio(users: np.ndarray, weights: np.ndarray) -> SampleRatio:
    """Tests each period's new users against that period's weights, with a p-value that holds at any time.

    It is one over a Bayes factor of Dirichlet priors, as in Lindon and Malek, "Anytime-valid inference for multinomial
    count data" (arXiv 2011.03567). The periods' factors multiply.
    """
    shares = weights / weights.sum(1, keepdims=True)
    expected, is_open = (shares * users.sum(1, keepdims=True)).sum(0).tolist(), shares > 1e-100
    users, shares = users * is_open, np.where(is_open, shares, 1)
    if users[is_open.sum(1) > 1].sum() < _LEAST_CHECKED:
        return SampleRatio(False, None, expected)
    log_gamma, priors = scipy.special.gammaln, _CONCENTRATIONS * shares
    factors = (log_gamma(priors + users) - log_gamma(priors) - users * np.log(shares)).sum(2, keepdims=True)
    factors += log_gamma(_CONCENTRATIONS) - log_gamma(_CONCENTRATIONS + users.sum(1, keepdims=True))
    p_value = math.exp(-max(0, (np.logaddexp.reduce(factors) - math.log(len(factors))).sum()))
    return SampleRatio(p_value < RATIO_ALPHA, p_value, expected)


def estimates(names: list[str], cells: Cells, skew: float, alpha: float) -> list[Estimate]:
    """Each arm's mean, and its difference from the first. Either kind of interval shares `alpha` among the arms."""
    with np.errstate(all="ignore"):  # a figure that has no data is NaN or infinite here, and None in the end
        means, lows, highs = _means(cells, skew, alpha / len(names))
        bases, differences, margins, detectable = _differences(cells, alpha / (len(names) - 1))
        columns = means, lows, highs, bases, differences, margins, detectable, detectable / abs(bases)
    found: list[Estimate] = []
    for name, users, row in zip(names, cells.users.sum(0).tolist(), np.array(columns).T.tolist()):
        mean, low, high, base, difference, margin, size, lift = (one if math.isfinite(one) else None for one in row)
        estimate = Estimate(name, users, mean, None if low is None or high is None else (low, high))
        if found and difference is not None and margin is not None:
            estimate.difference, estimate.difference_interval = difference, (difference - margin, difference + margin)
            estimate.control_mean, estimate.detectable_difference, estimate.detectable_lift = base, size, lift
        found.append(estimate)
    return found


def _means(cells: Cells, skew: float, alpha: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each arm's mean and the ends of its interval, as [A].

    An arm that has missed the rare or the large values shows too low a mean and too low a variance at once. So it is
    given at least the variance of all arms, and on the skewed side the range's term of an empirical Bernstein bound.
    """
    usable, sizes = cells.users > 1, np.maximum(cells.users, 1)  # one user gives no variance
    freedoms, shared = sizes - 1, usable & (usable.sum(1, keepdims=True) > 1)
    usable = np.where(shared.any(0), shared, usable)  # users who came once an arm had won all would blur its mean
    # Every arm weighs the periods alike, so that the means can be read side by side.
    weights = np.where(usable, 1 / (usable / sizes).sum(1, keepdims=True), 0)
    weights /= weights.sum(0)
    y, spreads = (weights * cells.y).sum(0), weights**2 / sizes
    means = (weights * cells.x).sum(0) / y
    own = cells.variances(np.where(np.isfinite(means), means, 0))
    pooled = (own * freedoms).sum(1, keepdims=True) / np.maximum(freedoms.sum(1, keepdims=True), 1)
    errors = np.sqrt(np.maximum((spreads * own).sum(0), (spreads * pooled).sum(0))) / abs(y)
    shares = cells.users / np.maximum(cells.users.sum(1, keepdims=True), 1)
    widths = boundary((shares * cells.outcomes.sum(1, keepdims=True)).sum(0), alpha)
    is_early = ((cells.active * usable).sum(0) < LEAST_USERS) | (cells.outcomes.sum() < _LEAST_OUTCOMES)
    widths[is_early | (errors <= _ROUNDING * abs(means))] = np.nan
    margins, reaches = widths * errors, 1.5 * widths**2 * skew * spreads.sum(0) / y
    return means, means - margins + np.minimum(reaches, 0), means + margins + np.maximum(reaches, 0)


def _differences(cells: Cells, alpha: float) -> tuple[np.ndarray, ...]:
    """For each arm, the first's mean beside it, their difference, its margin, and what could be detected, as [A].

    The variance is the greater of Welch's and the pooled one. A small arm that has missed the rare or the large values
    would lose by Welch's alone, and one that has caught one would win by the pooled alone.
    """
    arms = np.arange(cells.users.shape[1])
    pairs = Cells(*np.array(cells)[:, :, [0 * arms, arms]].swapaxes(1, 2))  # [2, P, A]: the control, and the arm
    usable, sizes = (pairs.users > 1).all(0), np.maximum(pairs.users, 2)
    balanced = usable / (1 / sizes).sum(0)
    weights = balanced / balanced.sum(0)
    x, y = (weights * pairs.x).sum(1, keepdims=True), (weights * pairs.y).sum(1, keepdims=True)
    means, spreads, users = x / y, (weights / y) ** 2 / sizes, (sizes * usable).sum(1, keepdims=True)
    pooled = (pairs.variances((x * users).sum(0) / (y * users).sum(0)) * (sizes - 1)).sum(0) / (sizes - 1).sum(0)
    errors = np.sqrt(np.maximum((spreads * pairs.variances(means)).sum((0, 1)), (spreads * pooled).sum((0, 1))))
    differences = means[1, 0] - means[0, 0]
    # Arms that differ while their own users do not: the next user may yet be like the other arm's.
    errors = np.maximum(errors, abs(differences) / balanced.sum(0))
    widths = boundary((pairs.outcomes.sum(0) * balanced / sizes.sum(0)).sum(0), alpha)
    widths[((pairs.active * usable).sum(1).min(0) < LEAST_USERS) | (errors <= _ROUNDING * abs(means[0, 0]))] = np.nan
    return means[0, 0], differences, widths * errors, (widths + _POWER_ERRORS) * errors
