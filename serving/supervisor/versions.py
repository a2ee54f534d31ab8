"""Which versions are loaded and which is the default. A change is warmed, then recorded, then routed to."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Sequence

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.distributed.rank_registry import RankRegistry
from silvergrace.serving.experiments.registry import ExperimentRegistry
from silvergrace.serving.experiments.schemas import Experiment
from silvergrace.serving.frontend.router import ModelRoutes, Routes
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.model_repository import PLACE, ModelRepository, version_order
from silvergrace.serving.storage.models import check_served
from silvergrace.serving.storage.state import UNLOADED, State
from silvergrace.serving.supervisor.children import FrontEnd, Worker
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.supervisor.sharded_worker import ShardedWorker
from silvergrace.text.messages import shown


class Versions:
    """The loaded versions of every model, with their workers."""

    def __init__(
        self,
        repository: ModelRepository,
        state: State,
        experiments: ExperimentRegistry,
        front_ends: Sequence[FrontEnd],
        device: str | None,
        ranks: RankRegistry | None = None,
    ) -> None:
        self._repository, self._state, self._experiments, self._front_ends = repository, state, experiments, front_ends
        self._device, self._ranks = device, ranks
        self.coordinators: dict[str, EditCoordinator] = {}
        self.workers: dict[str, dict[str, Worker]] = {}
        self._chosen = state.defaults() if repository.is_folder else {}
        self._changing = asyncio.Lock()
        self._calls, self._last_switch = itertools.count(), dict[str, int]()  # the call that set each default

    def default(self, name: str) -> str:
        if name not in self.workers:
            raise HttpError(404, f"There is no model {shown(name)}. GET /models lists them.")
        chosen = self._chosen.get(name)
        return chosen if chosen in self.workers[name] else max(self.workers[name], key=version_order)

    def stored_default(self, name: str) -> str | None:
        return None

    async def refresh(self, name: str) -> None:
        pass

    def find(self, name: str, version: str | None = None) -> Worker:
        default = self.default(name)
        if (worker := self.workers[name].get(version or default)) is None:
            raise HttpError(404, f"Version {shown(version)} is not loaded. These are: {', '.join(self.workers[name])}.")
        return worker

    def available(self) -> dict[str, list[str]]:
        """The versions in the store that are not loaded, highest first, for each model that is served."""
        found = self._repository.versions()
        return {name: [one for one in found.get(name, []) if one not in held] for name, held in self.workers.items()}

    def obstacle(self, experiment: Experiment, unpausable: dict[str, str] | None = None) -> str | None:
        """Why some arm cannot be served. `unpausable` is its model's, where the caller has that already."""
        if unpausable is None:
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

    async def start(self) -> None:
        """Loads each model's default, the versions that were loaded by request before, and experiments' versions."""
        async with self._changing:
            found = self._repository.versions()
            for file in self._repository.strays():
                log("file skipped", logging.WARNING, file=file, reason=f"A model's file is {PLACE}.")
            if not found:
                raise InputError(f"{self._repository.root} holds no model. Put one inside it, at {PLACE}.")
            check_served(self._state, found)  # a model whose files do not load serves no ad, and keeps its pauses
            failure = None
            for name, versions in found.items():
                if self._chosen.get(name) == UNLOADED:
                    log("model skipped", logging.WARNING, model=name, reason="Its last version was unloaded.")
                elif name in self._chosen:
                    await self._load_chosen(name)
                else:
                    failure = await self._load_first(name, versions)
            if failure and not self.workers:
                raise failure
            tested = [(name, version) for name in found for version in self._experiments.versions(name)]
            for name, version in self._state.loaded() + tested:
                if name in self.workers and version in found[name]:
                    await self._try_load(name, version)
            await asyncio.gather(*(self.coordinators[name].settle() for name in self.workers))
            await self.announce()

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for workers in self.workers.values() for worker in workers.values()))

    async def load(self, name: str, version: str, as_default: bool) -> None:
        call = next(self._calls) if as_default else None
        if loaded := self.workers.get(name, {}).get(version):  # a rollback does not wait for another's load
            self._check_unchanged(name, version, must_read=not as_default)
            if as_default and not loaded.ready:
                raise HttpError(503, f"Version {version} is restarting. Try again later.")
            await self._adopt(name, version, loaded, call)
            await self._route(name, version, call)
            return
        async with self._changing:
            worker = self.workers.get(name, {}).get(version) or await self._start_worker(name, version)
            await self._adopt(name, version, worker, call)
            await self._route(name, version, call)

    async def unload(self, name: str, version: str) -> None:
        async with contextlib.AsyncExitStack() as draining, self._changing:  # the drain holds up no other change
            self.find(name, version)
            async with self.coordinators[name].pauses.lock:  # as the default may go
                worker = self._remove(name, version)
            draining.push_async_callback(worker.stop, limits.PATIENCE_SECONDS)
            await worker.stop_restarting()
            await self.announce()
            self.coordinators[name].remove_worker(version)
        log("unloaded", model=name, version=version)

    def _remove(self, name: str, version: str) -> Worker:
        """Takes a version from among the loaded ones. With its last, the model goes, but its pauses and edits stay."""
        is_last = len(self.workers[name]) == 1
        if version == self.default(name) and not is_last:
            raise InputError(f"version {version} is the default. Set another as the default first.")
        if version in self._experiments.versions(name) or (is_last and self._experiments.running(name)):
            raise InputError(f"version {version} is an arm of a running experiment. Stop the experiment first.")
        if self._repository.is_folder:
            self._state.forget(name, version, is_last)
        if not is_last:
            return self.workers[name].pop(version)
        self._chosen[name] = UNLOADED
        return self.workers.pop(name)[version]

    def _check_unchanged(self, name: str, version: str, must_read: bool) -> None:
        try:
            found = self._repository.model_version(name, version)
        except (HttpError, InputError):
            if must_read:
                raise
            return
        if found != self.find(name, version).loaded.model_version:
            raise HttpError(409, f"Version {version} is loaded, and its file has changed. Give the file a new version.")

    async def _adopt(self, name: str, version: str, worker: Worker, call: int | None, starting: bool = False) -> None:
        """Puts a worker that is warm among the loaded ones, or else stops it. `call` is as for `_choose`."""
        coordinator, was_loaded = self.coordinators[name], version in self.workers.get(name, ())
        try:
            async with coordinator.pauses.lock:
                if was_loaded:
                    self.find(name, version)  # which may have been unloaded meanwhile
                takes_over = self._takes_over(name, version, call)
                if takes_over and (column := coordinator.pauses.unpausable([version], not starting).get(version)):
                    raise HttpError(
                        409,
                        f"Version {version} has no column {column}, so the ads that pauses stop by it would serve. "
                        "Publish a table that has the column, or first resume those pauses on a version that has it.",
                    )
                if not starting:
                    self._choose(name, version, call)
                self.workers.setdefault(name, {})[version] = worker
        except BaseException:
            if not was_loaded:  # left loaded, it could be the default as the highest
                await worker.stop()
                coordinator.remove_worker(version)
            raise

    def _takes_over(self, name: str, version: str, call: int | None) -> bool:
        if name not in self.workers:
            return True
        is_highest = version_order(version) > version_order(default := self.default(name))
        return version != default and (call is not None or (is_highest and self._chosen.get(name) != default))

    def _choose(self, name: str, version: str, call: int | None) -> None:
        """Records the version as loaded. With `call` it becomes the default, unless a later call has set one."""
        switches = call is not None and call > self._last_switch.get(name, -1)
        returns = self._chosen.get(name) == UNLOADED
        if self._repository.is_folder:  # one file leaves no choice to keep
            self._state.remember(name, version, switches or returns)
        if returns:
            self._chosen[name] = version
        if switches and call is not None:
            self._chosen[name], self._last_switch[name] = version, call

    async def _route(self, name: str, version: str, call: int | None) -> None:
        default = self.default(name)
        await self.announce()
        status = self.coordinators[name].clients[self.default(name)].status
        held, overridden = status.edits_held, status.edits_overridden
        log("routed", model=name, default=self.default(name), edits_held=held, edits_overridden=overridden)
        await self.coordinators[name].settle()
        if call is not None and default != version:
            raise HttpError(409, f"Version {version} is loaded, but a later call has made {default} the default.")

    async def _start_worker(self, name: str, version: str) -> Worker:
        coordinator = self.coordinators.setdefault(name, EditCoordinator(self._state, name, self))
        arguments = self._repository, name, version, self._device, coordinator, lambda: self._restarted(name)
        is_set = self._repository.is_set(name, version)
        worker = ShardedWorker(self._ranks, *arguments) if is_set else Worker(*arguments)
        await worker.start()
        return worker

    async def _restarted(self, name: str) -> None:
        await self.announce()
        if name in self.workers:
            await self.coordinators[name].settle()

    async def _try_load(self, name: str, version: str) -> Exception | None:
        try:
            if version not in self.workers.get(name, ()):
                await self._adopt(name, version, await self._start_worker(name, version), None, starting=True)
        except (HttpError, InputError) as error:
            log("load failed", logging.ERROR, model=name, version=version, reason=str(error))
            return error
        return None

    async def _load_first(self, name: str, versions: list[str]) -> Exception | None:
        """Loads the first of the versions that loads, or returns the last one's error."""
        for version in versions:
            if (error := await self._try_load(name, version)) is None:
                return None
            if self._lacks_rank(error):  # which is no reason to serve an older version
                raise error
        log("model skipped", logging.ERROR, model=name, reason="None of its files loads.")
        return error

    async def _load_chosen(self, name: str) -> None:
        """Loads the recorded default, or fails the start: the highest may be the one that was rolled back."""
        if error := await self._try_load(name, version := self._chosen[name]):
            if self._lacks_rank(error):
                raise error
            raise InputError(
                f"{error} It was set as the default of {name}, so no other stands in. Restore it, or copy the version "
                f"that should serve to {name}/{version}.pt."
            )

    def _lacks_rank(self, error: Exception) -> bool:
        return self._ranks is not None and isinstance(error, HttpError) and error.status == 503

    def _unpausable(self, name: str) -> dict[str, str]:
        others = [version for version in self.workers.get(name, ()) if version != self.default(name)]
        return self.coordinators[name].pauses.unpausable(others) if others else {}

    def _experiment(self, name: str, unpausable: dict[str, str] | None = None) -> Experiment | None:
        """The running experiment, if all its arms can be served. Users who came only to some would bias it."""
        experiment = self._experiments.running(name)
        if experiment and self.obstacle(experiment, unpausable):
            log("experiment suspended", logging.WARNING, model=name, experiment=experiment.name)
            return None
        return experiment

    def _routes(self, name: str) -> ModelRoutes:
        workers, unpausable = self.workers[name], self._unpausable(name)
        addresses = {version: workers[version].address for version in sorted(workers, key=version_order)}
        model_versions = {version: worker.loaded.model_version for version, worker in workers.items()}
        experiment = self._experiment(name, unpausable)
        return ModelRoutes(self.default(name), addresses, model_versions, experiment, unpausable)

    async def announce(self) -> None:
        """Sends the present versions and experiments to every front end, and returns once all follow them."""
        routes = Routes({name: self._routes(name) for name in self.workers})
        await asyncio.gather(*(front_end.follow(routes) for front_end in self._front_ends))
