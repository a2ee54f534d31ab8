"""Warns when a compressed decoder runs on a device that lacks the tensor cores it was published for."""

import logging
from typing import Literal

import torch

from silvergrace.kernels.runtime.backend import Backend, has_tensor_cores

log = logging.getLogger("silvergrace")


def warn_of_fallbacks(module: torch.nn.Module, device: torch.device, backend: Backend) -> None:
    wanted: dict[Literal["fp8", "2:4"], bool] = {
        "fp8": any(tensor.dtype == torch.float8_e4m3fn for tensor in module.buffers()),
        "2:4": any(getattr(layer, "sparse_rows", 0) for layer in module.modules()),
    }
    for kind, used in wanted.items():
        if used and not (backend == "triton" and has_tensor_cores(kind, device)):
            log.warning(
                "The decoder was published for %s tensor cores, which the %s back end lacks on %s. It falls back to "
                "dense bfloat16 products of the same numbers, so the answers hold and the speed does not.",
                *(kind.upper(), backend, device),
            )
