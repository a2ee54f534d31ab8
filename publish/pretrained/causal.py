"""Llama, Qwen2 and Qwen3, which differ only in their biases and in the norms of their heads."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.layers.pretrained.causal import CausalBlock, CausalDecoder
from silvergrace.layers.pretrained.dense import FeedForward
from silvergrace.machine.progress import track
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.weights import Weights

# "dynamic" departs from the default only past max_position_embeddings, which no prompt may reach.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


def head_width(saved: SavedModel) -> int:
    config = saved.config
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def read_causal(saved: SavedModel, weights: Weights) -> CausalDecoder:
    config, head = saved.config, head_width(saved)
    width, heads, groups = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    hidden, epsilon = config.intermediate_size, config.rms_norm_eps
    if set(kinds := getattr(config, "layer_types", None) or []) - {"full_attention"}:
        raise saved.lacks("layer_types", kinds, "A sliding window is not: set use_sliding_window to false.")
    if not kinds and getattr(config, "sliding_window", None):
        raise saved.lacks("sliding_window", config.sliding_window, "Give a model that attends to its whole prompt.")
    if groups < 1 or heads % groups:
        raise saved.lacks("num_key_value_heads", groups, "It must divide num_attention_heads.")
    rotary, activation = _rotary(saved, head), weights.activation("hidden_act", config.hidden_act)
    out_bias = saved.kind != "qwen2" and config.attention_bias
    qkv_bias, mlp_bias = saved.kind == "qwen2" or out_bias, saved.kind == "llama" and config.mlp_bias

    def block(at: str) -> CausalBlock:
        sizes = {f"{at}.self_attn.{part}_proj": count * head for part, count in zip("qkv", (heads, groups, groups))}
        qkv = weights.normed(f"{at}.input_layernorm", epsilon, weights.dense(sizes, width, qkv_bias))
        gains = None
        if saved.kind == "qwen3":
            gains = torch.stack([weights.read(f"{at}.self_attn.{part}_norm.weight", head) for part in "qk"])
        out = weights.dense({f"{at}.self_attn.o_proj": width}, heads * head, out_bias)
        both = weights.dense({f"{at}.mlp.gate_proj": hidden, f"{at}.mlp.up_proj": hidden}, width, mlp_bias)
        up = weights.normed(f"{at}.post_attention_layernorm", epsilon, both)
        down = weights.dense({f"{at}.mlp.down_proj": width}, hidden, mlp_bias)
        return CausalBlock(qkv, gains, out, FeedForward(up, down, activation, True))

    gain = weights.read("model.norm.weight", width)
    vocabulary = weights.vocabulary(["model.embed_tokens.weight"], config.tie_word_embeddings, gain, epsilon)
    layers = track(range(config.num_hidden_layers), "Reading the decoder")
    blocks = nn.ModuleList(block(f"model.layers.{layer}") for layer in layers)
    return CausalDecoder(vocabulary, blocks, heads, *rotary, torch.zeros(len(blocks), 0, 2 * groups, head))


def _rotary(saved: SavedModel, head: int) -> tuple[Tensor, float]:
    """The frequencies, and the factor of their sines and cosines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = saved.config.rope_parameters
    if (kind := rope.get("rope_type")) not in _ROPE_TYPES:
        raise saved.lacks("rope_type", kind, f"These are: {', '.join(_ROPE_TYPES)}.")
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise saved.lacks("partial_rotary_factor", share, "Whole heads are turned.")
    if head % 2:
        raise saved.lacks("head_dim", head, "Rotary positions need an even one.")
    with suppress(ArithmeticError, TypeError, ValueError):  # `transformers` at most warns of a bad number
        if kind == "default":
            frequencies, magnitude = 1.0 / rope["rope_theta"] ** (torch.arange(0, head, 2).float() / head), 1.0
        else:
            frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](saved.config)
        if frequencies.isfinite().all() and math.isfinite(magnitude):
            return frequencies, float(magnitude)
    raise saved.lacks("rope_parameters", rope, "Give rope_theta and any factors as numbers above 0.")


def keep_start(decoder: CausalDecoder, start: list[int]) -> None:
    """Gives a decoder that has none the keys and values of the tokens with which prompts begin."""
    lengths = torch.tensor([len(start)])
    memories = decoder.prefill(Prompt(torch.tensor([start]), lengths, lengths), 0).memories
    decoder.start = nn.Buffer(torch.stack([memory.pairs[0] for memory in memories]))
