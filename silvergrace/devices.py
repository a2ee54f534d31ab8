"""Turns what a user says about devices and back ends into what will run."""

import torch

from silvergrace.errors import InputError
from silvergrace.kernels.backend import HAS_TRITON, INTERPRETED, Backend


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default, the GPU where there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name!r} is not supported. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device}: torch sees {torch.cuda.device_count()} GPUs here. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_backend(name: str, device: torch.device) -> Backend:
    """A named back end never falls back to another."""
    if name == "torch":
        return "torch"
    if name == "auto":
        return "numba" if device.type == "cpu" else "triton" if HAS_TRITON else "torch"
    if name != "triton":
        raise InputError(f"backend {name!r} is not one of auto, triton and torch.")
    if not HAS_TRITON:
        raise InputError('backend "triton" needs the triton package. Install it, or use backend="torch".')
    if device.type != "cuda" and not INTERPRETED:
        raise InputError('backend "triton" needs a GPU. Use device="cuda", or backend="torch".')
    return "triton"


def workspace(size: int, device: torch.device) -> torch.device:
    """Where to keep an array of `size` bytes that `device` works on: there, if that leaves it ample room."""
    return device if device.type == "cuda" and 6 * size < free_on(device) else torch.device("cpu")


def free_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
