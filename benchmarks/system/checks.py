"""Holds the published model to plain computations over the generated ads, which share none of its indexes."""

import statistics
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from benchmarks.report import Rows, require
from benchmarks.system.catalog import Catalog
from benchmarks.workloads.ads import Request
from silvergrace import Model, artifact
from silvergrace.layers.ann.cache import Cached
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.towers.encoder import Encoding
from silvergrace.rules.parser import parse

_CHUNK = 2**20


class Weights:
    """The seed's layers, run on the ads' own content."""

    def __init__(self, catalog: Catalog, seed: Path) -> None:
        module = cast(Retriever, artifact.read(seed)[1]).to(catalog.embedding.device)
        assert module.item_encoder is not None
        assert module.pipeline.encoder is not None
        assert module.pipeline.ranker is not None
        assert module.item_encoder.tower is not None
        self.tower = module.item_encoder.tower
        self.encoder, self.ranker = module.pipeline.encoder, module.pipeline.ranker
        self.catalog = catalog

    def vectors(self, ads: Tensor) -> Tensor:
        """The item tower's vectors [..., D] of the ads [...], none of which has an id embedding."""
        flat = ads.flatten()
        made = self.tower(torch.full_like(flat, -1), self.catalog.embedding[flat].float(), self.catalog.ads.sids[flat])
        return made.unflatten(0, ads.shape)

    def describe(self, ads: Tensor) -> Cached:
        return Cached(ads, self.vectors(ads), torch.zeros_like(ads, dtype=torch.int32))

    def all_vectors(self) -> Tensor:
        everyone = torch.arange(len(self.catalog.embedding), device=self.catalog.embedding.device)
        return torch.cat([self.vectors(ads) for ads in everyone.split(_CHUNK)])

    def encode(self, history: Tensor) -> tuple[Tensor, Encoding]:
        """Full histories [B, T] -> their vectors, and the users, who have no features."""
        read, lengths = self.vectors(history), torch.full_like(history[:, 0], history.size(1))
        return read, self.encoder(read, lengths, torch.full_like(history[:, :1], -1))


def eligible_ads(catalog: Catalog, request: Request) -> Tensor:
    """The eligible ads, as bool [N], clause by clause from the generator's own arrays."""
    ads, user, device = catalog.ads, request["user"], catalog.embedding.device
    low, high = ads.rules.ages.T
    true = (low == 0) | ((low <= int(user["age"][0])) & (int(user["age"][0]) <= high))
    for clause in ads.rules.clauses:
        held = clause.values.new_tensor([int(value.removeprefix("v")) for value in user.get(clause.attribute, [])])
        hit = torch.zeros_like(true)
        hit[clause.rules.repeat_interleave(clause.lengths)[torch.isin(clause.values, held)]] = True
        true[clause.rules] &= (hit[clause.rules] ^ clause.negated) & (clause.attribute in user)

    kept = (ads.start <= request["time"]) & (request["time"] < ads.end)
    for test in parse(request["filter"]).tests:  # the standard filter joins its tests by AND
        cells = ads.attributes[test.attribute]
        kept &= np.logical_or.reduce([cells == int(value) for value in test.values]) ^ test.negated
    kept[np.array(request["exclude"], int)] = False
    return true[torch.from_numpy(ads.rule_of).to(device)] & torch.from_numpy(kept).to(device)


def check_answers(model: Model, weights: Weights, requests: list[Request]) -> Rows:
    catalog = weights.catalog
    device, count = catalog.embedding.device, len(catalog.embedding)
    allowed = [eligible_ads(catalog, request) for request in requests]
    totals = [int(mask.sum()) for mask in allowed]

    def answers(**fields: Any) -> tuple[list[Tensor], list[Tensor]]:
        asked = [request | fields for request in requests]
        responses = model.retrieve(asked)
        found = [torch.tensor([int(ad) for ad in one.ids], dtype=torch.int64, device=device) for one in responses]
        require(all(mask[ads].all() for mask, ads in zip(allowed, found)), f"every ad returned is eligible in {fields}")
        full = [len(ads.unique()) == min(one["k"], total) for ads, one, total in zip(found, asked, totals)]
        require(all(full), "every request gets min(k, eligible) ads")
        return found, [torch.tensor(one.scores, device=device) for one in responses]

    history = torch.tensor([[int(ad) for ad in request["history"]] for request in requests], device=device)
    _, users = weights.encode(history)
    for mode in ("hybrid", "ann"):
        found, scores = answers(mode=mode)
        close = []
        for b, ads in enumerate(found):
            seen, candidates = weights.describe(history[b, None]), weights.describe(ads[None])
            expected = weights.ranker(users.last[b, None], users.query[b, None], seen, candidates)[0]
            close.append(torch.allclose(scores[b], expected, rtol=0, atol=0.02))
        require(all(close), f"{mode} scores are the ranker's over vectors straight from the item tower")

    # The search would make up for a decoder that found nothing, so that is asked by itself.
    answers(mode="generative", rank=False, k=min(requests[0]["k"], *model.manifest["sizes"]["beams"]))
    found, _ = answers(mode="ann", rank=False)
    dense = users.query @ weights.all_vectors().T
    best = [row.masked_fill(~mask, -torch.inf).topk(len(ads)).indices for row, mask, ads in zip(dense, allowed, found)]
    recall = sum(int(torch.isin(ads, exact).sum()) for ads, exact in zip(found, best)) / sum(map(len, best))
    require(recall > 0.5, f"the search finds most of the exact neighbours ({recall:.3f})")
    return {"ann_recall": recall, "eligible_share": statistics.median(totals[::2]) / count}  # of those with no filter
