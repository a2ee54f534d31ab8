"""The embedding cache: every item's vector, computed once at publish."""

from typing import NamedTuple

from torch import Tensor, nn

from silvergrace.kernels.ann.cached_vectors import cached_vectors
from silvergrace.kernels.quant.int8 import Int8, quantize
from silvergrace.layers.ann.basis import Basis
from silvergrace.layers.dataclass_layer import dataclass_layer


class Cached(NamedTuple):
    """Items [...] as the ranker reads them. Where a row is -1, the rest means nothing."""

    rows: Tensor
    vectors: Tensor  # float32 [..., D]
    entries: Tensor  # int32


@dataclass_layer
class EmbeddingCache(nn.Module):
    """Every item's vector. Row i is `halves[i] * scales[i]`, and more coarsely `codes[i] * scales[i]`.

    Sharing the Int8 scale keeps vectors of any length within the range of float16.
    The rows after the catalog's are former items. Only histories read those, so they have no `codes`.
    """

    halves: Tensor
    codes: Tensor
    scales: Tensor
    entries: Tensor  # each row's, in the tables that were learned from events; empty in a catalog of vectors alone
    basis: Basis | None  # halves and codes hold its `items`, so Int8 scores and `scores` lack the query's `offset`

    def forward(self, rows: Tensor) -> Tensor:
        """The rows' vectors, float32 [..., D]. Padding gets the vector of row 0."""
        vectors = self.centred(rows)
        if self.basis is not None:
            vectors = vectors + self.basis.centre
        return vectors

    def centred(self, rows: Tensor) -> Tensor:
        """As `forward`, less the centre."""
        vectors = cached_vectors(self.halves, self.scales, rows)
        if self.basis is not None:
            vectors = self.basis.centred(vectors)
        return vectors

    def scores(self, rows: Tensor, queries: Tensor, vectors: Tensor | None) -> Tensor:
        """The scores [B, C] of each query [B, D] with its rows. `vectors` are what `forward` gave, if it ran."""
        if self.basis is not None:  # it is less work to turn one query than all its rows
            vectors, queries = cached_vectors(self.halves, self.scales, rows), self.basis.queries(queries)
        elif vectors is None:
            vectors = self.centred(rows)
        return (vectors @ queries[:, :, None])[:, :, 0]

    def offset(self, queries: Tensor) -> Tensor | None:
        """The score [B] of each query [B, D] with the centre, if there is one."""
        offset: Tensor | None = None
        if self.basis is not None:
            offset = (queries * self.basis.centre).sum(1)
        return offset

    def quantize(self, queries: Tensor) -> Int8:
        """Queries [B, D], in the form that is scored against `int8`."""
        if self.basis is not None:
            queries = self.basis.queries(queries)
        return quantize(queries)

    def describe(self, rows: Tensor, vectors: Tensor) -> Cached:
        """The rows as the ranker reads them. `vectors` are those that `forward` gave for them."""
        return Cached(rows, vectors, self.entries[rows])

    def size(self) -> int:
        """The number of items, without the former ones."""
        return self.codes.size(0)

    def int8(self) -> Int8:
        codes, scales = self.codes, self.scales
        return Int8(codes, scales if scales.size(0) == codes.size(0) else scales[: codes.size(0)])
