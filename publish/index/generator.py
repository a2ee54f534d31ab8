"""Builds the generative retriever around a trained decoder."""

import copy

import torch

from silvergrace.config import Retrieval
from silvergrace.indexing.trie import BuiltTrie
from silvergrace.kernels.rms_norm import rms_norm
from silvergrace.layers.beam_decoder import BeamDecoder
from silvergrace.layers.decoder import NORM_EPSILON, Decoder
from silvergrace.layers.eligibility import Eligibility
from silvergrace.layers.generator import Generator
from silvergrace.layers.matcher import PrefixMatcher
from silvergrace.layers.packed_decoder import PackedDecoder
from silvergrace.layers.projection import Int4Projection
from silvergrace.publish.compression.packing import pack


@torch.no_grad()
def build_beam_decoder(decoder: Decoder | PackedDecoder, precision: str) -> BeamDecoder:
    weights = pack(decoder, {}) if isinstance(decoder, Decoder) else copy.deepcopy(decoder)
    if not weights.compressed:
        weights.to(getattr(torch, precision))
    projection = weights.blocks[0].self_qkv
    if isinstance(projection, Int4Projection):  # the table would be a quarter of the bytes
        return BeamDecoder(weights, weights.tokens.new_empty(0, 3 * weights.width))
    return BeamDecoder(weights, projection(rms_norm(weights.tokens, NORM_EPSILON)))


def build_generator(
    decoder: Decoder | PackedDecoder,
    built: BuiltTrie,
    eligibility: Eligibility,
    matcher: PrefixMatcher | None,
    config: Retrieval,
) -> Generator:
    widths = [min(width, nodes) for width, nodes in zip(config.beam_widths(len(built.nodes)), built.nodes)]
    most_decoded = int(built.leaf_sizes.topk(widths[-1]).values.sum())
    weights = build_beam_decoder(decoder, config.precision)
    return Generator(weights, built.trie, eligibility, matcher, widths, config.items_per_sid, most_decoded)
