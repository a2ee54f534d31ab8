"""The supervisor's handle on a version that is a set."""

import itertools
from typing import Any

from silvergrace.errors import InputError
from silvergrace.serving.distributed import links
from silvergrace.serving.distributed.messages import StartPeer
from silvergrace.serving.distributed.rank_agent import place_in_set
from silvergrace.serving.distributed.rank_registry import RankRegistry
from silvergrace.serving.rpc.child import Child
from silvergrace.serving.supervisor.children import Worker, torchrun_advice

_numbers = itertools.count(1)


class ShardedWorker(Worker):
    """The head of a set, which lives only as long as all its peers."""

    def __init__(self, ranks: RankRegistry | None, *arguments: Any) -> None:
        """The `arguments` are a `Worker`'s."""
        super().__init__(*arguments)
        self._ranks, self._number = ranks, next(_numbers)

    def _release(self) -> None:
        super()._release()
        assert self._ranks is not None  # by `_check`
        self._ranks.release(self._number)

    def _check(self, manifest: dict[str, Any]) -> None:
        shard, size = place_in_set(manifest, self._path, 0), 1 if self._ranks is None else self._ranks.world.size
        if size != shard["count"]:
            raise InputError(
                f"{self._path.parent} is a set of {shard['count']} shards, and needs a rank for each, but this host "
                f"has {size}. {torchrun_advice(shard['count'], self._repository.root)}"
            )
        self._model_version = shard["model_version"]

    async def _spawn(self) -> Child:
        ranks = self._ranks
        assert ranks is not None
        await ranks.wait_for_all(restarting=self._monitor is not None)
        with links.listen(ranks.world.host) as listener:
            files, port = [self._file.fileno(), listener.fileno()], links.port_of(listener)
            arguments = {"device": self._device, "world": ranks.world, "model_version": self._model_version}
            child = await Child.start("distributed.head", files, listener=listener.fileno(), **arguments)
        ranks.start_peers(StartPeer(self._number, self._name, self._version, self._model_version, port), child.abort)
        return child
