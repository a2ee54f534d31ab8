"""What scriptable code needs of TorchScript, in a form that also runs where torch is not imported.

A host's front ends run the rule parser, and would take seconds to import torch. So such code asks
`torchscript.is_scripting()`, and `bind` makes that name torch's own before anything is scripted.
"""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

torch: Any = None  # for code that only TorchScript runs
_interfaces: list[type] = []  # that torch has not been told of


def is_scripting() -> bool:
    return False


def interface(cls: Class) -> Class:
    """`torch.jit.interface`, which takes effect at `bind`."""
    _interfaces.append(cls)
    if torch is not None:
        bind()
    return cls


def bind() -> None:
    """Imports torch, and makes the names of this module those that TorchScript knows. Importing a layer does it."""
    module = importlib.import_module("torch")
    globals().update(torch=module, is_scripting=module.jit.is_scripting)
    with quiet_torchscript():
        while _interfaces:
            module.jit.interface(_interfaces.pop())


@contextmanager
def quiet_torchscript() -> Iterator[None]:
    """Hides the warnings that TorchScript is deprecated, on which a user of ours cannot act."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("ignore", r".*torch\.jit", category)
        yield
