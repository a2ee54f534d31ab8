"""The versions that this host has warm, and those of them that it routes to, which follow the state's choices."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

from silvergrace.serving import limits
from silvergrace.serving.distributed.rank_registry import RankRegistry
from silvergrace.serving.experiments.registry import ExperimentRegistry
from silvergrace.serving.experiments.schemas import Experiment
from silvergrace.serving.frontend.routes import ModelRoutes, Routes
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.choices import Choices
from silvergrace.serving.storage.interface import STATE
from silvergrace.serving.storage.model_repository import ModelRepository, version_order
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.children import FrontEnd, Worker
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.supervisor.replica_status import Replica, WarmVersion
from silvergrace.serving.supervisor.sharded_worker import ShardedWorker
from silvergrace.text.messages import shown

Key = tuple[str, str]  # a model and a version


class Versions:
    """The versions of every model, with their workers. One is warmed, then recorded, then routed to."""

    def __init__(
        self,
        repository: ModelRepository,
        state: State,
        front_ends: Sequence[FrontEnd],
        device: str | None,
        ranks: RankRegistry | None = None,
    ) -> None:
        self.repository, self.state, self.front_ends, self.ranks = repository, state, front_ends, ranks
        self._device = device
        # Replicas of a store route to what the state lists. Any other host routes to what it has `kept`.
        self.are_shared, self.kept = state.storage.is_shared and repository.is_folder, set[Key]()
        self.choices, self.experiments = Choices(), ExperimentRegistry()
        self.coordinators: dict[str, EditCoordinator] = {}
        self.workers: dict[str, dict[str, Worker]] = {}  # those that it routes to
        self.warm: dict[Key, Worker] = {}  # and those that stand by for a change
        self.proposed: Collection[Key] = ()  # what other replicas want kept warm
        self._claims, self._loading = Counter[Key](), asyncio.Lock()
        self._retiring: dict[asyncio.Task[None], Worker] = {}
        self._served, self._suspended = set[str](), set[str]()  # the models that it has ever routed to; experiments
        self._routes_sent: tuple[Routes, asyncio.Future[Any]] | None = None

    def default(self, name: str) -> str:
        if name not in self.workers:
            raise HttpError(404, f"There is no model {shown(name)}. GET /models lists them.")
        chosen = self.choices.defaults.get(name)
        return chosen if chosen in self.workers[name] else max(self.workers[name], key=version_order)

    def stored_default(self, name: str) -> str | None:
        if not self.are_shared:
            return None
        with self.state.storage.snapshot(STATE) as database:
            return Choices.read(database).default(name)

    def find(self, name: str, version: str | None = None) -> Worker:
        default = self.default(name)
        if (worker := self.workers[name].get(version or default)) is None:
            raise HttpError(404, f"Version {shown(version)} is not loaded. These are: {', '.join(self.workers[name])}.")
        return worker

    def available(self) -> dict[str, list[str]]:
        """The versions in the store that are not loaded, highest first, for each model that is served."""
        found = self.repository.versions()
        return {name: [one for one in found.get(name, []) if one not in held] for name, held in self.workers.items()}

    def wanted(self) -> set[Key]:
        """The versions to route to."""
        if not self.are_shared:
            return self.kept
        return {(name, version) for name, _ in self.choices.loaded for version in self.choices.versions(name)}

    def missing(self) -> list[Key]:
        """The replicas' defaults that this one lacks. It answers no request meanwhile, or it would differ from them."""
        defaults = [(name, self.choices.default(name)) for name in self._served if self.are_shared]
        return [(name, version) for name, version in defaults if version and (name, version) not in self.warm]

    def can_serve(self) -> bool:
        """Whether each model's default is warm, and can apply the pauses."""
        return not self.missing() and all(
            self.find(name).ready and self.default(name) not in self._unpausable(name) for name in self.workers
        )

    def check_current(self, name: str) -> None:
        if name in dict(self.missing()):
            raise HttpError(503, "This replica has not loaded the default version yet. Try another.")

    def describe(self, key: Key) -> WarmVersion:
        return WarmVersion(*key, self.warm[key].loaded.model_version, self.warm[key].times.after)

    def obstacle(self, experiment: Experiment) -> str | None:
        """Why some arm cannot be served."""
        unpausable = self._unpausable(experiment.model)
        for arm in experiment.arms:
            try:
                modes = self.find(experiment.model, arm.version).loaded.modes
            except HttpError as error:
                return f"Arm {shown(arm.name)}: {error}"
            if arm.mode not in (None, *modes):
                return f"Arm {shown(arm.name)}: its version has no mode {shown(arm.mode)}. It has: {', '.join(modes)}."
            if arm.version and (column := unpausable.get(arm.version)):
                return f"Arm {shown(arm.name)}: its version has no column {column}, which pauses name."
        return None

    async def refresh(self, name: str) -> None:
        if self.are_shared:
            await self.read()
            self.check_current(name)

    async def read(self) -> None:
        self.apply(await self.state.read(STATE, Choices.read))

    def apply(self, choices: Choices, keep: Key | None = None) -> None:
        """Routes by these choices, to the versions that are warm. Choices must come in the order of their reading."""
        self.kept |= {keep} if keep else set()
        if choices.experiments != self.choices.experiments:
            self.experiments = ExperimentRegistry(choices.experiments)
        self.choices, workers = choices, dict[str, dict[str, Worker]]()
        for name, version in sorted(self.wanted() & self.warm.keys(), key=lambda key: (key[0], version_order(key[1]))):
            workers.setdefault(name, {})[version] = self.warm[name, version]
        self.workers = workers
        self._served |= workers.keys()
        self.announce()

    @contextlib.asynccontextmanager
    async def claiming(self, key: Key) -> AsyncIterator[None]:
        """Keeps a version warm within the block. At its end the version is stopped, unless it is wanted."""
        self._claims[key] += 1
        try:
            yield
        finally:
            self._claims -= Counter([key])
            if key not in self.wanted():
                await self.retire()

    async def warm_up(self, key: Key, others: Sequence[Replica]) -> Worker:
        """The version's worker, which is started if need be. Nothing is routed to it yet."""
        if key in self.warm:  # a rollback does not wait for another's load
            return self.warm[key]
        async with self._loading:
            if key not in self.warm:
                name, version = key
                after = self._agreed_time(key, others)
                coordinator = self.coordinators.setdefault(name, EditCoordinator(self.state, name, self))
                arguments = self.repository, name, version, self._device, coordinator, lambda: self._restarted(name)
                worker = ShardedWorker(self.ranks, *arguments) if self.repository.is_set(*key) else Worker(*arguments)
                await worker.start(after)
                self.warm[key] = worker
            return self.warm[key]

    def retire(self) -> asyncio.Future[Any]:
        """Stops the workers that nothing wants, once they have answered their requests."""
        tasks = []
        for key in self.warm.keys() - self.wanted() - self._claims.keys() - set(self.proposed):
            tasks.append(task := asyncio.create_task(self._retire(key, worker := self.warm.pop(key))))
            self._retiring[task] = worker
            task.add_done_callback(self._retiring.pop)
        return asyncio.shield(asyncio.gather(*tasks))

    async def stop(self) -> None:
        retiring = list(self._retiring)
        await asyncio.gather(*(worker.stop() for worker in [*self.warm.values(), *self._retiring.values()]))
        await asyncio.gather(*retiring)

    def announce(self) -> asyncio.Future[Any]:
        """Sends the present versions and experiments to every front end. The result is done once all follow them."""
        routes = Routes({name: self._routes(name) for name in self.workers}, starting=bool(self.missing()))
        if self._routes_sent is None or routes != self._routes_sent[0]:
            self._routes_sent = routes, asyncio.gather(*(front_end.follow(routes) for front_end in self.front_ends))
        return asyncio.shield(self._routes_sent[1])

    def _agreed_time(self, key: Key, others: Sequence[Replica]) -> int | None:
        """The version's `after` on other replicas. Raises if a live one has another file under its name."""
        if not (held := [(one.contact, warm) for one in others if (warm := one.holds(key))]):
            return None
        ours = self.repository.model_version(*key)
        for contact, theirs in held:
            if self.are_shared and contact.live and theirs.model_version != ours:
                raise HttpError(409, f"{key[0]}/{key[1]}.pt is not the file that replica {contact.id} has loaded.")
        return min((theirs.after for _, theirs in held if theirs.model_version == ours), default=None)

    async def _retire(self, key: Key, worker: Worker) -> None:
        try:
            await worker.stop_restarting()
            await self.announce()
            self.coordinators[key[0]].remove_worker(worker.child)
        finally:
            await worker.stop(limits.PATIENCE_SECONDS)
        log("unloaded", model=key[0], version=key[1])

    async def _restarted(self, name: str) -> None:
        await self.announce()
        if name in self.workers:
            await self.coordinators[name].settle()

    def _unpausable(self, name: str) -> dict[str, str]:
        """The default is among them only if another replica, with another default, took the pause."""
        if name not in self.workers:
            return {}
        pauses, default = self.coordinators[name].pauses, self.default(name)
        others = [version for version in self.workers[name] if version != default]
        return pauses.unpausable(others) | pauses.unpausable([default], strict=False)

    def _experiment(self, name: str) -> Experiment | None:
        """The running experiment, if all its arms can be served. Users who came only to some would bias it."""
        experiment = self.experiments.running(name)
        if not experiment or not self.obstacle(experiment):
            self._suspended.discard(name)
            return experiment
        if name not in self._suspended:
            self._suspended.add(name)
            log("experiment suspended", logging.WARNING, model=name, experiment=experiment.name)
        return None

    def _routes(self, name: str) -> ModelRoutes:
        workers = self.workers[name]
        addresses = {version: worker.address for version, worker in workers.items()}
        model_versions = {version: worker.loaded.model_version for version, worker in workers.items()}
        return ModelRoutes(
            self.default(name), addresses, model_versions, self._experiment(name), self._unpausable(name)
        )
