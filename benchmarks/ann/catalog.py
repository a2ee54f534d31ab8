"""The module that `silvergrace.load` runs, over generated vectors, and the exact answers to hold it to."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.batches import encode
from benchmarks.workloads.ads import ATTRIBUTES, as_items, generate_attributes
from benchmarks.workloads.vectors import generate_vectors
from silvergrace.config import Config, IndexConfig
from silvergrace.indexing.eligibility import compile_rules
from silvergrace.layers.retriever import Retriever
from silvergrace.publish.index.ivf import lists_of
from silvergrace.publish.index.retriever import build_retriever
from silvergrace.request.parsing import parse_request
from silvergrace.rules.parser import parse
from silvergrace.runtime.encoding.packed import PackedRequest

BANDS = 8
_CHUNK = 2**21


class Catalog(NamedTuple):
    """A built module, with its vectors and attributes by row. The extra attribute `band` follows the clusters."""

    module: Retriever  # with default settings
    vectors: Tensor
    attributes: dict[str, Tensor]

    def with_probes(self, probes: int) -> Retriever:
        """The same buffers, searched as a plain IVF: that many lists, k candidates, and no rescoring."""
        pipeline = copy.copy(self.module.pipeline)
        lists = lists_of(pipeline.lists.centroids, self.labels(), IndexConfig(probes=probes, scanned=0))
        pipeline._modules = pipeline._modules | {"lists": lists}
        pipeline.candidates_per_result, pipeline.min_candidates, pipeline.rescore = 1, 1, False
        return Retriever(self.module.codec, pipeline, None)

    def labels(self) -> Tensor:
        """Each row's list."""
        return torch.repeat_interleave(self.module.pipeline.lists.starts.diff().long())

    def probed(self, queries: Tensor, probes: int) -> list[Tensor]:
        """The rows of each query's nearest lists, as bool [N]."""
        nearness, labels = queries @ self.module.pipeline.lists.centroids.T, self.labels()
        return [near[labels] for near in nearness >= nearness.topk(probes).values[:, -1:]]

    def requests(self, queries: Tensor, filters: Sequence[str], k: int) -> list[PackedRequest]:
        asked = zip(queries.cpu().numpy(), filters, strict=True)
        return [encode(self.module.codec, parse_request({"vector": q, "filter": f, "k": k})) for q, f in asked]

    def passing(self, text: str) -> Tensor:
        """The rows that pass, as bool [N], from the columns themselves. The filter lists values; no cell is null."""
        rule, stack = parse(text), []
        tests = iter(rule.tests)
        for step in rule.postfix:
            if step == "test":
                test = next(tests)
                cells = self.attributes[test.attribute]
                stack.append(torch.stack([cells == int(value) for value in test.values]).any(0) ^ test.negated)
            elif step in ("and", "or"):
                stack.append((torch.logical_and if step == "and" else torch.logical_or)(stack.pop(), stack.pop()))
            else:
                stack.append(self.vectors.new_full(self.vectors.shape[:1], step == "true", dtype=torch.bool))
        return stack.pop()

    def exact(self, queries: Tensor, allowed: Sequence[Tensor], k: int) -> list[np.ndarray]:
        """Each query's best k rows in float32, among those `allowed` (bool [N])."""
        scores = torch.cat([queries @ part.float().T for part in self.vectors.split(_CHUNK)], 1)
        best = [row.masked_fill_(~mask, -torch.inf).topk(min(k, len(row))) for row, mask in zip(scores, allowed)]
        return [rows[values > -torch.inf].cpu().numpy() for values, rows in best]


def build_catalog(count: int, lists: int | None, device: torch.device) -> Catalog:
    """Generates a catalog from torch's seed, and indexes it with the builders that `publish` uses."""
    vectors = generate_vectors(count, device)
    attributes = generate_attributes(count, "".join(ATTRIBUTES), device)
    attributes["band"] = band_of(vectors).int().cpu().numpy()
    items, config = (
        as_items(attributes, np.full(count, -np.inf), np.full(count, np.inf)),
        Config(index=IndexConfig(lists)),
    )
    built = build_retriever(items, compile_rules(items, config), vectors, config, 0, device)
    built.module.pipeline.to(device)
    order = built.order.to(device)
    columns = {name: torch.from_numpy(cells).to(device)[order] for name, cells in attributes.items()}
    return Catalog(built.module, vectors[order], columns)


def band_of(vectors: Tensor) -> Tensor:
    """Bands of about equal size along the dimension that varies most."""
    return (torch.special.ndtr(vectors[:, 0].float() / 0.4) * BANDS).long().clamp(max=BANDS - 1)


def recall(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    shared = sum(len(np.intersect1d(one, other)) for one, other in zip(found, expected, strict=True))
    return shared / max(sum(map(len, expected)), 1)
