"""The one place that decides whether an operation runs as its PyTorch reference, in Triton or in numba.

An operation's file holds its public function, which is also the reference, and its Triton kernels. Those that are slow
on a CPU also have a `NAME_numba.py`, and the others run their references on that back end.
Scripted code always runs the references: an operation asks only under `if not torch.jit.is_scripting():`.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch

Backend = Literal["torch", "triton", "numba"]


class _Absent:
    """A stub for Triton where it is not installed, so that the references beside its kernels still import."""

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


def exporting() -> bool:
    """Whether torch.export is tracing. Tensors then hold no data, and nothing may branch on a batch's sizes."""
    if not torch.jit.is_scripting():
        return torch.compiler.is_exporting()
    return False


def surely(condition: bool) -> bool:
    """Whether `condition` holds at every size that an export allows, to choose between ways that are both right."""
    if isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return condition


def greatest(size: int) -> int:
    """`size`, or in an export the most that it can be."""
    if not torch.jit.is_scripting():
        if isinstance(size, torch.SymInt):
            return int(size.node.shape_env.bound_sympy(size.node.expr).upper)
    return size


class Card(NamedTuple):
    """What the kernels need to know of a GPU."""

    capability: tuple[int, int]
    shared_memory: int  # the most bytes that one program may have


@functools.cache
def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    found: Any = torch.cuda.get_device_properties(device)  # its stubs lack the limit
    return Card((found.major, found.minor), found.shared_memory_per_block_optin)


def fits_shared_memory(size: int, device: torch.device) -> bool:
    return (card := card_of(device)) is None or size <= card.shared_memory


def has_tensor_cores(kind: Literal["fp8", "2:4"], device: torch.device) -> bool:
    if (card := card_of(device)) is None:
        return False
    if kind == "fp8":
        return card.capability >= (8, 9)
    return card.capability >= (8, 0) and torch.backends.cusparselt.is_available()


def is_hopper(device: torch.device) -> bool:
    return (card := card_of(device)) is not None and card.capability == (9, 0)


def launch(kernel: Any, *grid: int) -> Callable[..., object]:
    """`kernel[grid]`, in a form that torch.export can also trace."""
    if exporting():
        from silvergrace.kernels.runtime.flat_launch import flat_launch

        return flat_launch(kernel, grid)
    return functools.partial(kernel[grid], enable_fp_fusion=True)  # the default, which Triton 3.9 warns will change


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest block that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block
