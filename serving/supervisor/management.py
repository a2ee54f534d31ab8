"""The management port, with TorchServe's routes, and the metrics port. The supervisor serves both."""

import asyncio
import re
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest

from silvergrace.errors import InputError
from silvergrace.serving import console, limits
from silvergrace.serving.experiments.store import ExperimentStore
from silvergrace.serving.http import access
from silvergrace.serving.http.openapi import route, routes_of
from silvergrace.serving.http.ports import application, json_reply
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.shared_metrics import CHILDREN
from silvergrace.serving.storage.model_repository import parse_url, version_order
from silvergrace.serving.supervisor.catalog_routes import CatalogRoutes
from silvergrace.serving.supervisor.children import RESTARTS
from silvergrace.serving.supervisor.experiment_routes import ExperimentRoutes
from silvergrace.serving.supervisor.replica_metrics import ReplicaMetrics
from silvergrace.serving.supervisor.replica_status import ReplicaList
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.rollouts import Rollouts
from silvergrace.serving.supervisor.traffic import TrafficRoutes
from silvergrace.serving.supervisor.versions import Versions
from silvergrace.text.messages import shown

_EDITS = ("edits_held", "edits_overridden")
_FIXED = {  # TorchServe's parameters for which the host has one value, and why
    **dict.fromkeys(("initial_workers", "min_worker", "max_worker"), ("1", "a version has one worker")),
    "batch_size": (str(limits.BATCH), f"a batch has up to {limits.BATCH} requests"),
    "max_batch_delay": ("0", "a worker never waits for a batch to fill"),
    "synchronous": ("true", "the reply waits for the change"),
    "customized": ("false", "a model has no handler to describe it"),
}


def management_application(versions: Versions, replicas: Replicas, results: ExperimentStore) -> web.Application:
    tokens = access.tokens(access.MANAGEMENT_TOKEN)

    def admit(request: web.Request, path: str) -> None:
        if path not in console.PATHS:
            access.check_site(request, bool(tokens))
            access.check_token(request, tokens)

    rollouts, traffic = Rollouts(versions, replicas), TrafficRoutes(versions)
    experiments = ExperimentRoutes(versions, rollouts, results)
    owners = VersionRoutes(versions, rollouts, replicas), CatalogRoutes(versions, replicas), experiments, traffic
    app = application(routes_of("silvergrace management", *owners, strict=True) + console.routes(), admit)
    app.cleanup_ctx.append(traffic.recording)
    return app


def metrics_application(replicas: Replicas) -> web.Application:
    tokens = access.tokens(access.INFERENCE_TOKEN, access.MANAGEMENT_TOKEN)
    routes = routes_of("silvergrace metrics", MetricsRoutes(replicas))
    return application(routes, lambda request, _: access.check_token(request, tokens))


class MetricsRoutes:
    """The handler of the metrics port."""

    def __init__(self, replicas: Replicas) -> None:
        self._own = RESTARTS, ReplicaMetrics(replicas)

    @route("GET", "/metrics")
    async def scrape(self, request: web.Request) -> web.Response:
        """Prometheus's text format."""
        text = await asyncio.to_thread(generate_latest, CHILDREN) + b"".join(map(generate_latest, self._own))
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


