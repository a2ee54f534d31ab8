"""An experiment as it is stored, the JSON that its routes take and give, and what the front ends report of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from silvergrace.serving.rpc.channel import Command

MOST_ARMS, MOST_RATIOS, MOST_METRICS, MOST_OUTCOMES = 16, 16, 100, 10_000
LATENCY_STEP = 1.02  # bucket n of the histogram is this to the power of n, in milliseconds

Name = Annotated[str, Meta(min_length=1, max_length=128)]
Id = Annotated[str, Meta(min_length=1)] | int
Interval = tuple[float, float]
Verdict = Literal["winner", "inconclusive"]
Ratios = Annotated[dict[Name, tuple[Name, Name]], Meta(max_length=MOST_RATIOS)]  # a numerator and a denominator
Caps = Annotated[dict[Name, Annotated[float, Meta(gt=0, le=1)]], Meta(max_length=MOST_METRICS)]  # quantiles


class Arm(Struct, forbid_unknown_fields=True):
    """One way of answering, with its share of the users."""

    name: Name
    weight: Annotated[float, Meta(ge=0, le=1e15)]
    mode: Name | None = None
    version: Name | None = None


class Period(Struct):
    """The time for which one set of weights held."""

    since: str
    weights: list[float]


class Experiment(Struct):
    """An experiment as it is stored. Its first arm is the control."""

    id: int
    model: str
    name: str
    salt: str
    arms: list[Arm]
    periods: list[Period]
    stopped: str | None = None
    ratios: Ratios = {}
    caps: Caps = {}
    primary: str | None = None
    undated_period: int = 0  # that of the outcomes from schema 1, which kept no times


class Proposal(Struct, forbid_unknown_fields=True):
    """The arms and metrics of a new experiment, or new weights for a running one."""

    arms: Annotated[list[Arm], Meta(min_length=2, max_length=MOST_ARMS)]
    salt: Name | None = None
    ratios: Ratios | None = None
    caps: Caps | None = None
    primary: Name | None = None


class Exposures(Command[None]):
    """Stores some of a front end's records, unless they are stored already. It is answered once they are on disk."""

    sender: int
    first: int  # the number of its first record, which rises from each of a sender's commands to the next
    users: list[tuple[int, int, int, int, float]]  # experiment, user, period, arm, and when by `time.monotonic`
    counts: list[tuple[int, int, str, int, int]]  # experiment, arm, name, bucket, count


class Outcome(Struct, forbid_unknown_fields=True):
    """An amount to add to one user's metric."""

    user_id: Id
    metric: Name
    value: Annotated[float, Meta(ge=-1e15, le=1e15)] = 1.0
    id: Name | int | None = None
    time: Name | int | float | None = None


class Outcomes(Struct, forbid_unknown_fields=True):
    """A batch of outcomes."""

    outcomes: Annotated[list[Outcome], Meta(max_length=MOST_OUTCOMES)]


class Receipt(Struct):
    """How many outcomes were added, and how many had been seen before."""

    recorded: int
    duplicates: int


class Definition(Struct):
    """An experiment's arms and status."""

    model: str
    experiment: str
    status: Literal["running", "suspended", "stopped"]
    problem: str | None  # why it is suspended
    started: str
    stopped: str | None
    salt: str
    arms: list[Arm]
    periods: list[Period]
    ratios: Ratios
    caps: Caps
    primary: str | None


class ChangedDefinition(Definition):
    """The reply to a change of an experiment."""

    behind: list[str]  # the live replicas that have not applied it yet


class ExperimentList(Struct):
    """A model's experiments, newest first."""

    experiments: list[Definition]


class Traffic(Struct):
    """One arm's users, requests, errors and latency."""

    name: str
    users: int
    moved_users: int
    requests: int
    error_share: float | None
    fallback_share: float | None
    latency_p50_ms: float | None
    latency_p99_ms: float | None


class SampleRatio(Struct):
    """The test of whether the arms' users fit their weights."""

    flagged: bool
    p_value: float | None
    expected_users: list[float]


class Estimate(Struct):
    """One arm's mean of a metric, and its difference from the control's."""

    name: str
    users: int
    mean: float | None = None
    interval: Interval | None = None
    control_mean: float | None = None  # from which it differs: over the users and the time that the two arms shared
    difference: float | None = None
    difference_interval: Interval | None = None
    detectable_difference: float | None = None  # a true one of this size would be found 4 times in 5 by now
    detectable_lift: float | None = None  # that, as a share of the control's mean


class Metric(Struct):
    """The verdict on one metric."""

    name: str
    verdict: Verdict
    winner: str | None
    reason: str
    secondary: bool
    ratio: tuple[str, str] | None
    cap: float | None
    capped_users: int
    unexposed_users: int
    early_outcomes: int
    arms: list[Estimate]


class Analysis(Struct):
    """An experiment's traffic and verdicts. Its own verdict is that of its primary metric, or of its only one."""

    verdict: Verdict
    winner: str | None
    reason: str
    arms: list[Traffic]
    dropped_exposures: int
    sample_ratio: SampleRatio
    metrics: list[Metric]


class Report(Definition):
    """An experiment's definition with its analysis."""

    analysis: Analysis
