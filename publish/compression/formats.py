"""Chooses what each linear layer keeps, and how finely it is rounded.

`fp8` is E4M3 with one scale for a layer's weights and one for its inputs. `int4` has a scale for each 32 to 256
weights. "2:4" keeps two of every four weights, and "adaptive" keeps only one in the less important half of the layers.
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.config import CompressionConfig
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.publish.compression.calibration import Calibration, linear_layers, log_probs, observe
from silvergrace.publish.compression.packing import GROUPS, Format, rounded, stored_bytes

MEAN_BITS = 4.3  # of a dense INT4 weight, with its share of a scale
IMPORTANT_SHARE = 0.5  # of the weights that can be pruned: their layers keep 2 of 4, and the others 1
UNPRUNED = ("start", "logits")
NEVER_FP8 = ("start", "logits", "cross_kv")


class CompressionPlan(NamedTuple):
    """A decoder and its layers' formats. `pack(*plan)` gives the decoder to serve."""

    decoder: Decoder  # pruned, but not rounded
    formats: dict[str, Format]


@torch.no_grad()
def choose_formats(decoder: Decoder, calibration: Calibration, config: CompressionConfig) -> CompressionPlan:
    """Prunes a float32 copy of the decoder, on its device, and chooses each layer's format."""
    decoder = copy.deepcopy(decoder).float().requires_grad_(False)
    formats = {}
    kept = _prune(decoder, calibration, config.sparsity == "adaptive") if config.prunes else {}
    for path in linear_layers(decoder):
        plain = config.weights == "fp8" and path.endswith(NEVER_FP8)
        formats[path] = Format("plain" if plain else config.weights or "plain", kept.get(path, 4))
    if config.weights == "int4":
        formats = {path: formats[path]._replace(group=group) for path, group in _groups(decoder, calibration).items()}
    return with_peaks(CompressionPlan(decoder, formats), calibration)


def with_peaks(plan: CompressionPlan, calibration: Calibration) -> CompressionPlan:
    """The plan with its FP8 layers' input peaks measured, for the weights as they now are."""
    fp8 = {path: format for path, format in plan.formats.items() if format.weights == "fp8"}
    seen = observe(plan.decoder, calibration) if fp8 else {}
    peaked = {path: format._replace(input_peak=seen[path].peak) for path, format in fp8.items()}
    return CompressionPlan(plan.decoder, plan.formats | peaked)


def _prune(decoder: Decoder, calibration: Calibration, adaptive: bool) -> dict[str, int]:
    """Prunes in place by importance: a weight's size times its input's norm. A layer's is the mean of its weights'."""
    seen = observe(decoder, calibration)
    weights = {path: layer.weight for path, layer in linear_layers(decoder).items() if path not in UNPRUNED}
    importance = {path: weight.abs() * seen[path].norms for path, weight in weights.items()}
    budget = sum(weight.numel() for weight in weights.values()) * (IMPORTANT_SHARE if adaptive else 1)
    kept = {}
    for path in sorted(weights, key=lambda path: -float(importance[path].mean())):
        kept[path] = 2 if budget > 0 else 1
        budget -= weights[path].numel()
        weights[path].mul_(_best_of_four(importance[path], kept[path]))
    return kept


def _best_of_four(importance: Tensor, kept: int) -> Tensor:
    inputs = importance.size(1)
    quads = F.pad(importance, [0, -inputs % 4], value=-1).unflatten(1, [-1, 4])
    chosen = torch.zeros_like(quads, dtype=torch.bool)
    for _ in range(kept):
        chosen.scatter_(2, quads.masked_fill(chosen, -torch.inf).argmax(2, keepdim=True), True)
    return chosen.flatten(1)[:, :inputs]


def _groups(decoder: Decoder, calibration: Calibration) -> dict[str, int]:
    """Each layer's INT4 group size. All start at their fewest bytes, and spare bytes go where they gain the most."""
    shapes = {path: layer.weight.shape for path, layer in linear_layers(decoder).items()}
    sizes = {
        path: {group: stored_bytes(shape, Format("int4", group=group)) for group in GROUPS}
        for path, shape in shapes.items()
    }
    groups = {path: min(GROUPS, key=size.__getitem__) for path, size in sizes.items()}
    damage = _damage(decoder, calibration, groups)
    spare = sum(shape.numel() * MEAN_BITS / 8 - sizes[path][groups[path]] for path, shape in shapes.items())
    while True:
        steps = [
            (gain / more, more, path, finer)
            for path, group in groups.items()
            for finer in GROUPS
            if 0 < (more := sizes[path][finer] - sizes[path][group]) <= spare
            and (gain := damage[path][group] - damage[path][finer]) > 0
        ]
        if not steps:
            return groups
        _, more, path, groups[path] = max(steps)
        spare -= more


def _damage(decoder: Decoder, calibration: Calibration, groups: Mapping[str, int]) -> dict[str, dict[int, float]]:
    """How far the decoder's output moves when one layer alone is rounded, for each size of group.

    It is measured for the sizes in `groups`, and for the others taken to follow the weights' squared error.
    """
    exact, damage = log_probs(decoder, calibration), {}
    for path, layer in linear_layers(decoder).items():
        weight = layer.weight.clone()
        errors = {size: float(F.mse_loss(rounded(weight, Format("int4", group=size)), weight)) for size in GROUPS}
        layer.weight.copy_(rounded(weight, Format("int4", group=groups[path])))
        # Twice the KL divergence, to second order. The divergence itself would be lost in float32's rounding.
        sensitivity = float((exact.exp() * (log_probs(decoder, calibration) - exact).square()).sum(2).mean())
        layer.weight.copy_(weight)
        damage[path] = {size: sensitivity * error / (errors[groups[path]] or 1) for size, error in errors.items()}
    return damage
