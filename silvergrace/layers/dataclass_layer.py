"""Layers that are declared by their fields, as dataclasses are."""

import inspect
from inspect import Parameter, Signature
from typing import Any, TypeVar, dataclass_transform, get_origin

from torch import Tensor, nn

from silvergrace.machine import torchscript

torchscript.bind()

Layer = TypeVar("Layer", bound=type[nn.Module])


@dataclass_transform(eq_default=False)
def dataclass_layer(cls: Layer) -> Layer:
    """Gives a module a constructor that keeps each annotated field under its name, and each tensor as a buffer.

    `dataclasses.dataclass` would not start the module, and TorchScript must find the source of a constructor.
    """
    fields, kind = inspect.get_annotations(cls), Parameter.POSITIONAL_OR_KEYWORD
    defaults = {name: vars(cls)[name] for name in fields if name in vars(cls)}
    signature = Signature([Parameter(name, kind, default=defaults.get(name, Parameter.empty)) for name in fields])

    def __init__(self: nn.Module, *arguments: Any, **named: Any) -> None:
        nn.Module.__init__(self)
        given = defaults | signature.bind(*arguments, **named).arguments
        for name in fields:
            setattr(self, name, nn.Buffer(given[name]) if isinstance(given[name], Tensor) else given[name])

    cls.__init__, cls.__signature__ = __init__, signature  # type: ignore[attr-defined, method-assign]
    for name in defaults:
        delattr(cls, name)  # it would hide the child or the buffer of that name
    # TorchScript takes an annotated child or buffer for a plain attribute, but cannot infer the type of an empty list.
    cls.__annotations__ = {name: hint for name, hint in fields.items() if get_origin(hint) in (list, dict)}
    return cls
