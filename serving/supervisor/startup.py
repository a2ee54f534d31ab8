"""Which versions a host loads at its start: each model's default, those loaded before, and experiments' versions."""

import asyncio
import logging

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.storage.choices import UNLOADED, remember
from silvergrace.serving.storage.interface import Connection
from silvergrace.serving.storage.model_repository import PLACE
from silvergrace.serving.storage.models import check_served, note_served
from silvergrace.serving.storage.neighbours import check_copied, neighbours
from silvergrace.serving.supervisor.replicas import Replicas
from silvergrace.serving.supervisor.rollouts import Rollouts
from silvergrace.serving.supervisor.versions import Key, Versions
from silvergrace.serving.worker import commands


class Startup:
    """Loads a host's first versions. It has not joined its replicas yet, so no change waits for that."""

    def __init__(self, versions: Versions, replicas: Replicas) -> None:
        self._versions, self._replicas, self._rollouts = versions, replicas, Rollouts(versions, replicas)
        self._failures: dict[Key, Exception] = {}

    async def run(self) -> None:
        versions, repository = self._versions, self._versions.repository
        found = repository.versions()
        for file in repository.strays():
            log("file skipped", logging.WARNING, file=file, reason=f"A model's file is {PLACE}.")
        if not found:
            raise InputError(f"{repository.root} holds no model. Put one inside it, at {PLACE}.")
        # A model whose files do not load serves no ad, and keeps its pauses.
        await asyncio.to_thread(check_served, versions.state, found)
        if versions.state.storage.is_shared:
            await asyncio.to_thread(check_copied, versions.state, repository)
        await asyncio.gather(versions.read(), self._replicas.survey())
        failure = None
        for name, files in found.items():
            chosen = versions.choices.defaults.get(name) if repository.is_folder else None
            if chosen == UNLOADED:
                log("model skipped", logging.WARNING, model=name, reason="Its last version was unloaded.")
                continue
            if not chosen and not (versions.are_shared and self._replicas.live and versions.choices.versions(name)):
                failure = await self._load_first(name, files)
            if default := versions.choices.default(name) if versions.are_shared else chosen:
                await self._load_default(name, default)
        if failure and not versions.workers:
            raise failure
        tested = [(name, version) for name in found for version in versions.experiments.versions(name)]
        for name, version in sorted(loaded := versions.choices.loaded) + tested:
            if name in versions.workers and version in found[name]:
                await self._try_load((name, version), is_own_choice=(name, version) not in loaded)
        for name in list(versions.workers):
            await asyncio.to_thread(note_served, versions.state, name)
        await asyncio.gather(*(versions.coordinators[name].settle() for name in versions.workers))
        await versions.announce()

    async def _try_load(self, key: Key, is_own_choice: bool = False) -> Exception | None:
        versions, name = self._versions, key[0]
        seen = versions.choices

        def record(database: Connection) -> None:
            if versions.choices.versions(name) == seen.versions(name):  # or else another replica has chosen first
                remember(database, *key)

        try:
            async with versions.claiming(key):
                await versions.warm_up(key, self._replicas.others)
                if not versions.state.storage.is_made:
                    await self._check_neighbours(key)
                if self._rollouts.takes_over(key):
                    self._rollouts.check_pausable(key, strict=False)
                if versions.are_shared and is_own_choice:
                    await self._rollouts.commit(name, record)
                versions.apply(versions.choices, key)
        except (HttpError, InputError) as error:
            log("load failed", logging.ERROR, model=name, version=key[1], reason=str(error))
            return self._failures.setdefault(key, error)
        return None

    async def _check_neighbours(self, key: Key) -> None:
        """Refuses a single file beside a state whose own file is gone, or which has changed some of these items."""
        served, client = self._versions.repository.root, self._versions.coordinators[key[0]].clients[key[1]]
        for one in await asyncio.to_thread(list, neighbours(served)):
            if not one.file.exists() or (await client.call(commands.Cover(one.names))).items:
                raise one.refusal(served)

    async def _load_first(self, name: str, files: list[str]) -> Exception | None:
        """Loads the first of the versions that loads, or returns the last one's error."""
        for version in files:
            if (error := await self._try_load((name, version), is_own_choice=True)) is None:
                return None
            if self._is_passing(error):  # which is no reason to serve an older version
                raise error
        log("model skipped", logging.ERROR, model=name, reason="None of its files loads.")
        return error

    async def _load_default(self, name: str, version: str) -> None:
        """Loads the recorded default, or fails the start: the highest may be the one that was rolled back."""
        if error := self._failures.get((name, version)) or await self._try_load((name, version)):
            if self._is_passing(error):
                raise error
            raise InputError(
                f"{error} It was set as the default of {name}, so no other stands in. Restore it, or copy the version "
                f"that should serve to {name}/{version}.pt."
            )

    def _is_passing(self, error: Exception) -> bool:
        """Whether it is a rank or the database that is missing, and not the file that is bad."""
        has_others = self._versions.ranks is not None or self._versions.state.storage.is_shared
        return has_others and isinstance(error, HttpError) and error.status == 503
