"""The Int8 IVF search.

Unless `index.scanned` is set, a request reads on until it has met 64 eligible items for each candidate that it wants.
If the first round found under a 32nd of what it needed, it reads four times as many, because what is eligible then lies
far from the query, where centroids are a poor guide.
"""

import torch
from torch import Tensor, nn

from silvergrace.kernels.ann.int8_scan import int8_scan
from silvergrace.kernels.ann.list_choice import Probes
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.quant.int8 import Boosts, Int8
from silvergrace.kernels.select.budgets import scale_counts
from silvergrace.kernels.select.top_k import Top
from silvergrace.layers.ann.list_boosts import ListBoosts
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class InvertedLists(nn.Module):
    """The IVF index, whose list i is the rows from `starts[i]` up to `starts[i + 1]`.

    A search reads the nearest `probes` lists, and goes on until it has scored `scanned` eligible items, and
    `per_candidate` times its budget. So recall and count hold however narrow the eligibility.

    Where the items' lengths are uneven, a wide list may hold the best items although its centroid scores badly. Then
    `margins` [lists] says how far a list's best items lie beyond its centroid, for a query of length 1.
    Otherwise it is empty. `boosted` is None without boosts, and where every search reads all the lists.
    """

    centroids: Tensor
    margins: Tensor
    starts: Tensor
    probes: int
    scanned: int
    per_candidate: int
    longest: int  # the length of the longest list
    most_probed: int  # and that of the `probes` longest together
    boosted: ListBoosts | None = None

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
        """The best `budgets` [B] <= size eligible rows for `query` [B, D], whose Int8 form is `codes`."""
        least = scale_counts(budgets, self.per_candidate, self.scanned, max(items.codes.size(0), self.scanned))
        scarce, further = 32, 4  # by default, an even filter that is this scarce has all its items read anyway
        most = further * max(self.scanned, size * self.per_candidate) + self.longest
        capacity = min(max(self.most_probed, most), items.codes.size(0))
        probes = Probes(self.nearness(query, codes, boosts), self.starts, self.probes, least, capacity, scarce, further)
        hot: Tensor | None = None
        if self.boosted is not None:
            hot = self.boosted.hot
        return int8_scan(items, codes, admission, probes, budgets, size, boosts, hot)

    def nearness(self, query: Tensor, codes: Int8, boosts: Boosts | None = None) -> Tensor:
        """How near each list is to each query, [B, lists]. A search reads the lists from the highest down."""
        nearness = query @ self.centroids.t()
        if self.margins.size(0) > 0:
            lengths = torch.linalg.vector_norm(codes.codes.float(), dim=1) * codes.scales
            nearness = nearness + lengths[:, None] * self.margins
        if self.boosted is not None:
            if boosts is not None:
                nearness = nearness + self.boosted(boosts.planes)
        return nearness
