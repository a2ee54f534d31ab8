"""Turns what a user says about devices and back ends into what will run."""

import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from silvergrace.errors import InputError
from silvergrace.kernels.runtime.backend import HAS_TRITON, INTERPRETED, Backend, card_of
from silvergrace.machine.memory import gigabytes

log = logging.getLogger("silvergrace")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device that a user named, or by default the GPU where there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    wrapped = isinstance(name, str) and str(device) != name  # torch keeps 8 bits of an index, so cuda:256 is cuda:0
    if device is None or wrapped or device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name!r} is not supported. Use cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device}: torch sees {torch.cuda.device_count()} GPUs here. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_backend(name: str, device: torch.device) -> Backend:
    """The back end that a user named, which never falls back to another, or for `auto` the fastest that runs."""
    if name == "torch":
        return "torch"
    if name not in ("auto", "triton"):
        raise InputError(f"backend {name!r} is not one of auto, triton and torch.")
    if name == "auto" and device.type == "cpu":
        return "numba"
    if not (lack := triton_lacks(device)):
        return "triton"
    if name == "triton":
        raise InputError(f'backend "triton" needs {lack}, or use backend="torch".')
    log.warning("The torch back end runs on %s, which is slower. Triton needs %s.", device, lack)
    return "torch"


def triton_lacks(device: torch.device) -> str:
    """What keeps the kernels from running on `device`, and the cure; or ""."""
    if not HAS_TRITON:
        return "the triton package. Install it"
    if device.type != "cuda":
        return "" if INTERPRETED else 'a GPU. Set device="cuda"'
    if torch.version.hip or (card := card_of(device)) is None:
        return "an NVIDIA card, as the kernels hold PTX. Move to one"
    if card.capability < (8, 0):
        return "compute capability 8.0, and this card has {}.{}. Move to a later card".format(*card.capability)
    # Triton builds its bridge to the driver on the machine where it runs.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler. Install gcc or set CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Python's headers, to compile with. Install your system's python3-dev"
    return ""


def workspace(size: int, device: torch.device) -> torch.device:
    """Where to keep an array of `size` bytes that `device` works on: there, if that leaves it ample memory."""
    return device if device.type == "cuda" and 6 * size < free_on(device) else torch.device("cpu")


def require_on(device: torch.device, size: int, doing: str, advice: str) -> None:
    """Refuses what a GPU has no room for."""
    if device.type == "cuda" and size > (free := free_on(device)):
        raise InputError(
            f"{doing} needs at least {gigabytes(size)} on {device}, which has {gigabytes(free)} free. {advice}"
        )


def free_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
