"""The supervisor's handle on a version that is a set: its head, which lives only as long as all its peers."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from silvergrace.errors import InputError
from silvergrace.serving.child import Child
from silvergrace.serving.processes import Worker
from silvergrace.serving.ranks.crew import Crew


def place_in_set(manifest: dict[str, Any], path: Path, rank: int) -> dict[str, Any]:
    if (shard := manifest.get("shard")) is None or shard["index"] != rank:
        raise InputError(f"{path} was not published as shard {rank} of a set. Copy the whole set again.")
    return shard


class SetWorker(Worker):
    _crew: Crew

    def __init__(self, crew: Crew | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offered = crew

    async def start(self) -> None:
        try:
            await super().start()
        except BaseException:
            self._release()
            raise

    async def stop(self, patience: float = 0) -> None:
        try:
            await super().stop(patience)
        finally:
            self._release()

    def _release(self) -> None:
        if self._offered is not None:
            self._offered.release(self._name, self._version)

    def _check(self, manifest: dict[str, Any]) -> None:
        shard, crew = place_in_set(manifest, self._path, 0), self._offered
        if crew is None or crew.world.size != shard["count"]:
            ranks = "was not started by torchrun" if crew is None else f"has WORLD_SIZE {crew.world.size}"
            raise InputError(
                f"{self._path.parent} is a set of {shard['count']} shards, and needs a rank for each, but this host "
                f"{ranks}. Run: torchrun --nproc-per-node {shard['count']} -m silvergrace serve "
                f"{shlex.quote(str(self._store.root))}"
            )
        self._crew, self._model_version = crew, shard["model_version"]

    async def _spawn(self, files: Sequence[int], **arguments: Any) -> Child:
        await self._crew.muster(restarting=self._keeper is not None)
        world = self._crew.world
        with world.listen() as listener:
            files = [*files, listener.fileno()]
            child = await Child.start("ranks.head", self._scratch, files, world=world, listener=files[-1], **arguments)
            self._crew.start(self._name, self._version, self._model_version, listener.getsockname()[1], child.abort)
        return child
