"""Ads and recommendation retrieval as one exported PyTorch module."""

import importlib
from types import ModuleType

from silvergrace.errors import InputError, StaleError
from silvergrace.model import Model, load
from silvergrace.request.response import Response

__all__ = ["InputError", "Model", "Response", "StaleError", "load"]


def __getattr__(name: str) -> ModuleType:
    """`silvergrace.publish` is imported when it is first used: serving needs none of its dependencies."""
    if name != "publish":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
