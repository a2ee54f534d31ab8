"""The format in which training's values go to other ranks and to disk. It holds data, and never a pickle.

It is a zip file, for its checksums: one member of JSON, which names each value's kind, and one for each tensor.
"""

import inspect
import json
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_TREE = "tree.json"
_DTYPES = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}
_FAULTS = (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError)


class MalformedError(Exception):
    """The bytes are not what `dump` wrote, or they name a class that the reader does not expect."""


def dump(value: object, file: IO[bytes], classes: Sequence[type] = ()) -> None:
    """Writes plain values, tensors, arrays, and objects of `classes`, which keep each constructor argument by name."""
    with zipfile.ZipFile(file, "w") as archive:

        def stored(tensor: Tensor) -> list[Any]:
            # The order of its dimensions is kept, as a fused optimizer needs its state in the parameter's.
            name, order = str(len(archive.filelist)), tensor.dim_order()
            flat = tensor.detach().permute(order).cpu().contiguous().view(-1)
            with archive.open(name, "w", force_zip64=True) as member:
                if len(flat):
                    member.write(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data)
            return [name, str(tensor.dtype), tensor.shape, order]

        def tree(one: object) -> Any:
            match one:
                case _ if type(one) in classes:
                    names = inspect.signature(type(one)).parameters
                    return {type(one).__name__: [tree(getattr(one, name)) for name in names]}
                case np.generic():
                    return one.item()
                case None | bool() | int() | float() | str():
                    return one
                case Tensor():
                    return {"tensor": stored(one)}
                case np.ndarray():
                    return {"array": stored(torch.from_numpy(one.copy()))}
                case dict():
                    return {"dict": [[tree(key), tree(held)] for key, held in one.items()]}
                case list() | tuple() if type(one) in (list, tuple):
                    return {type(one).__name__: list(map(tree, one))}
            raise TypeError(f"{type(one).__name__} is not among the classes that this call names")

        archive.writestr(_TREE, json.dumps(tree(value)))


def load(file: IO[bytes], classes: Sequence[type] = ()) -> Any:
    """Reads what `dump` wrote, with its tensors on the CPU. It calls no constructor but those of `classes`."""
    constructors = {one.__name__: one for one in classes}

    def tensor(name: str, dtype: str, shape: list[int], order: list[int]) -> Tensor:
        data, kind = bytearray(archive.read(name)), _DTYPES[dtype]
        flat = torch.frombuffer(data, dtype=kind) if data else torch.empty(0, dtype=kind)
        return flat.view([shape[at] for at in order]).permute(np.argsort(order).tolist())

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, parts),) = node.items()
        match kind:
            case "tensor":
                return tensor(*parts)
            case "array":
                return tensor(*parts).numpy()
            case "dict":
                return {value(key): value(held) for key, held in parts}
            case "list":
                return list(map(value, parts))
            case "tuple":
                return tuple(map(value, parts))
        return constructors[kind](*map(value, parts))

    try:
        with zipfile.ZipFile(file) as archive:
            return value(json.loads(archive.read(_TREE)))
    except _FAULTS as error:
        raise MalformedError(f"{type(error).__name__}: {error}") from None