class VersionRoutes:
    """The handlers of the management port that load, switch and describe versions."""

    def __init__(self, versions: Versions, rollouts: Rollouts, replicas: Replicas) -> None:
        self._versions, self._rollouts, self._replicas = versions, rollouts, replicas

    @route("GET", "/models", query=("limit", "next_page_token"))
    async def list_models(self, request: web.Request) -> web.Response:
        """Each model, with the file of its default version, and its versions in the store that are not loaded."""
        models = [
            _names(name, self._versions.default(name)) | {"available": versions}
            for name, versions in sorted(self._versions.available().items())
        ]
        first = _integer(request, "next_page_token", least=0) or 0
        end = first + (_integer(request, "limit", least=1) or len(models))
        return json_reply({"models": models[first:end]} | ({"nextPageToken": str(end)} if end < len(models) else {}))

    @route("GET", "/models/{name}", "/models/{name}/{version}", query=("customized",))
    async def describe(self, request: web.Request) -> web.Response:
        """The default version, a named one, or with the version `all` every one that is loaded."""
        _check_fixed(request)
        name, version = request.match_info["name"], request.match_info.get("version")
        self._versions.find(name)
        if version == "all":
            versions = sorted(self._versions.workers[name], key=version_order)
        else:
            versions = [version or self._versions.default(name)]
        return json_reply([self._describe(name, one) for one in versions])

    @route(
        "POST",
        "/models",
        query=("url", "model_name", "initial_workers", "synchronous", "batch_size", "max_batch_delay"),
        required=("url",),
    )
    async def register(self, request: web.Request) -> web.Response:
        """Verify, load and warm the store's file `url`, which is <name>/<version>.pt."""
        _check_fixed(request)
        name, version = parse_url(request.query.get("url", ""))
        if (wanted := request.query.get("model_name", name)) != name:
            raise InputError(
                f"parameter model_name: a model is named by its folder in the store, which is {name}. To serve the "
                f"file as {shown(wanted)}, copy it to a folder of that name."
            )
        behind = await self._rollouts.load(name, version, as_default=False)
        return json_reply(
            {"status": f'Model "{name}" Version: {version} registered', "behind": behind} | self._edits(name, version)
        )

    @route("PUT", "/models/{name}/{version}/set-default")
    async def set_default(self, request: web.Request) -> web.Response:
        """Switch to this version, after loading it if need be."""
        name, version = request.match_info["name"], request.match_info["version"]
        behind = await self._rollouts.load(name, version, as_default=True)
        return json_reply(
            {"status": f'Default version of model "{name}" is now "{version}"', "behind": behind}
            | self._edits(name, version)
        )

    @route("PUT", "/models/{name}", "/models/{name}/{version}", query=("min_worker", "max_worker", "synchronous"))
    async def scale(self, request: web.Request) -> web.Response:
        """Confirm that a version has its one worker. Any other number is refused."""
        _check_fixed(request)
        if not self._versions.find(name := request.match_info["name"], request.match_info.get("version")).ready:
            raise HttpError(503, "The worker is restarting. Try again later.")
        return json_reply({"status": f"Workers scaled to 1 for model: {name}"})

    @route("DELETE", "/models/{name}", "/models/{name}/{version}")
    async def unregister(self, request: web.Request) -> web.Response:
        """Unload a version, or the default, once it has answered its requests. Its file stays."""
        name = request.match_info["name"]
        version = request.match_info.get("version") or self._versions.default(name)
        behind = await self._rollouts.unload(name, version)
        return json_reply({"status": f'Model "{name}" Version: {version} unregistered', "behind": behind})

    @route("GET", "/replicas", gives=ReplicaList)
    async def list_replicas(self, request: web.Request) -> web.Response:
        """The hosts that share this one's state, with their versions, lag and last contact."""
        return json_reply(await self._replicas.report())

    def _edits(self, name: str, version: str) -> dict[str, int | None]:
        client = self._versions.coordinators[name].clients.get(version)  # which a later call may have unloaded
        return {field: None if client is None else getattr(client.status, field) for field in _EDITS}

    def _describe(self, name: str, version: str) -> dict[str, Any]:
        worker = self._versions.find(name, version)
        return _names(name, version) | {
            "modelVersion": version,
            "default": version == self._versions.default(name),
            "model_version": worker.loaded.model_version,
            "modes": worker.loaded.modes,
            "width": worker.loaded.width,
            "device": worker.loaded.device,
            "minWorkers": 1,
            "maxWorkers": 1,
            "batchSize": limits.BATCH,
            "maxBatchDelay": 0,
            "workers": [{"pid": worker.child.pid, "status": "READY" if worker.ready else "LOADING"}],
        }


def _check_fixed(request: web.Request) -> None:
    for name, (value, reason) in _FIXED.items():
        if request.query.get(name, value).lower() != value:
            raise InputError(f"parameter {name}: {reason}, so give {value} or leave it out.")


def _integer(request: web.Request, name: str, least: int) -> int | None:
    if (text := request.query.get(name)) is None:
        return None
    if not re.fullmatch("[0-9]{1,18}", text) or int(text) < least:
        raise InputError(f"parameter {name}: expected an integer of at least {least}, and got {shown(text)}.")
    return int(text)


def _names(name: str, version: str) -> dict[str, Any]:
    return {"modelName": name, "modelUrl": f"{name}/{version}.pt"}
