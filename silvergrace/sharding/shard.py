"""The engine of one shard. Every rank is given the same requests in the same order, and each answers for its items."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import cast

import torch

from silvergrace.explain.reasons import explain_prepared
from silvergrace.explain.wording import Explanation
from silvergrace.layers.codec.plan import wanted_cap
from silvergrace.layers.pipeline import Pipeline
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import Request
from silvergrace.rules.kinds import has_spellings, normal_form
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.fields import read_fields
from silvergrace.runtime.index import SEVERAL, Prepared
from silvergrace.runtime.running import Hits
from silvergrace.sharding.group import Group
from silvergrace.sharding.histories import Histories, ShardPipeline
from silvergrace.sharding.merging import ShardHits

Outcome = Callable[[], ShardHits] | Exception  # the first waits for the device


class Shard(LiveEngine):
    """A shard's engine. `search` and `examine` are collective. Their thread commits no edit meanwhile."""

    group: Group  # which takes every rank to make, and so comes after the load

    def __init__(self, path: str | os.PathLike[str], device: torch.device, most: int) -> None:
        """A search has at `most` so many requests."""
        self._most = most
        super().__init__(path, device)

    def executor_for(self, pipeline: Pipeline) -> Executor:
        return super().executor_for(ShardPipeline(pipeline, self._histories))

    def search(self, requests: Sequence[Request]) -> list[Outcome]:
        """Launches a batch, in which a bad request fails alone. If this raises, the ranks are out of step."""
        prepared = self._prepare_together(requests)
        outcomes: dict[int, Outcome] = {at: one for at, one in enumerate(prepared) if isinstance(one, Exception)}
        sound = {at: one for at, one in enumerate(prepared) if not isinstance(one, Exception)}
        for ranked in (True, False):  # apart, as only a pass with no ranked request gives matches
            if chosen := {at: one for at, one in sound.items() if bool(one.encoded.rank) == ranked}:
                outcomes.update(zip(chosen, self._launch(list(chosen.values()))))
        return [outcomes[at] for at in range(len(requests))]

    def examine(self, request: Request, item_id: str | None) -> tuple[ShardHits, Explanation | None] | Exception:
        """All of the request's candidates here, and for an item of this shard what this shard alone would explain."""
        (prepared,) = self._prepare_together([dataclasses.replace(request, fields=None)])
        if isinstance(prepared, Exception):
            return prepared
        try:
            with self.lock, self.snapshot.executor.running():
                trace, stages = self.snapshot.trace(prepared)
                pipeline = cast(ShardPipeline, self.snapshot.executor.pipeline)
                found = pipeline.with_matches(trace.candidates, trace, stages)
                rows, scores, sources = (field[0][found.rows[0] >= 0].cpu().numpy() for field in found)
            part = _shard_hits(prepared, Hits(rows, scores, sources, None))
            return part, None if item_id is None else explain_prepared(self, prepared, item_id)
        except Exception as error:
            return error

    @functools.cached_property
    def _histories(self) -> Histories:
        return Histories(self._most, self.module.codec.max_history, self.module.codec.width, self.device)

    def _prepare_together(self, requests: Sequence[Request]) -> list[Prepared | Exception]:
        rows = [self.snapshot.history_rows(request.history) for request in requests]
        histories = self._histories.gather(rows, self.snapshot.executor, self.group)
        prepared: list[Prepared | Exception] = []
        for request, places in zip(requests, histories):
            try:
                one = self.prepare_parsed(request, lenient=True)
                prepared.append(Prepared(one.request, one.snapshot, one.encoded.replace(history=places)))
            except Exception as error:
                prepared.append(error)
        return prepared

    def _launch(self, requests: list[Prepared]) -> list[Outcome]:
        try:
            pending = self.submit(requests)
        except Exception as error:
            if self.device.type == "cuda":
                torch.cuda.default_stream(self.device).synchronize()  # raises if only a new process can use the GPU
            return [error] if len(requests) == 1 else [self._launch([one])[0] for one in requests]
        wait = functools.cache(pending.running.wait)

        def part(at: int) -> ShardHits:
            return _shard_hits(pending.requests[at], wait()[at])

        return [functools.partial(part, at) for at in range(len(requests))]


def _shard_hits(prepared: Prepared, hits: Hits) -> ShardHits:
    request, snapshot, encoded = prepared.request, prepared.snapshot, prepared.encoded
    scores, matches = hits.scores.T if hits.scores.ndim == 2 else (hits.scores, None)
    groups = None
    if encoded.cap:  # as text, since each shard numbers a column's values in its own way
        _, name = wanted_cap(request.cap, request.k)
        groups = snapshot.read(hits.rows, lambda segment, positions: segment.read_column(name, positions))
        if has_spellings(kind := snapshot.segments[0].filters.tables.kinds.get(name, "")):
            groups = [group if group is None or group == SEVERAL else normal_form(group, kind) for group in groups]
    return ShardHits(
        scores.tobytes(),
        hits.sources.tobytes(),
        snapshot.read_ids(hits.rows) if hits.slots is None else hits.slots.tobytes(),
        matches.tobytes() if matches is not None and encoded.decode else None,
        groups,
        read_fields(snapshot, encoded, hits),
    )
