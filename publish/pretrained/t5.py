"""T5, with ReLU or a gate, and with its head tied or not."""

import math

import torch
from torch import Tensor, nn

from silvergrace.config import MAX_LEVELS
from silvergrace.errors import InputError
from silvergrace.layers.pretrained.dense import Dense, FeedForward, NormedDense
from silvergrace.layers.pretrained.t5 import T5Decoder, T5DecoderBlock, T5EncoderBlock
from silvergrace.machine.progress import track
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.weights import Weights

_TABLES = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]


def read_t5(saved: SavedModel, weights: Weights) -> T5Decoder:
    config = saved.config
    width, inner, epsilon = config.d_model, config.num_heads * config.d_kv, config.layer_norm_epsilon
    buckets, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    activation = weights.activation("dense_act_fn", config.dense_act_fn)
    if not 2 <= buckets // 2 < reach <= 2**16:
        raise saved.lacks("relative_attention_max_distance", reach, "It must exceed half of the buckets, of 4 or more.")
    if (first_token := saved.special_token("decoder_start")) is None:
        raise InputError(f"{saved.name}, config.json: decoder_start_token_id is not a token. Set it as in training.")

    def inputs(layer: str, module: str, parts: list[str], size: int) -> NormedDense:
        dense = weights.dense({f"{layer}.{module}.{part}": size for part in parts}, width)
        return weights.normed(f"{layer}.layer_norm", epsilon, dense)

    def attention(layer: str) -> tuple[NormedDense, Dense]:
        out = weights.dense({f"{layer}.SelfAttention.o": width}, inner)
        return inputs(layer, "SelfAttention", ["q", "k", "v"], inner), out

    def feed_forward(layer: str) -> FeedForward:
        up = inputs(layer, "DenseReluDense", ["wi_0", "wi_1"] if config.is_gated_act else ["wi"], config.d_ff)
        down = weights.dense({f"{layer}.DenseReluDense.wo": width}, config.d_ff)
        return FeedForward(up, down, activation, bool(config.is_gated_act))

    def encoder_block(at: str) -> T5EncoderBlock:
        return T5EncoderBlock(*attention(f"{at}.0"), feed_forward(f"{at}.1"))

    def decoder_block(at: str) -> T5DecoderBlock:
        queries, cross = inputs(f"{at}.1", "EncDecAttention", ["q"], inner), f"{at}.1.EncDecAttention"
        pairs = weights.dense({f"{cross}.k": inner, f"{cross}.v": inner}, width)
        out = weights.dense({f"{cross}.o": width}, inner)
        return T5DecoderBlock(*attention(f"{at}.0"), queries, pairs, out, feed_forward(f"{at}.2"))

    def bias(stack: str, chosen: Tensor) -> Tensor:
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return weights.read(name, buckets, config.num_heads)[chosen].T.contiguous()

    gain = weights.read("decoder.final_layer_norm.weight", width) * (width**-0.5 if config.scale_decoder_outputs else 1)
    ahead = torch.arange(-reach, reach + 1)  # any farther key shares the last bucket
    encoding = track(range(config.num_layers), "Reading the encoder")
    decoding = track(range(config.num_decoder_layers), "Reading the decoder")
    return T5Decoder(
        weights.vocabulary(_TABLES, True, gain, epsilon),
        nn.ModuleList(encoder_block(f"encoder.block.{layer}.layer") for layer in encoding),
        weights.read("encoder.final_layer_norm.weight", width),
        nn.ModuleList(decoder_block(f"decoder.block.{layer}.layer") for layer in decoding),
        config.d_kv,
        bias("encoder", _buckets(ahead.abs(), buckets // 2, reach) + buckets // 2 * (ahead > 0)),
        bias("decoder", _buckets(torch.arange(MAX_LEVELS), buckets, reach)),
        first_token,
    )


def _buckets(distances: Tensor, count: int, reach: int) -> Tensor:
    """Half of the buckets hold one distance each, and the others grow geometrically up to `reach`."""
    exact = count // 2
    further = (distances.clamp(min=exact).float() / exact).log() / math.log(reach / exact) * (count - exact)
    return torch.where(distances < exact, distances, (exact + further.long()).clamp(max=count - 1))
