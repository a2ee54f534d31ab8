"""A batch's histories, whose items lie on all shards, and the pipeline that reads them from fixed buffers.

The collectives fill the buffers before a pass, so they stay outside its CUDA graph.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.quant.int8 import dot_reference
from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.trace import Trace
from silvergrace.runtime.executor import Executor
from silvergrace.sharding.group import Group

_ELSEWHERE = 2**31 - 1  # the row of another shard's item, which is that of no candidate


class Histories:
    """The histories of up to `requests` requests, end to end. The last place stays empty, for the padding's -1."""

    def __init__(self, requests: int, longest: int, width: int, device: torch.device) -> None:
        self._longest = longest
        self.rows = torch.full([requests * longest + 1], -1, dtype=torch.int32, device=device)
        # A vector's bits, and then its entry. One rank gives each place and the others zeros, so their sum is exact.
        self.table = self.rows.new_zeros(len(self.rows), width + 1)

    def gather(self, rows: Sequence[np.ndarray], executor: Executor, group: Group) -> list[np.ndarray]:
        """Fills the buffers, and returns each history's places. `rows` has this shard's row for each id, or -1."""
        longest = min(self._longest, max(map(len, rows)))
        if not longest:
            return [np.empty(0, np.int32)] * len(rows)
        known = np.full((len(rows), longest), -1, np.int32)
        for newest, local in zip(known, rows):
            found = np.flatnonzero(local >= 0)[-longest:]
            newest[: len(found)] = found
        known = np.sort(np.concatenate(group.gather(known), 1), 1)[:, -longest:]
        kept = [local[newest[newest >= 0]] for newest, local in zip(known, rows)]
        if len(together := np.concatenate(kept)):
            with executor.running():
                self._fill(torch.from_numpy(together), executor.pipeline, group)
        return np.split(np.arange(len(together), dtype=np.int32), np.cumsum(list(map(len, kept)))[:-1])

    def _fill(self, rows: Tensor, pipeline: Pipeline, group: Group) -> None:
        rows = (rows.pin_memory() if self.rows.is_cuda else rows).to(self.rows.device, non_blocking=True)
        table, elsewhere, cache = self.table[: len(rows)], rows < 0, pipeline.cache
        table[:, :-1] = cache(rows).view(torch.int32)
        if pipeline.ranker is not None:
            table[:, -1] = cache.entries[rows]
        group.add_up(table.masked_fill_(elsewhere[:, None], 0))
        self.rows[: len(rows)] = rows.masked_fill(elsewhere, _ELSEWHERE)


class ShardPipeline(Pipeline):
    """A pipeline with another's layers, for a batch whose `history` holds places in `histories`, and not rows."""

    def __init__(self, pipeline: Pipeline, histories: Histories) -> None:
        self.__dict__.update(pipeline.__dict__)
        self._histories = histories

    def forward(self, batch: Batch, stages: Stages) -> Found:
        trace = self.trace(batch, stages)
        return self.with_matches(self.results(trace, stages), trace, stages)

    def with_matches(self, found: Found, trace: Trace, stages: Stages) -> Found:
        """Adds what a merge needs to break ties, so that unranked, decoded scores become [B, any, 2].

        The items of a Semantic ID tie, and go by their Int8 score with the upserted ones last.
        """
        if stages.rank or not stages.decode:
            return found
        items, queries = self.cache.int8(), self.cache.quantize(trace.user.encoding.query)
        matches = dot_reference(items, found.rows.clamp(max=len(items.codes) - 1), queries)  # shards share a basis
        matches = matches.masked_fill(found.rows >= len(items.codes), -torch.inf)
        return found._replace(scores=torch.stack([found.scores, matches], 2))

    def _places(self, batch: Batch) -> Tensor:
        return batch.history.clamp(max=len(self._histories.rows) - 1)  # a request that only warms has rows there

    def _history(self, batch: Batch) -> Tensor:
        return self._histories.table[:, :-1][self._places(batch)].view(torch.float32)

    def _describe_history(self, batch: Batch, vectors: Tensor) -> Cached:
        places = self._places(batch)
        return Cached(self._histories.rows[places], vectors, self._histories.table[:, -1][places])
