"""The definitions of all experiments, and the rules by which they change."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from silvergrace.errors import InputError
from silvergrace.serving.experiments.schemas import Arm, Experiment, Period, Proposal
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import Connection
from silvergrace.serving.storage.model_repository import is_name
from silvergrace.text.messages import shown

# To choose these after seeing the results would make false winners. A change of weights may leave them out.
_FIXED = "salt", "ratios", "caps", "primary"
_SAVE = "INSERT INTO experiments VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET definition = excluded.definition"


def save(database: Connection, experiment: Experiment) -> None:
    database.execute(_SAVE, (experiment.id, msgspec.json.encode(experiment).decode()))


def _moment(unix_microseconds: int) -> str:
    return datetime.fromtimestamp(unix_microseconds / 10**6, UTC).isoformat(timespec="milliseconds")


def _unweighted(arms: list[Arm]) -> list[Arm]:
    return [replace(arm, weight=0) for arm in arms]


def _check_metrics(proposal: Proposal) -> None:
    ratios = proposal.ratios or {}
    for name, parts in ratios.items():
        if parts[0] == parts[1] or ratios.keys() & parts:
            raise InputError(
                f"field ratios: {shown(name)} must divide two different metrics that are not ratios, as in "
                '"ctr": ["clicks", "impressions"].'
            )
        if name in (proposal.caps or {}):
            raise InputError(f"field caps: {shown(name)} is a ratio, which has no total to cap. Cap its two metrics.")


class ExperimentRegistry:
    """The experiments as they stood at one moment."""

    def __init__(self, definitions: Iterable[str] = ()) -> None:
        stored = [msgspec.json.decode(text, type=Experiment) for text in definitions]
        self._all = {(one.model, one.name): one for one in sorted(stored, key=lambda one: one.periods[0].since)}

    def of(self, model: str) -> list[Experiment]:
        """A model's experiments, newest first."""
        return [one for one in reversed(self._all.values()) if one.model == model]

    def running(self, model: str) -> Experiment | None:
        return next((one for one in self.of(model) if one.stopped is None), None)

    def versions(self, model: str) -> list[str]:
        """The versions that a model's running experiment names."""
        experiment = self.running(model)
        return [arm.version for arm in experiment.arms if arm.version] if experiment else []

    def find(self, model: str, name: str) -> Experiment:
        if (experiment := self._all.get((model, name))) is None:
            raise HttpError(
                404, f"Model {shown(model)} has no experiment {shown(name)}. GET /experiments/{{name}} lists them."
            )
        return experiment

    def prepare(self, model: str, name: str, proposal: Proposal, now: int) -> Experiment:
        """A new experiment, or the running one with new weights. It is not saved yet."""
        arms, period = proposal.arms, Period(_moment(now), [arm.weight for arm in proposal.arms])
        if not is_name(name):
            raise InputError(
                f"{shown(name)} cannot name an experiment. Use up to 128 ASCII letters, digits and _ . + -"
            )
        if len({arm.name for arm in arms}) < len(arms):
            raise InputError("field arms: two arms have the same name. Give each its own.")
        if max(period.weights) < 1e-15:
            raise InputError("field arms: no arm has any weight. Give weights such as 50 and 50.")
        _check_metrics(proposal)
        given = {field: value for field in _FIXED if (value := getattr(proposal, field)) is not None}
        if (earlier := self._all.get((model, name))) is None:
            if running := self.running(model):
                raise HttpError(409, f"Experiment {running.name} is running on this model. Stop it first.")
            # The salt is not random, so that hosts agree. The id is, so that it never meets another's old rows.
            return replace(Experiment(secrets.randbits(47), model, name, f"{model}/{name}", arms, [period]), **given)
        if earlier.stopped is not None:
            raise HttpError(409, f"Experiment {name} has stopped, and its results are kept. Choose a new name.")
        if _unweighted(arms) != _unweighted(earlier.arms) or replace(earlier, **given) != earlier:
            raise HttpError(409, "Only the weights of a running experiment can change. Stop it, and start another.")
        return earlier if arms == earlier.arms else replace(earlier, arms=arms, periods=[*earlier.periods, period])

    def stop(self, model: str, name: str, now: int) -> Experiment:
        """The experiment as stopped. It is not saved yet."""
        experiment = self.find(model, name)
        return replace(experiment, stopped=experiment.stopped or _moment(now))
