"""The module that `silvergrace.load` runs, over generated ads and a decoder of random weights."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from benchmarks.decoder.shapes import Shape
from benchmarks.workloads.ads import Ads, as_items
from benchmarks.workloads.circuit import compiled
from silvergrace.config import Config, IndexConfig, RetrievalConfig
from silvergrace.indexing.cache import build_cache
from silvergrace.indexing.eligibility import Rules, build_eligibility
from silvergrace.indexing.strings import string_table
from silvergrace.indexing.trie import BuiltTrie, build_trie
from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.codec.requests import Codec
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.towers.encoder import Encoding, UserEncoder
from silvergrace.limits import MAX_K
from silvergrace.publish.index.generator import build_generator
from silvergrace.publish.index.ivf import lists_of

VECTOR_WIDTH = 128


class GivenStates(nn.Module):
    """A stub for the encoder, which this suite does not time: it picks among `states` [choices, S, E] by history."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.states = nn.Buffer(states)
        self.max_history = states.size(1) - 1

    def forward(self, history: Tensor, lengths: Tensor, features: Tensor, last_only: bool = False) -> Encoding:
        states = self.states[history[:, 0, : len(self.states)].argmax(1)]
        return Encoding(states, states[:, -1], history[:, 0])


class Catalog(NamedTuple):
    """The module, and what its matchers are built from."""

    module: Retriever  # an ad's row is its index
    rules: Rules
    trie: BuiltTrie


def build_catalog(ads: Ads, decoder: Decoder, states: Tensor, shape: Shape) -> Catalog:
    """A module for the generative mode alone: its IVF has one list, and shares the trie's index of eligibility."""
    device, count = ads.sids.device, len(ads.rule_of)
    retrieval = RetrievalConfig(
        beams=shape.beams, precision="bfloat16" if states.dtype == torch.bfloat16 else "float32"
    )
    items, rules, trie = (
        as_items(ads.attributes, ads.start, ads.end),
        compiled(ads.rules, ads.rule_of),
        build_trie(ads.sids),
    )
    eligibility = build_eligibility(items, rules, [trie.trie.rows.cpu().numpy()], Config())
    vectors = nn.functional.normalize(torch.randn(count, VECTOR_WIDTH, dtype=torch.float16, device=device))
    pipeline = Pipeline(
        targeting=eligibility.targeting,
        eligibility=eligibility.views[0],
        cache=build_cache(vectors, torch.arange(count, device=device), device),
        lists=lists_of(vectors[:1].float(), ads.sids.new_zeros(count), IndexConfig()),
        encoder=cast(UserEncoder, GivenStates(states)),
        generator=build_generator(
            decoder, trie, eligibility.views[0], None, retrieval, (states.size(2), states.size(1))
        ),
        ranker=None,
        candidates_per_result=1,
        min_candidates=1,
        ann_share=retrieval.ann_share,
        rescore=False,
    )
    features = UserFeatures(string_table([]), torch.empty(0), {}, {}, 0, 0)
    codec = Codec(string_table(items.ids), eligibility.encoder, features, VECTOR_WIDTH, shape.states - 1, MAX_K)
    return Catalog(Retriever(codec, pipeline, None), rules, trie)
