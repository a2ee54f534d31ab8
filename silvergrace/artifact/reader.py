"""Opens an artifact as its scripted module, or as the eager layers that it was scripted from."""

import functools
import importlib
import inspect
import json
import os
import pkgutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from silvergrace import layers
from silvergrace.artifact.archive import MANIFEST, SLOW_BYTES, check
from silvergrace.artifact.unpickling import SavedModules
from silvergrace.artifact.upgrades import Layer, upgrades_from
from silvergrace.errors import InputError
from silvergrace.machine.progress import waiting
from silvergrace.machine.torchscript import quiet_torchscript

if TYPE_CHECKING:
    from silvergrace.layers.retriever import Retriever

_MANY_WEIGHTS = 50_000_000


class _BytesPath(os.PathLike[bytes]):
    """A path as bytes, since torch refuses one as text that is not valid UTF-8."""

    def __init__(self, path: str | Path) -> None:
        self._name = os.fsencode(path)

    def __fspath__(self) -> bytes:
        return self._name


def jit_load(path: str | Path, device: torch.device | str, extra: dict[str, Any]) -> torch.jit.ScriptModule:
    with quiet_torchscript():
        return torch.jit.load(_BytesPath(path), map_location=device, _extra_files=extra)


@functools.cache
def layer_classes() -> dict[str, type[nn.Module]]:
    """Every layer by its class's name, which is all that a scripted module remembers of it."""
    classes: dict[str, type[nn.Module]] = {}
    for found in pkgutil.walk_packages(layers.__path__, f"{layers.__name__}."):
        for name, value in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if value.__module__ == found.name and issubclass(value, nn.Module):
                assert name not in classes, f"two layers are called {name}"
                classes[name] = value
    return classes


def _build(layer: Layer) -> nn.Module:
    """Makes a layer from its data, which has each constructor argument under its own name."""
    if layer.scripted is not None:
        return layer.scripted
    if layer.kind == "ModuleList":
        return nn.ModuleList(map(_build, layer.children.values()))
    if layer.kind == "ModuleDict":
        return nn.ModuleDict({name: _build(child) for name, child in layer.children.items()})
    kind, held = layer_classes()[layer.kind], layer.arguments | layer.tensors
    names = inspect.signature(kind).parameters if kind.__init__ is not nn.Module.__init__ else ()
    return kind(**{name: _build(layer.children[name]) if name in layer.children else held[name] for name in names})


def _state(layer: Layer, prefix: str = "") -> dict[str, Tensor]:
    if layer.scripted is not None:
        return layer.scripted.state_dict(prefix=prefix)
    state = {prefix + name: tensor.detach() for name, tensor in layer.tensors.items()}
    for name, child in layer.children.items():
        state |= _state(child, f"{prefix}{name}.")
    return state


def _check_model(path: str | Path) -> dict[str, Any]:
    manifest = check(path)
    if "export" in manifest:
        raise InputError(
            f"{path} is a compiled package, which torch._inductor.aoti_load_package opens. "
            "Give the file that `silvergrace publish --out` wrote."
        )
    return manifest


def _is_same(checked: dict[str, Any], found: str | bytes) -> bool:
    """Whether a manifest is still the one that was checked. A publish may have renamed another file onto the path."""
    return json.loads(found)["model_version"] == checked["model_version"]


def _loading(path: str | Path) -> AbstractContextManager[None]:
    return waiting("Loading the file") if os.path.getsize(path) >= SLOW_BYTES else nullcontext()


def _script(path: str | Path, device: torch.device | str, manifest: dict[str, Any]) -> torch.jit.ScriptModule | None:
    """The scripted module, unless the file is no longer that of `manifest`."""
    extra = {MANIFEST: ""}
    try:
        with _loading(path):
            scripted = jit_load(path, device, extra)
    except RuntimeError as error:
        if manifest["torch_version"] == str(torch.__version__):
            raise
        cause = str(error).strip().partition("\n")[0]  # it may be another, such as a lack of memory
        raise InputError(
            f"{path} was published with torch {manifest['torch_version']}, and torch {torch.__version__} cannot "
            f"load it ({cause}). Install that release of torch, or publish it again with this one."
        ) from error
    return scripted if _is_same(manifest, extra[MANIFEST]) else None


def load_script(path: str | Path, device: torch.device | str) -> torch.jit.ScriptModule:
    """What `torch.jit.load` gives a bare host, after checking the file."""
    while True:
        if (scripted := _script(path, device, _check_model(path))) is not None:
            return scripted


def _read_layers(path: str | Path) -> tuple[dict[str, Any], Layer, int]:
    """The manifest, the layers as data, and how many weights their parameters have."""
    while True:
        manifest = _check_model(path)
        with open(path, "rb") as file:
            saved, own = SavedModules(file), {}
            if not _is_same(manifest, saved.manifest):
                continue
            if saved.own_modules:
                if (scripted := _script(path, "cpu", manifest)) is None:
                    continue
                own = {name: layer for name, layer in scripted.named_modules() if name in saved.own_modules}
                del scripted  # before the other tensors are read again
            with _loading(path):
                return manifest, saved.layers(own), saved.weights


def read(path: str | Path) -> tuple[dict[str, Any], nn.Module]:
    """The manifest, and the eager module over the file's own tensors: on the CPU, in eval mode, without gradients."""
    manifest, root, weights = _read_layers(path)
    for upgrade in upgrades_from(manifest["format_version"]):
        upgrade.layers(root, manifest)
    layer_classes()  # so that no import runs under the meta device
    # The constructors draw weights, which the file's then replace. The meta device draws none, but its first use
    # takes seconds.
    try:
        with torch.random.fork_rng([]), torch.device("meta" if weights > _MANY_WEIGHTS else "cpu"):
            module = _build(root)
        module.load_state_dict(_state(root), assign=True)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} was published by silvergrace {manifest['silvergrace_version']}, and its layers do not fit "
            f"this version's ({type(error).__name__}: {error}). Publish it again."
        ) from error
    if manifest["format_version"] == 1 and root.kind == "Retriever":
        from silvergrace.artifact.trimming import trim_padding  # which needs the builders of indexes

        trim_padding(cast("Retriever", module), manifest["config"]["filter"])
    return manifest, module.eval().requires_grad_(False)
