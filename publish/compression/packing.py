"""Converts the decoder that is trained to the one that is served, with each linear layer in its format."""

import copy
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.kernels.quant.fp8 import LARGEST, paired_scales
from silvergrace.kernels.quant.int4 import Int4
from silvergrace.kernels.quant.rms_norm import rms_norm
from silvergrace.layers.generative.beam_decoder import BeamDecoder
from silvergrace.layers.generative.decoder import NORM_EPSILON, Decoder
from silvergrace.layers.generative.packed_decoder import PackedBlock, PackedDecoder
from silvergrace.layers.generative.projection import Fp8Projection, Int4Projection, PlainProjection, Projection

GROUPS = (32, 64, 128, 256)  # inputs to a scale
GEMV_ROWS, SPARSE_ROWS = 4, 4096  # where each kernel wins on Hopper: up to, and from
HEADROOM = 2  # over the largest input that calibration saw. FP8 has range to spare, and beyond it inputs saturate.


class Format(NamedTuple):
    """How one linear layer's weights are stored."""

    weights: str  # "plain", "fp8" or "int4"
    kept: int = 4  # of every 4 inputs. The weights must be pruned already.
    group: int = 128  # for INT4
    input_peak: float = 0.0  # for FP8


PLAIN = Format("plain")


def rounded(weight: Tensor, format: Format) -> Tensor:
    """The values that the packed layer holds."""
    if format.weights == "fp8":
        codes, scale = _fp8(weight)
        return codes.to(weight.dtype) * scale
    if format.weights == "int4":
        codes, scales = _int4(weight, format.group)
        values = (codes * scales).flatten(1, 2).transpose(1, 2).flatten(1)
        return values[: weight.size(0), : weight.size(1)].bfloat16().to(weight.dtype)
    return weight.bfloat16().to(weight.dtype)


def stored_bytes(shape: tuple[int, ...] | torch.Size, format: Format) -> int:
    if format.weights != "int4":
        return math.prod(shape) * (1 if format.weights == "fp8" else 2)
    groups, span = _groups(shape[1], format.group)
    return (shape[0] + -shape[0] % 4) * groups * (2 + span * format.kept * (4 if format.kept == 4 else 6))


def gemv_rows(inputs: int) -> int:
    """The most rows for which a layer uses the GEMV kernel, which reads only whole quads of inputs."""
    return 0 if inputs % 4 else GEMV_ROWS


@torch.no_grad()
def pack(decoder: Decoder, formats: Mapping[str, Format]) -> PackedDecoder:
    """The decoder to serve. `formats` is by module path, such as "blocks.0.up". With none, it keeps its type."""
    dtype = torch.bfloat16 if formats else decoder.start.weight.dtype

    def packed(path: str, rows: slice = slice(None)) -> Projection:
        linear = decoder.get_submodule(path)
        assert isinstance(linear, nn.Linear)
        bias = None if linear.bias is None else linear.bias[rows].to(dtype, copy=True)
        return pack_linear(linear.weight[rows].detach(), bias, formats.get(path, PLAIN), dtype)

    blocks = [
        PackedBlock(**{name: packed(f"blocks.{layer}.{name}") for name, _ in block.named_children()})
        for layer, block in enumerate(decoder.blocks)
    ]
    codes = decoder.codes
    logits = [packed("logits", slice(sum(codes[:level]), sum(codes[: level + 1]))) for level in range(len(codes))]
    tokens = decoder.tokens.weight.detach().to(dtype, copy=True)
    parts = packed("start"), tokens, nn.ModuleList(blocks), nn.ModuleList(logits)
    return PackedDecoder(codes, decoder.heads, bool(formats), *parts).eval()


def pack_linear(weight: Tensor, bias: Tensor | None, format: Format, dtype: torch.dtype = torch.bfloat16) -> Projection:
    if format.weights == "fp8":
        (codes, scale), inputs = _fp8(weight), (HEADROOM * format.input_peak or 1) / LARGEST
        return Fp8Projection(codes, bias, inputs, paired_scales(inputs, float(scale), weight.device))
    if format.weights == "int4":
        return Int4Projection(*_pack_int4(weight, format), bias, list(weight.shape), gemv_rows(weight.size(1)))
    return PlainProjection(weight.to(dtype, copy=True), bias, SPARSE_ROWS if format.kept < 4 else 0)


@torch.no_grad()
def build_beam_decoder(decoder: Decoder | PackedDecoder, precision: str | None) -> BeamDecoder:
    weights = pack(decoder, {}) if isinstance(decoder, Decoder) else copy.deepcopy(decoder)
    if not weights.compressed:
        weights.to(getattr(torch, precision or "float32"))
    projection = weights.blocks[0].self_qkv
    if isinstance(projection, Int4Projection):  # the table would be a quarter of the bytes
        return BeamDecoder(weights, weights.tokens.new_empty(0, 3 * weights.width))
    return BeamDecoder(weights, projection(rms_norm(weights.tokens, NORM_EPSILON)))


def _fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    peak = weight.detach().abs().max().float()
    scale = torch.where(peak > 0, peak, 1) / LARGEST
    return (weight.float() / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scale


def _groups(inputs: int, group: int) -> tuple[int, int]:
    """How many groups a row has, and how many units are in each."""
    span = min(group // 32, math.ceil(inputs / 32))
    return math.ceil(inputs / (32 * span)), span


def _int4(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Codes [rows, groups, units, 8 quads, 4] from -8 to 7, and their scales. The largest weight is the one at -8."""
    (rows, inputs), (groups, span) = weight.shape, _groups(weight.size(1), group)
    padded = F.pad(weight.float(), [0, 32 * groups * span - inputs, 0, -rows % 4])
    grouped = padded.view(-1, 8, groups, span, 4).permute(0, 2, 3, 1, 4)
    high, low = grouped.amax((2, 3, 4), keepdim=True), grouped.amin((2, 3, 4), keepdim=True)
    scales = (torch.where(high > -low, high, low) / -8).bfloat16().float()
    return (grouped / torch.where(scales == 0, 1, scales)).round().clamp(-8, 7), scales


def _pack_int4(weight: Tensor, format: Format) -> Int4:
    codes, scales = _int4(weight, format.group)
    codes, kept = codes.flatten(1, 2), format.kept
    assert int(codes.count_nonzero(3).max()) <= kept, "the weights are not pruned"
    places = (codes != 0).byte().sort(stable=True, dim=3, descending=True)[1][..., :kept].sort(3)[0]
    n = torch.arange(8, device=weight.device)

    def words(fields: Tensor, bits: int) -> Tensor:
        joined = (fields.long().view(len(fields) // 4, 4, -1, kept, 8) << (n // 2 + n % 2 * 4) * bits).sum(4)
        return joined.permute(3, 0, 2, 1).contiguous()

    values = words(codes.gather(3, places).contiguous() + 8, 4).int()
    halves = words(places.contiguous(), 2)
    indices = (
        halves[0].short() if kept == 1 else (halves[0] | halves[1] << 16).int() if kept == 2 else values.new_empty(0)
    )
    return Int4(values, indices, scales.reshape(len(scales) // 4, 4, -1).transpose(1, 2).bfloat16().contiguous())
