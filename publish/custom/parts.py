"""Loads a custom encoder and ranker: scripted, on the CPU, checked, and wrapped in our layers."""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from silvergrace.artifact.reader import jit_load
from silvergrace.errors import InputError
from silvergrace.layers.codec.custom_tokenizer import CustomTokenizer
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.towers.custom import CustomPart, copy_to
from silvergrace.machine.torchscript import quiet_torchscript
from silvergrace.text.messages import last_line

ModuleSource: TypeAlias = nn.Module | str | os.PathLike[str]

_FORWARD = "forward(self, inputs: dict[str, Tensor]) -> Tensor"
_TOKENIZE = "forward(self, history: list[str], user: dict[str, list[str]]) -> list[int]"
_TYPES = {
    _FORWARD: ["Dict[str, Tensor]", "Tensor"],
    _TOKENIZE: ["List[str]", "Dict[str, List[str]]", "List[int]"],
}
_BUILT_IN_OPERATORS = ("aten::", "prim::", "quantized::")


class CustomModule(NamedTuple):
    """One of the user's modules, as the codec and the pipeline each hold it."""

    name: str  # for messages
    tokenizer: CustomTokenizer
    part: CustomPart

    def describe(self) -> dict[str, Any]:
        """Its entry in the manifest."""
        return {"class": self.part.scripted.original_name, "tokens": self.tokenizer.count, "static": self.part.static}


def load_custom(
    encoder: ModuleSource | None, ranker: ModuleSource | None, earlier: Mapping[str, CustomModule], trained: bool
) -> dict[str, CustomModule]:
    """The modules by role. One that is given replaces the `earlier` one, of a model that may have been `trained`."""
    parts, first = {}, 0
    for role, source in {"encoder": encoder, "ranker": ranker}.items():
        if (custom := earlier.get(role) if source is None else _load_module(source, role)) is not None:
            name, tokenizer, part = custom
            part = CustomPart(part.scripted, part.blank, first, part.static, part.digest)
            parts[role] = CustomModule(name, tokenizer, part)
            first += tokenizer.count
    if trained and _digest_of(parts.get("encoder")) != _digest_of(earlier.get("encoder")):
        raise InputError(
            "The model of --from was trained on events beside another user encoder, and does not suit this one. Leave "
            "out --from, and give --events to train beside yours."
        )
    return parts


def custom_of(module: Retriever, path: object) -> dict[str, CustomModule]:
    """The custom modules of a published model, by role."""
    codec, pipeline = module.codec, module.pipeline
    held = {"encoder": (codec.own_encoder, pipeline.own_encoder), "ranker": (codec.own_ranker, pipeline.own_ranker)}
    return {
        role: CustomModule(f"the {role} of {path}", tokenizer, part)
        for role, (tokenizer, part) in held.items()
        if tokenizer is not None and part is not None
    }


def _digest_of(custom: CustomModule | None) -> str | None:
    return custom.part.digest if custom else None


def _load_module(source: ModuleSource, role: str) -> CustomModule:
    if isinstance(source, nn.Module):
        name = f"the {role} {getattr(source, 'original_name', type(source).__name__)}"
        scripted = _script(source, name)
    elif isinstance(source, str | os.PathLike):
        name = f"the {role} {source}"
        scripted = _load(os.fspath(source), name)
    else:
        raise InputError(f"{role} must be an nn.Module or the path of a TorchScript file, not {type(source).__name__}.")
    scripted.eval()
    _check_code(scripted, _FORWARD, name)
    for key, tensor in scripted.state_dict().items():
        if tensor.is_floating_point() and tensor.isnan().any():
            raise InputError(f"{name}: its tensor {key} holds NaN. Give the weights from before training diverged.")

    tokenizer, blank = getattr(scripted, "tokenizer", None), []
    if tokenizer is not None:
        _check_code(tokenizer, _TOKENIZE, f"the tokenizer of {name}")
        try:
            blank = tokenizer([], {})
        except (torch.jit.Error, RuntimeError) as error:
            raise InputError(
                f"{name}: its tokenizer fails on a request with no history and no user: {last_line(error)}. "
                "Give it a default for whatever is missing."
            ) from None
    static = getattr(scripted, "static", False) is True
    part = CustomPart(scripted, torch.tensor(blank, dtype=torch.int64), 0, static, _digest(scripted))
    return CustomModule(name, CustomTokenizer(tokenizer, role, len(blank)), part)


def _script(module: nn.Module, name: str) -> torch.jit.ScriptModule:
    """A scripted copy, so that the user's module keeps its device and its mode."""
    try:
        with quiet_torchscript():
            return copy_to(torch.jit.script(module), "cpu")
    except Exception as error:  # the compiler's errors share no narrower class
        raise InputError(
            f"{name} is not scriptable. Change it until torch.jit.script and torch.jit.save accept it. "
            f"They say:\n{str(error).strip()}"
        ) from None


def _load(path: str, name: str) -> torch.jit.ScriptModule:
    if not os.path.isfile(path):
        raise InputError(f"{name}: there is no such file. Check the path.")
    try:
        return jit_load(path, "cpu", {})
    except (RuntimeError, ValueError) as error:
        reason = re.split(r"\.\s|\n", str(error).strip())[0]
        raise InputError(
            f"{name} does not load as TorchScript: {reason}. Write it with torch.jit.script(module).save(path), "
            "and not with torch.save, from torch's own operations."
        ) from None


def _check_code(scripted: object, signature: str, name: str) -> None:
    if not isinstance(scripted, torch.jit.ScriptModule) or not scripted._c._has_method("forward"):
        raise InputError(f"{name} must be a module with the method {signature}.")
    schema = scripted._c._get_method("forward").schema
    types = [one.type.annotation_str for one in schema.arguments[1:] + schema.returns]
    if types != _TYPES[signature]:
        raise InputError(f"{name} has forward({', '.join(types[:-1])}) -> {types[-1]}. It must have {signature}.")
    for operator in re.findall(r"= (\w+::\w+)", str(scripted.inlined_graph)):
        if not operator.startswith(_BUILT_IN_OPERATORS):
            raise InputError(
                f"{name} calls {operator}, which a host with only torch lacks. Write it in torch's own operations."
            )


def _digest(scripted: torch.jit.ScriptModule) -> str:
    """A hash of its code, attributes and tensors, without what differs from one saving to the next."""
    digests = set()
    with zipfile.ZipFile(io.BytesIO(scripted.save_to_buffer())) as archive:
        for record in archive.namelist():
            if not record.endswith((".debug_pkl", "serialization_id")):
                # TorchScript numbers the classes that it has compiled in this process.
                digests.add(hashlib.sha256(re.sub(rb"___torch_mangle_\d+\.", b"", archive.read(record))).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
