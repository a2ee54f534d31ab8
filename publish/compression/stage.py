"""Compression as a stage of publishing: choose the formats, recover, pack, and hold the result to its bound."""

import copy
import logging
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils import parametrize

from silvergrace.config import CompressionConfig, Config, TrainingConfig
from silvergrace.errors import InputError
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.publish.compression.calibration import Calibration, draw_requests, linear_layers
from silvergrace.publish.compression.formats import CompressionPlan, choose_formats, with_peaks
from silvergrace.publish.compression.packing import (
    SPARSE_ROWS,
    Format,
    build_beam_decoder,
    gemv_rows,
    pack,
    rounded,
    stored_bytes,
)
from silvergrace.publish.compression.recall import best_items, check_recall_loss
from silvergrace.publish.training import distributed
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.distillation import DistillationData, Student
from silvergrace.publish.training.loop import RunOptions, Schedule, fit
from silvergrace.publish.training.trained import TrainedModel

CALIBRATION_REQUESTS = 512
VALIDATION_REQUESTS = 32_768

log = logging.getLogger("silvergrace")


def check_compression(asked: CompressionConfig, earlier: CompressionConfig | None, events: bool) -> None:
    """Refuses a setting that cannot be met, before any work. `earlier` is that of the model that is reused."""
    if earlier is not None:
        held = {"weights": earlier.weights or "plain", "sparsity": earlier.sparsity or "none"}
        for name, value in held.items():
            if (wanted := getattr(asked, name)) not in (None, value):
                raise InputError(
                    f'the config, compression.{name}: "{wanted}" is asked for, but --from keeps the earlier model\'s '
                    f'decoder, which has "{value}". Leave out [compression], or publish with --events to train again.'
                )
    elif asked.compresses and not events:
        raise InputError(
            "the config, section [compression]: without events there is no decoder to compress. Give --events, or "
            "leave the section out."
        )
    elif asked.sparsity == "adaptive" and asked.weights != "int4":
        raise InputError(
            'the config, compression.sparsity: only INT4 weights gain from the 1:4 layers of "adaptive". '
            'Set weights = "int4", or sparsity = "2:4".'
        )


def compress(trained: TrainedModel, config: Config, options: RunOptions) -> tuple[TrainedModel, dict[str, Any]]:
    """A copy of the model with a packed decoder, and the report."""
    decoder, settings, device = trained.layers.decoder, config.compression, options.device
    assert decoder is not None
    assert isinstance(decoder, Decoder)
    assert trained.distillation is not None
    data, random = trained.distillation.to(device), np.random.default_rng(options.seed)
    requests = draw_requests(data.windows, CALIBRATION_REQUESTS, random)
    calibration = Calibration(*data.decoder_inputs(requests))

    def choose() -> tuple[dict[str, Tensor], dict[str, Format]]:
        plan = choose_formats(copy.deepcopy(decoder).to(device), calibration, settings)
        return plan.decoder.state_dict(), plan.formats

    weights, formats = distributed.broadcast(choose, Format)
    plan, recovery = CompressionPlan(copy.deepcopy(decoder).float().requires_grad_(False).to(device), formats), None
    plan.decoder.load_state_dict(weights)
    if epochs := options.capped(_recovery_epochs(settings)):
        with options.seeded():
            recovery = _recover(plan, data, config.training, epochs, random)
        plan = with_peaks(plan, calibration)
    if not distributed.is_main():
        return trained, {}
    packed = pack(*plan).cpu()
    _warn_of_odd_widths(plan)

    served = [build_beam_decoder(one, config.retrieval.precision).to(device) for one in (decoder, packed)]
    sizes = dict(zip(("before", "after"), map(resident_bytes, served)))
    layers = {path: _report(layer, plan.formats[path]) for path, layer in linear_layers(plan.decoder).items()}
    for path, layer in layers.items():
        log.info("Decoder layer %s: %s", path, describe_layer(layer))
    log.info("Compression takes the decoder from %s to %s bytes.", *(f"{size:,}" for size in sizes.values()))
    validation = data.validation[:VALIDATION_REQUESTS]
    asked = validation if len(validation) else requests
    before, after = best_items(served, data, asked, config.retrieval.items_per_sid)
    judged = check_recall_loss(before, after, validation, settings.max_recall_loss)
    report = {"bytes": sizes, **judged, "recovery": recovery, "layers": layers}
    return trained.with_layers(decoder=packed), report


def _recovery_epochs(config: CompressionConfig) -> int:
    """The epochs of recovery: by default, more for a setting that does more harm."""
    if config.recovery_epochs is not None:
        return config.recovery_epochs
    return 6 if config.sparsity == "adaptive" else 3 if config.prunes else 1 if config.weights == "int4" else 0


class _FakeQuantized(nn.Module):
    """The weights as they will be packed. Gradients pass straight through the rounding, but not to pruned weights."""

    def __init__(self, weight: Tensor, format: Format) -> None:
        super().__init__()
        self.kept = (weight != 0) | (format.kept == 4)
        self.format = format

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight * self.kept
        return weight + (rounded(weight.detach(), self.format) - weight.detach())


def _recover(
    plan: CompressionPlan, data: DistillationData, config: TrainingConfig, epochs: int, random: np.random.Generator
) -> dict[str, Any]:
    """Distils the plan's decoder a little longer, in place, through the rounding that it will be served with."""
    layers = linear_layers(plan.decoder.requires_grad_(True))
    for path, layer in layers.items():
        parametrize.register_parametrization(layer, "weight", _FakeQuantized(layer.weight, plan.formats[path]))
    schedule = Schedule("Recovery", epochs, epochs, -(-config.batch_events // 2), config.learning_rate)
    report = fit(Student(plan.decoder, data), data.windows, data.validation, schedule, random, Checkpoint())
    for layer in layers.values():
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    plan.decoder.requires_grad_(False)
    return report


def resident_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def describe_layer(layer: dict[str, Any]) -> str:
    """An entry of the report's `layers`, in words."""
    groups = f" in groups of {layer['group']}" if "group" in layer else ""
    return f"{layer['weights']}{groups}, {layer['kept']} of 4 kept, {layer['bytes']:,} bytes"


def _warn_of_odd_widths(plan: CompressionPlan) -> None:
    for path, layer in linear_layers(plan.decoder).items():
        format = plan.formats[path]
        multiple = 16 if format.weights == "fp8" else 32 if format.weights == "plain" and format.kept < 4 else 1
        if any(size % multiple for size in layer.weight.shape):
            log.warning(
                "Layers such as %s will fall back to dense bfloat16 products on any card, and gain no speed. Make "
                "encoder.width, decoder.width and decoder.feed_forward multiples of %d.",
                *(path, multiple),
            )
            return


def _report(layer: nn.Linear, format: Format) -> dict[str, Any]:
    report = {"weights": format.weights, "kept": format.kept, "bytes": stored_bytes(layer.weight.shape, format)}
    if format.weights == "int4":
        return report | {"group": format.group, "gemv_rows": gemv_rows(layer.weight.size(1))}
    if format.weights == "fp8":
        return report | {"input_peak": format.input_peak}
    return report | ({"sparse_rows": SPARSE_ROWS} if format.kept < 4 else {})
