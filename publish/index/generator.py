"""Builds the generative retriever around a trained decoder."""

import logging

from silvergrace.config import RetrievalConfig
from silvergrace.indexing.trie import BuiltTrie
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.generator import Generator
from silvergrace.layers.generative.matcher import PrefixMatcher
from silvergrace.layers.generative.packed_decoder import PackedDecoder
from silvergrace.layers.pretrained.causal import CausalDecoder
from silvergrace.layers.pretrained.t5 import T5Decoder
from silvergrace.publish.compression.packing import build_beam_decoder
from silvergrace.publish.index.tree_costs import calibrate, tree_limits

log = logging.getLogger("silvergrace")


def build_generator(
    decoder: Decoder | PackedDecoder | CausalDecoder | T5Decoder,
    built: BuiltTrie,
    eligibility: Eligibility,
    matcher: PrefixMatcher | None,
    config: RetrievalConfig,
    states: tuple[int, int],
    nodes: list[int] | None = None,
) -> Generator:
    """The generator of a trie, with no beam wider than its level's `nodes`, which are by default the trie's own.

    `states` are the width of the encoder's states, and the most that a request has.
    """
    widths = list(map(min, config.beam_widths(len(built.nodes)), nodes or built.nodes))
    most_decoded = int(built.leaf_sizes.topk(min(widths[-1], built.nodes[-1])).values.sum())
    limits = [*config.tree, 0] if isinstance(config.tree, tuple) else [0] * len(widths)
    if isinstance(decoder, CausalDecoder | T5Decoder):
        return Generator(decoder, built.trie, eligibility, matcher, widths, config.items_per_sid, most_decoded, limits)
    weights = build_beam_decoder(decoder, config.precision)
    if config.tree is True and len(widths) > 1:
        device = built.trie.codes.device
        costs = calibrate(weights.to(device), *states, device)
        limits = tree_limits(costs, widths, built.trie.widest)
        log.info(
            "A pass of the decoder takes %.3f ms on %s, and %.2g ms more for each row.", costs[0], device, costs[1]
        )
        log.info("So each step verifies in parallel up to this many eligible items: %s.", ", ".join(map(str, limits)))
    return Generator(weights, built.trie, eligibility, matcher, widths, config.items_per_sid, most_decoded, limits)
