"""The pipeline over the published segment and the fresh ones.

Each part replaces the published layer of its name, and shares its buffers.
"""

import copy

import torch
from torch import Tensor, nn

from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.quant.int8 import Boosts, Int8
from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.kernels.select.top_k import Top, top_k
from silvergrace.layers.ann.cache import EmbeddingCache
from silvergrace.layers.ann.ivf import InvertedLists
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.ranking.boost import Boost
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.live.fresh_buffers import FreshBuffers
from silvergrace.live.joined_generator import JoinedGenerator


def join(published: Pipeline, fresh: FreshBuffers, beams: list[int]) -> Pipeline:
    """A pipeline that searches `fresh` too. `beams` are the config's widths, before publishing narrowed them."""
    joined = copy.copy(published)
    parts: dict[str, nn.Module] = {
        "cache": _Cache(published.cache, fresh),
        "lists": _Lists(published.lists, fresh),
        "eligibility": _Eligibility(published.eligibility, fresh),
    }
    if published.generator is not None:
        gain = 0.0 if published.boost is None else published.boost.beam_gain
        parts["generator"] = JoinedGenerator(published.generator, fresh, beams, gain)
    if (value := published.value) is not None and fresh.values is not None:
        parts["value"] = ValueModel(value.steps, value.operands, value.constants, fresh.values)
    if (boost := published.boost) is not None and fresh.boosts is not None:
        parts["boost"] = Boost(fresh.boosts, boost.trend, boost.worth, boost.beam_gain)
    joined._modules = published._modules | parts
    return joined


class _Cache(EmbeddingCache):
    def __init__(self, cache: EmbeddingCache, fresh: FreshBuffers) -> None:
        super().__init__(cache.halves, cache.codes, cache.scales, fresh.entries, cache.basis)
        self._fresh = fresh

    def centred(self, rows: Tensor) -> Tensor:
        positions = rows - self._fresh.first
        vectors = nn.functional.embedding(positions.clamp(min=0), self._fresh.vectors)
        return torch.where(positions.unsqueeze(-1) < 0, super().centred(rows.clamp(max=self._fresh.first - 1)), vectors)

    def scores(self, rows: Tensor, queries: Tensor, vectors: Tensor | None) -> Tensor:
        if self.basis is None:
            return super().scores(rows, queries, vectors)
        positions = rows - self._fresh.first
        exact = nn.functional.embedding(positions.clamp(min=0), self._fresh.vectors) @ queries[:, :, None]
        published = super().scores(rows.clamp(max=self._fresh.first - 1), queries, None)
        return torch.where(positions < 0, published, exact[:, :, 0])

    def size(self) -> int:
        return self._fresh.first + self._fresh.size.places


class _Eligibility(Eligibility):
    def __init__(self, view: Eligibility, fresh: FreshBuffers) -> None:
        super().__init__(view.literals, view.bloom)
        self._fresh = fresh

    def groups(self, columns: Tensor, rows: Tensor) -> Tensor:
        positions, published = rows - self._fresh.first, self.bloom.columns
        groups = self._fresh.groups[columns.clamp(min=0).unsqueeze(1), positions.clamp(min=0)].masked_fill(
            positions < 0, -1
        )
        if published:
            elsewhere = (positions >= 0) | (columns >= published).unsqueeze(1)
            codes = super().groups(columns.clamp(max=published - 1), rows.masked_fill(elsewhere, -1))
            groups = torch.where(elsewhere, groups, codes)
        return groups


class _Lists(nn.Module):
    """The IVF search of the published items, merged with the scores of every eligible fresh one."""

    def __init__(self, lists: InvertedLists, fresh: FreshBuffers) -> None:
        super().__init__()
        self.published, self._fresh = lists, fresh
        self._bits = bit_values(fresh.bitmap.device)

    def forward(
        self,
        items: Int8,
        query: Tensor,
        codes: Int8,
        admission: Admission,
        budgets: Tensor,
        size: int,
        boosts: Boosts | None = None,
    ) -> Top:
        fresh = self._fresh
        found, scores = self.published(items, query, codes, admission, budgets, size, boosts), query @ fresh.vectors.T
        if boosts is not None:
            scores += boosts.table[:, fresh.first :][boosts.planes]
        scores.masked_fill_((fresh.eligible(len(query))[:, :, None] & self._bits).flatten(1) == 0, -torch.inf)
        top = top_k(torch.cat([found.scores, scores], 1), budgets, size)
        rows = found.indices.gather(1, top.indices.clamp(0, size - 1)).masked_fill(top.indices < 0, -1)
        return Top(top.scores, torch.where(top.indices < size, rows, top.indices + (fresh.first - size)))
