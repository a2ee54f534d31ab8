"""Which worker answers a request, by the routes that the supervisor sends."""

import asyncio

from silvergrace.serving.experiments.schemas import Experiment
from silvergrace.serving.frontend.routes import ModelRoutes, Routes
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.text.messages import shown


class Router:
    """A front end's present routes, with a client for each of their workers."""

    def __init__(self) -> None:
        self._models: dict[str, ModelRoutes] = {}
        self._starting, self._ready_until = True, 0.0
        self._clients: dict[str, WorkerClient] = {}  # by the worker's socket, which a restart changes
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        """Whether every model's default version answers."""
        answering = (
            self._clients[model.workers[model.default]].ready and model.default not in model.unpausable
            for model in self._models.values()
        )
        return not self._starting and uptime() < self._ready_until and all(answering)

    async def apply(self, routes: Routes) -> None:
        clients = {}
        for name, model in routes.models.items():
            for version, address in model.workers.items():
                client = self._clients.get(address) or WorkerClient(name, version, model.model_versions[version])
                if not client.ready:
                    await client.connect(address)
                clients[address] = client
        dropped = [client for address, client in self._clients.items() if address not in clients]
        self._models, self._clients, self._starting = routes.models, clients, routes.starting
        self._ready_until = routes.ready_until
        for client in dropped:  # in the background, so that later routes do not wait
            self._closing.add(task := asyncio.create_task(client.close()))
            task.add_done_callback(self._closing.discard)

    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[str]:
        return list(self._models[name].workers)

    def experiment(self, name: str) -> Experiment | None:
        return self._models[name].experiment

    def find(self, name: str, version: str | None = None) -> WorkerClient:
        if self._starting or not self._ready_until:
            raise HttpError(503, "The host is starting. Try again later.")
        if uptime() >= self._ready_until:
            raise HttpError(
                503, "The host is out of touch with its state, so it may lack a pause. Try another replica."
            )
        if (model := self._models.get(name)) is None:
            raise HttpError(
                404, f"There is no model {shown(name)}. The models are: {', '.join(self._models) or 'none'}."
            )
        if (address := model.workers.get(version or model.default)) is None:
            raise HttpError(404, f"Version {shown(version)} is not loaded. These are: {', '.join(model.workers)}.")
        if column := model.unpausable.get(version := version or model.default):
            status = 503 if version == model.default else 409  # another replica has a default that can
            raise HttpError(status, f"Version {version} has no column {column}, which pauses name, so it cannot serve.")
        return self._clients[address]
