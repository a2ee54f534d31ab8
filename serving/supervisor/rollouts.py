"""The changes to versions and experiments. Each is one transaction, made once every live replica can apply it."""

import contextlib
from collections.abc import Callable

from silvergrace.errors import InputError
from silvergrace.serving.experiments import registry
from silvergrace.serving.experiments.schemas import Experiment, Proposal
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage import choices
from silvergrace.serving.storage.choices import UNLOADED, Choices
from silvergrace.serving.storage.interface import EDITS, PAUSES, STATE, Connection
from silvergrace.serving.storage.model_repository import version_order
from silvergrace.serving.storage.pause_log import paused_columns
from silvergrace.serving.supervisor.replica_status import Replica
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.versions import Key, Versions


class _Outdated(Exception):
    """The state has choices that this host has not applied."""


class _Cold(Exception):
    """A replica has joined that does not have the version yet."""


class Rollouts:
    """Loads, promotes and unloads versions, and sets experiments. Each call names the replicas that are behind."""

    def __init__(self, versions: Versions, replicas: Replicas) -> None:
        self._versions, self._replicas, self._state = versions, replicas, versions.state

    async def load(self, name: str, version: str, as_default: bool) -> list[str]:
        versions, key, switch = self._versions, (name, version), None
        if as_default and versions.repository.is_folder:
            switch = await self._state.read(STATE, lambda one: (self._state.storage.now(), Choices.read(one).switches))
        async with versions.claiming(key):
            if key in versions.warm:
                self._check_unchanged(key, must_read=not as_default)
            if not (await versions.warm_up(key, self._replicas.others)).ready and as_default:
                raise HttpError(503, f"Version {version} is restarting. Try again later.")
            if versions.repository.is_folder:
                await self._agree_on(key, switch)
            else:  # one file leaves no choice to keep
                async with versions.coordinators[name].pauses.lock:
                    if self.takes_over(key):
                        self.check_pausable(key)
                    versions.apply(versions.choices, key)
        began, default = uptime(), versions.default(name)
        status = versions.coordinators[name].clients[default].status
        settled = versions.coordinators[name].settle()
        await versions.announce()
        log(
            "routed",
            model=name,
            default=default,
            edits_held=status.edits_held,
            edits_overridden=status.edits_overridden,
        )
        await settled
        if as_default and default != version:
            raise HttpError(409, f"Version {version} is loaded, but a later call has made {default} the default.")
        return await self._replicas.behind(STATE, EDITS, began=began)

    async def unload(self, name: str, version: str) -> list[str]:
        """With its last version a model goes, but its pauses and edits stay."""
        versions = self._versions
        versions.find(name)

        def check() -> bool:
            others = versions.choices.versions(name) if versions.are_shared else versions.workers.get(name, ())
            if version not in others:
                versions.find(name, version)
            versions.check_current(name)
            if not (is_last := len(others) == 1) and version == versions.default(name):
                raise InputError(f"version {version} is the default. Set another as the default first.")
            if version in versions.experiments.versions(name) or (is_last and versions.experiments.running(name)):
                raise InputError(f"version {version} is an arm of a running experiment. Stop the experiment first.")
            return is_last

        if versions.repository.is_folder:
            await self.commit(name, lambda database: choices.forget(database, name, version, check()))
        else:
            check()
        began = uptime()
        versions.kept.discard((name, version))
        versions.apply(versions.choices)
        drained = versions.retire()
        await versions.announce()
        try:
            return await self._replicas.behind(STATE, began=began)
        finally:
            await drained

    async def put_experiment(self, model: str, name: str, proposal: Proposal) -> tuple[Experiment, list[str]]:
        def prepare(now: int) -> Experiment:
            experiment = self._versions.experiments.prepare(model, name, proposal, now)
            if problem := self._versions.obstacle(experiment):
                raise InputError(problem)
            return experiment

        return await self._save(model, name, prepare)

    async def stop_experiment(self, model: str, name: str) -> tuple[Experiment, list[str]]:
        return await self._save(model, name, lambda now: self._versions.experiments.stop(model, name, now))

    async def commit(self, name: str, change: Callable[[Connection], object], keep: Key | None = None) -> None:
        """Changes a model's choices, and applies that, with the version `keep` among those that it routes to.

        `change` runs in a thread, once the latest choices have been applied.
        """
        versions = self._versions

        def write(database: Connection) -> Choices:
            if Choices.read(database) != seen:
                raise _Outdated
            change(database)
            return Choices.read(database)

        coordinator = versions.coordinators.get(name)
        async with coordinator.pauses.lock if coordinator else contextlib.nullcontext():  # as the default may change
            while True:
                seen = versions.choices
                try:
                    return versions.apply(await self._state.commit(STATE, write), keep)
                except _Outdated:
                    await versions.read()

    def takes_over(self, key: Key) -> bool:
        """Whether the version would be the default, merely by being loaded."""
        versions, (name, version) = self._versions, key
        if name not in versions.workers:
            return True
        is_highest = version_order(version) > version_order(default := versions.default(name))
        return is_highest and versions.choices.defaults.get(name) != default

    def check_pausable(self, key: Key, strict: bool = True, columns: dict[str, bool] | None = None) -> None:
        """Refuses a version as the default if it cannot apply the pauses. The options are those of `unpausable`."""
        name, version = key
        if column := self._versions.coordinators[name].pauses.unpausable([version], strict, columns).get(version):
            raise HttpError(
                409,
                f"Version {version} has no column {column}, so the ads that pauses stop by it would serve. "
                "Publish a table that has the column, or first resume those pauses on a version that has it.",
            )

    async def _agree_on(self, key: Key, switch: tuple[int, dict[str, int]] | None) -> None:
        """Records a version as loaded, once all have it warm. Until then nothing changes, even if this host dies.

        A `switch` makes it the default, unless a later call has set one. It has the call's time and the switches then.
        """
        versions, (name, version), storage = self._versions, key, self._state.storage

        def record(database: Connection) -> None:
            if self._replicas.lacking(proposal, Replica.all_of(storage.roster())):
                raise _Cold
            last = versions.choices.switches.get(name, 0)
            switches = switch is not None and (last == switch[1].get(name, 0) or last < switch[0])
            if not switches:
                versions.check_current(name)
            if self.takes_over(key) or (switches and (versions.missing() or version != versions.default(name))):
                with storage.snapshot(PAUSES) as pauses:
                    self.check_pausable(key, columns=paused_columns(pauses, name))
            choices.remember(database, *key, switches or versions.choices.defaults.get(name) == UNLOADED)
            if switch and switches:
                choices.note_switch(database, name, switch[0])

        with self._replicas.proposing(versions.describe(key)) as proposal:
            while True:
                await self._replicas.until_warm(proposal)
                with contextlib.suppress(_Cold):
                    return await self.commit(name, record, key)

    async def _save(self, model: str, name: str, make: Callable[[int], Experiment]) -> tuple[Experiment, list[str]]:
        if not self._state.storage.is_made:  # a call that is refused does not make it
            make(0)
        await self.commit(model, lambda database: registry.save(database, make(self._state.storage.now())))
        began, experiment = uptime(), self._versions.experiments.find(model, name)
        await self._versions.announce()
        return experiment, await self._replicas.behind(STATE, began=began)

    def _check_unchanged(self, key: Key, must_read: bool) -> None:
        try:
            found = self._versions.repository.model_version(*key)
        except (HttpError, InputError):
            if must_read:
                raise
            return
        if found != self._versions.warm[key].loaded.model_version:
            raise HttpError(409, f"Version {key[1]} is loaded, and its file has changed. Give the file a new version.")
