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


def build_beam_decoder(decoder: Decoder, precision: str) -> BeamDecoder:
    weights = copy.deepcopy(decoder).to(getattr(torch, precision)).requires_grad_(False)
    projection = weights.blocks[0].self_qkv.weight
    return BeamDecoder(weights, rms_norm(weights.tokens.weight, NORM_EPSILON) @ projection.t())


def build_generator(
    decoder: Decoder, built: BuiltTrie, eligibility: Eligibility, matcher: PrefixMatcher | None, config: Retrieval
) -> Generator:
    widths = [min(width, nodes) for width, nodes in zip(config.beam_widths(len(built.nodes)), built.nodes)]
    most_decoded = int(built.leaf_sizes.topk(widths[-1]).values.sum())
    weights = build_beam_decoder(decoder, config.precision)
    return Generator(weights, built.trie, eligibility, matcher, widths, config.items_per_sid, most_decoded)
