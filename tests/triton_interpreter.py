"""Spares Triton's interpreter work that changes no result, which is over half of its time."""

import dataclasses
import functools

import triton
from triton.runtime import interpreter


def hasten():
    if not triton.__version__.startswith("3.6."):  # these are private names, so another release runs as it is
        return
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # else each integer sum is made again in 64 bits, for an assertion that is left out
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _remember_numpy_types()
    _patch_once_for_each_launch()


def _remember_numpy_types():
    convert = interpreter._get_np_dtype
    of_scalar = functools.cache(convert)
    interpreter._get_np_dtype = lambda kind: convert(kind) if kind.scalar.is_ptr() else of_scalar(kind.scalar)


def _patch_once_for_each_launch():
    """At every call of a Triton function, the interpreter searches the whole language for what it has yet to patch."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()  # the end of a launch undoes its patches
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
