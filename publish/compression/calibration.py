"""Requests to measure a decoder on, and what its linear layers see of them."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from silvergrace.layers.generative.decoder import Decoder
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.teacher_forcing import request_logits


class Calibration(NamedTuple):
    """Encoded requests with the SIDs to score, on the decoder's device."""

    states: Tensor  # [B, T + 1, E]
    lengths: Tensor  # [B]: the valid states
    last: Tensor  # [B, E]
    sids: Tensor  # int64 [B, M, L]


class InputStats(NamedTuple):
    """The sizes of one linear layer's inputs."""

    norms: Tensor  # [inputs]: each input's root mean square
    peak: float


def draw_requests(windows: Spans, count: int, random: np.random.Generator) -> Validation:
    """Up to `count` of the training events, each with those before it."""
    ends = np.cumsum(windows.sizes)
    events = random.choice(ends[-1], min(count, ends[-1]), replace=False)
    rows = np.searchsorted(ends, events, side="right")
    histories = dataclasses.replace(windows[rows], sizes=events - (ends - windows.sizes)[rows])
    return Validation(histories, windows.items[histories.ends()].astype(np.int64))


@torch.no_grad()
def log_probs(decoder: Decoder, calibration: Calibration) -> Tensor:
    """The decoder's distributions [B, M, codes], one level after another."""
    states, lengths, last, sids = calibration
    dtype = decoder.start.weight.dtype
    levels = request_logits(decoder, states.to(dtype), lengths, last.to(dtype), sids)
    return torch.cat([logits.float().log_softmax(2) for logits in levels], 2)


def linear_layers(decoder: Decoder) -> dict[str, nn.Linear]:
    return {path: layer for path, layer in decoder.named_modules() if isinstance(layer, nn.Linear)}


def observe(decoder: Decoder, calibration: Calibration) -> dict[str, InputStats]:
    """Measures the inputs of each linear layer but `logits`, which is never called whole."""
    seen = {}
    valid = torch.arange(calibration.states.size(1), device=calibration.states.device) < calibration.lengths[:, None]

    def record(path: str, layer: nn.Module, arguments: tuple[Tensor]) -> None:
        rows = arguments[0][valid] if path.endswith("cross_kv") else arguments[0].flatten(0, -2)
        seen[path] = InputStats(rows.float().square().mean(0).sqrt(), float(rows.abs().max()))

    with contextlib.ExitStack() as hooks:
        for path, layer in linear_layers(decoder).items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(record, path)))
        log_probs(decoder, calibration)
    return seen
