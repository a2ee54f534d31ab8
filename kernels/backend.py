"""The one place that decides whether an operation runs its PyTorch reference, its Triton twin or its numba twin.

Only the operations that are slow on a CPU have a numba twin, and the others run their references on that back end.
Scripted code always runs the references: an operation asks only under `if not torch.jit.is_scripting():`.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch

Backend = Literal["torch", "triton", "numba"]


class _Absent:
    """Stands in for Triton where it is not installed, so that the references beside the twins still import."""

    def __getattr__(self, name: str) -> "_Absent":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Absent":
        return self


try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = _Absent()

HAS_TRITON = not isinstance(triton, _Absent)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # on the CPU, and without inline PTX

_backend: ContextVar[Backend] = ContextVar("backend", default="torch")


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def use_triton() -> bool:
    return _backend.get() == "triton"


def use_numba() -> bool:
    return _backend.get() == "numba"


@functools.cache
def has_tensor_cores(kind: Literal["fp8", "2:4"], device: torch.device) -> bool:
    """The meta device has FP8, so that those kernels can be compiled without a card."""
    if device.type != "cuda":
        return device.type == "meta" and kind == "fp8"
    capability = torch.cuda.get_device_capability(device)
    return capability >= (8, 9) if kind == "fp8" else capability >= (8, 0) and torch.backends.cusparselt.is_available()


def launch(kernel: Any, *grid: int) -> Callable[..., object]:
    """`kernel[grid]`, in a form that torch.export can also trace."""
    return (torch.library.wrap_triton(kernel) if torch.compiler.is_compiling() else kernel)[grid]


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest block that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block
