"""Reads the modules of a TorchScript archive as data. torch.jit.load would also compile them, which is slow."""

import pickle
import re
from collections.abc import Iterator, Mapping
from io import BytesIO
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor

from silvergrace.artifact.archive import MANIFEST
from silvergrace.artifact.upgrades import Layer

# A user's own module, which a layer holds under this name, has no Python to rebuild it from.
_OWN = "scripted"
_DTYPES = {"byte": "uint8", "char": "int8"}  # torch knows the others by their storage's name


class _Call:
    """What the pickle would make, unmade. Each function or class that it names becomes a subclass."""

    module: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Call]:
        return type(name, (_Call,), {"module": module})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _children(module: _Call) -> dict[str, _Call]:
    return {
        name: value
        for name, value in module.state.items()
        if isinstance(value, _Call) and value.module.startswith("__torch__")
    }


def _own_modules(module: _Call, prefix: str = "") -> Iterator[str]:
    for name, child in _children(module).items():
        yield from [prefix + name] if name == _OWN else _own_modules(child, f"{prefix}{name}.")


class SavedModules:
    """The tree of modules in an open archive. Only `layers` reads their tensors."""

    def __init__(self, file: BinaryIO) -> None:
        self._archive: Any = torch._C.PyTorchFileReader(file)
        self._root = _Unpickler(BytesIO(self._archive.get_record("data.pkl"))).load()
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._tensors: dict[_Call, Tensor] = {}
        self.manifest: bytes = self._archive.get_record(f"extra/{MANIFEST}")
        self.own_modules = list(_own_modules(self._root))  # by their dotted names
        self.weights = 0  # in the parameters that have been read

    def layers(self, own_modules: Mapping[str, torch.jit.ScriptModule]) -> Layer:
        return self._layer(self._root, "", own_modules)

    def _layer(self, module: _Call, path: str, own: Mapping[str, torch.jit.ScriptModule]) -> Layer:
        kind = type(module).__name__
        if path in own:
            return Layer(kind, scripted=own[path])
        children = {
            name: self._layer(child, f"{path}.{name}".lstrip("."), own) for name, child in _children(module).items()
        }
        held = {name: self._value(value) for name, value in module.state.items() if name not in children}
        code = self._archive.get_record(f"code/{module.module.replace('.', '/')}.py").decode()
        declared = re.search(rf"^class {kind}\(Module\):\s+__parameters__ = (.*)\s+__buffers__ = (.*)", code, re.M)
        assert declared is not None
        parameters, buffers = (_take_tensors(held, names) for names in declared.groups())
        self.weights += sum(weights.numel() for weights in parameters.values())
        return Layer(kind, held, parameters | buffers, children)

    def _value(self, saved: Any) -> Any:
        match saved:
            case list() | tuple():
                return type(saved)(map(self._value, saved))
            case dict():
                return {key: self._value(value) for key, value in saved.items()}
            case _Call(module="torch.jit._pickle"):  # a list or a dict, and the type of its elements
                return self._value(saved.arguments[0])
            case _Call():
                if saved not in self._tensors:
                    self._tensors[saved] = self._tensor(saved)
                return self._tensors[saved]
        return saved

    def _tensor(self, saved: _Call) -> Tensor:
        assert type(saved).__name__ == "_rebuild_tensor_v2", f"a layer cannot hold a {type(saved).__name__}"
        (_, kind, key, _, count), offset, shape, strides = saved.arguments[:4]
        name = kind.__name__.removesuffix("Storage").lower()
        dtype = getattr(torch, _DTYPES.get(name, name))
        if key not in self._storages:
            self._storages[key] = self._archive.get_storage_from_record(f"data/{key}", count, dtype).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(self._storages[key], offset, shape, strides)


def _take_tensors(held: dict[str, Any], names: str) -> dict[str, Tensor]:
    """Moves out of `held` the tensors whose names are in quotes in `names`."""
    return {name: held.pop(name) for name in re.findall(r'"([^"]+)"', names) if held[name] is not None}
