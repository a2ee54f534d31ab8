"""The experiments' routes, on the management port."""

import msgspec
from aiohttp import web

from silvergrace.serving.experiments.schemas import (
    ChangedDefinition,
    Definition,
    Experiment,
    ExperimentList,
    Outcomes,
    Proposal,
    Receipt,
    Report,
)
from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.http.bodies import read_json
from silvergrace.serving.http.openapi import route
from silvergrace.serving.http.ports import json_reply
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.supervisor.rollouts import Rollouts
from silvergrace.serving.supervisor.versions import Versions


def _names(request: web.Request) -> tuple[str, str]:
    return request.match_info["name"], request.match_info["experiment"]


class ExperimentRoutes:
    """The handlers of /experiments."""

    def __init__(self, versions: Versions, rollouts: Rollouts, store: ExperimentStore) -> None:
        self._versions, self._rollouts, self._store = versions, rollouts, store

    @route("GET", "/experiments/{name}", gives=ExperimentList)
    async def list_experiments(self, request: web.Request) -> web.Response:
        """The model's experiments, newest first."""
        name = request.match_info["name"]
        if not (experiments := self._versions.experiments.of(name)):
            self._versions.find(name)
        return json_reply(ExperimentList([self._describe(one) for one in experiments]))

    @route("PUT", "/experiments/{name}/{experiment}", takes=Proposal, gives=ChangedDefinition)
    async def put_experiment(self, request: web.Request) -> web.Response:
        """Start an experiment, whose first arm is the control, or change the weights of a running one."""
        model, name = _names(request)
        self._versions.find(model)
        changed = await self._rollouts.put_experiment(model, name, await read_json(request, Proposal))
        return self._reply("experiment set", *changed)

    @route("GET", "/experiments/{name}/{experiment}", gives=Report)
    async def report_experiment(self, request: web.Request) -> web.Response:
        """The definition and the analysis."""
        experiment = self._versions.experiments.find(*_names(request))
        analysis = await self._store.analyse(experiment)
        return json_reply(Report(**msgspec.structs.asdict(self._describe(experiment)), analysis=analysis))

    @route("POST", "/experiments/{name}/{experiment}/outcomes", takes=Outcomes, gives=Receipt)
    async def record_outcomes(self, request: web.Request) -> web.Response:
        """Add to users' metrics, all or none. An outcome with an `id` counts once for its user and metric."""
        experiment = self._versions.experiments.find(*_names(request))
        return json_reply(await self._store.record(experiment, (await read_json(request, Outcomes)).outcomes))

    @route("POST", "/experiments/{name}/{experiment}/stop", gives=ChangedDefinition)
    async def stop_experiment(self, request: web.Request) -> web.Response:
        """Enrol nobody from now on. The results stay, and late outcomes are still taken."""
        return self._reply("experiment stopped", *await self._rollouts.stop_experiment(*_names(request)))

    def _reply(self, event: str, experiment: Experiment, behind: list[str]) -> web.Response:
        log(event, model=experiment.model, experiment=experiment.name)
        return json_reply(ChangedDefinition(**msgspec.structs.asdict(self._describe(experiment)), behind=behind))

    def _describe(self, experiment: Experiment) -> Definition:
        problem = None if experiment.stopped else self._versions.obstacle(experiment)
        return Definition(
            model=experiment.model,
            experiment=experiment.name,
            status="stopped" if experiment.stopped else "suspended" if problem else "running",
            problem=problem,
            started=experiment.periods[0].since,
            stopped=experiment.stopped,
            salt=experiment.salt,
            arms=experiment.arms,
            periods=experiment.periods,
            ratios=experiment.ratios,
            caps=experiment.caps,
            primary=experiment.primary,
        )
