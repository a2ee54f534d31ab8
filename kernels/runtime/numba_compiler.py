"""How numba compiles our loops, and the few machine instructions that it has no name for."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

if TYPE_CHECKING:  # a host's front ends run compiled loops, and do not import torch
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Arrays = Any  # a NamedTuple from `arrays_of`

# Every file, as a loop may take a function or a constant from any of them.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_DIGEST = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:8]

_inline = partial(
    numba.njit, _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy"
)


def compiled(function: Function, nogil: bool = True) -> Function:
    """Compiles a function that Python calls, once for each machine. It releases the GIL."""
    # numba notices a change to a function's own file, but not to those it calls. It files its cache under this name.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(Function, numba.njit(cache=True, nogil=nogil)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, numba.njit(nogil=nogil)(function))


def inlined(function: Function) -> Function:
    """Compiles a function that only compiled code calls. It cannot allocate.

    Its arrays' references are not counted, since threads that share an array would queue for its counter.
    """
    return cast(Function, _inline(function))


def reassociated(function: Function) -> Function:
    """Compiles as `inlined` does, but free to add floats in any order, which lets a sum use vector instructions."""
    return cast(Function, _inline(function, fastmath={"reassoc", "contract"}))


def array_of(tensor: "Tensor") -> np.ndarray:
    """The tensor as a contiguous array, so that one compiled version serves every call."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def arrays_of(tensors: NamedTuple) -> Arrays:
    """The same NamedTuple with an array in place of each tensor, as compiled code takes it."""
    return tensors._make([array_of(field) if hasattr(field, "numpy") else field for field in tensors])


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """The place of the lowest set bit, in a word that is not 0."""
    return word(word), lambda context, builder, signature, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def count_ones(typing: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Asks for the cache line that lies `offset` elements into a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_element(context, builder, array, *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type] + [cgutils.int32_t] * 3)
        to_read_soon = [cgutils.int32_t(setting) for setting in (0, 3, 1)]
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *to_read_soon])

    return types.void(array, types.int64), emit


@intrinsic
def load_word(typing: Any, data: Any, offset: Any) -> Any:
    """The eight bytes that begin at any `offset` into an array of bytes, as an int64. The first is the lowest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(_element(context, builder, data, *values), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.int64(data, types.int64), emit


@intrinsic
def store_word(typing: Any, data: Any, offset: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_element(context, builder, data, *values[:2]), ir.IntType(64).as_pointer())
        builder.store(values[2], address, align=1)

    return types.void(data, types.int64, types.int64), emit


@intrinsic
def raise_flag(typing: Any, flags: Any, index: Any) -> Any:
    """Sets a uint8 flag. A thread that sees it through `flag_is_up` also sees all that this thread wrote before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.atomic_rmw("xchg", _element(context, builder, flags, *values), cgutils.int8_t(1), "release")

    return types.void(flags, types.int64), emit


@intrinsic
def flag_is_up(typing: Any, flags: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_element(context, builder, flags, *values), "acquire", 1)

    return types.uint8(flags, types.int64), emit


def _element(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
