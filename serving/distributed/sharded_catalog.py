"""What each command does to the catalog of a set: it goes to the ranks that it concerns, and their results merge."""

from typing import Any

import msgspec
import numpy as np

from silvergrace.artifact.shards import shard_of
from silvergrace.explain.ranking import Place, capped, placed
from silvergrace.layers.codec.plan import wanted_cap
from silvergrace.live.engine import LiveEngine
from silvergrace.live.number_edits import Numbers
from silvergrace.request.parsing import Request, parse_request
from silvergrace.request.response import SOURCE_NAMES, Response
from silvergrace.runtime.engine import mode_of
from silvergrace.runtime.index import Prepared
from silvergrace.runtime.warmup import warming_batches
from silvergrace.serving import limits
from silvergrace.serving.distributed.shard_client import ShardClient
from silvergrace.serving.distributed.shard_worker import Examine, ListNames, Search, Titles
from silvergrace.serving.rpc.channel import Failure, unwrap
from silvergrace.serving.worker import commands
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.local_catalog import preview
from silvergrace.sharding.columns import SetColumns
from silvergrace.sharding.merging import MergedHits, ShardHits, in_order, merge, within_cap


class ShardedCatalog:
    """The catalog of a whole set, as its head sees it. Only `merge` may be called on the event loop."""

    columns: SetColumns

    def __init__(self, shards: ShardClient, engine: LiveEngine) -> None:
        """`engine` is the head's own shard."""
        self._shards, self._engine, self.attributes = shards, engine, KnownAttributes(engine.module.codec)
        self._gather_names()

    def execute(self, command: commands.ThreadedCommand[Any]) -> Any:
        shards = self._shards
        match command:
            case commands.LookUp(ids):
                homes = [ranks[0] for ranks in self._homes(ids)]
                shares = [[id for id, home in zip(ids, homes) if home == rank] for rank in range(shards.size)]
                found = [iter(rows) for rows in shards.scatter([commands.LookUp(share) for share in shares])]
                return [next(found[home]) for home in homes]
            case commands.Find(item_id):
                return shards.broadcast(command)[self._homes([item_id])[0][0]]
            case commands.Stage(changes):
                stages = [commands.Stage([]) for _ in range(shards.size)]
                for change, ranks in zip(changes, self._homes([change.item_id for change in changes])):
                    for rank in ranks:
                        stages[rank].changes.append(change)
                shards.scatter(stages)
            case commands.StageNumbers(_, times):
                parts = [Numbers() for _ in range(shards.size)]
                for name, edits in command.numbers().items():
                    places = self._homes(edits.id_list())
                    for rank, part in enumerate(parts):
                        if (is_home := np.array([rank in ranks for ranks in places])).any():
                            part[name] = edits.where(is_home)
                shards.scatter([commands.StageNumbers.of(part, times) for part in parts])
            case commands.Commit():
                shards.broadcast(command)
                self._gather_names()
            case commands.Warm():
                shards.broadcast(command)
                request = parse_request(next(warming_batches(self._engine))[0])
                for size in (1, limits.BATCH):  # the collectives, which connect at first use
                    shards.broadcast(Search([request] * size))
            case commands.Preview(request):
                return preview(request, self._answer, self._titles)
            case commands.Explain(request, item_id):
                return msgspec.json.encode(self._explain(request, item_id))
            case _:
                return command.merge(shards.broadcast(command))

    def merge(self, prepared: Prepared, parts: list[ShardHits | Failure]) -> MergedHits:
        """The set's best items for a request, from each shard's. It raises if any rank failed on the request."""
        return merge([unwrap(part) for part in parts], prepared.request.k, self._cap(prepared.request)[0])

    def _answer(self, request: Request) -> Response:
        prepared, version = self.columns.prepare(request), self._engine.manifest["shard"]["model_version"]
        merged = self.merge(prepared, [parts[0] for parts in self._shards.broadcast(Search([request]))])
        sources, fields = SOURCE_NAMES[merged.sources], merged.listed_fields()
        return Response(merged.names(), merged.scores, sources, mode_of(prepared), version, fields)

    def _titles(self, ids: list[str]) -> list[str]:
        return ["".join(titles) for titles in zip(*self._shards.broadcast(Titles(ids)))]

    def _explain(self, request: Request, item_id: str) -> dict[str, Any]:
        """Has the item's shard explain it. If it is a candidate there, its place is that among all the candidates."""
        self.columns.prepare(request)
        examined = self._shards.broadcast(Examine(request, item_id))
        local = msgspec.json.decode(examined[self._homes([item_id])[0][0]][1])
        if local["reason"] not in ("returned", "ranked_out"):
            return local
        parts = {"parts": local["parts"]} if "parts" in local else {}
        merged, groups = in_order([part for part, _ in examined])
        at, (most, name) = merged.names().index(item_id), self._cap(request)
        score, kept = float(merged.scores[at]), within_cap(groups, len(merged.scores), most).tolist()
        if groups is not None and at not in kept:
            return capped(most, name, str(groups[at]), score, local["source"]) | parts
        place = Place(kept.index(at) + 1, len(kept), float(merged.scores[kept[: request.k][-1]]))
        return placed(place, score, local["source"], request.k) | parts

    def _homes(self, ids: list[str]) -> list[list[int]]:
        """The ranks of each item. Format 1 hashed an id with the spaces around it, so there the shards are asked."""
        homes = [[shard_of(item_id, self._shards.size)] for item_id in ids]
        if self._engine.manifest["format_version"] > 1:
            return homes
        found = zip(*self._shards.broadcast(commands.LookUp(ids)))
        held = [[rank for rank, row in enumerate(rows) if row.indexed is not None] for rows in found]
        return [ranks or home for ranks, home in zip(held, homes)]

    def _cap(self, request: Request) -> tuple[int, str]:
        return wanted_cap(request.cap, request.k)

    def _gather_names(self) -> None:
        columns, in_rules = zip(*self._shards.broadcast(ListNames()))
        self.columns = SetColumns(self._engine, columns)
        self.attributes.take(set().union(*in_rules))
