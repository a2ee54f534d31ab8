"""Tries a custom encoder or ranker on made-up requests, before any long work."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.layers.towers.custom import copy_to
from silvergrace.publish.custom.parts import CustomModule
from silvergrace.text.messages import last_line

log = logging.getLogger("silvergrace")

Inputs = dict[str, Tensor]

CANDIDATES = 7
TOLERANCE = 0.05  # of the largest output, which allows for half precision and for quantised layers
_ACROSS_DEVICES = ("aten.copy_.", "aten.index.", "aten.index_put")
_EXAMPLES = {"text": "a few words", "number": "30", "boolean": "true", "version": "4.10", "caseless": "Some Words"}


class MadeUpRequest(NamedTuple):
    """A request whose history names the first `known` of some items."""

    known: int
    history: list[str]
    user: dict[str, list[str]]


def made_up_requests(ids: list[str], config: Config) -> list[MadeUpRequest]:
    """An empty request, one with all that can be unknown, and one with all these ids and every declared attribute."""
    user = {name.lower(): [_EXAMPLES[kind]] for name, kind in config.user_attributes.items()}
    return [
        MadeUpRequest(0, [], {}),
        MadeUpRequest(1, ["an unknown id", ids[0]], {name: [] for name in user} | {"an unknown attribute": ["é"]}),
        MadeUpRequest(len(ids), ids, user),
    ]


def inputs_for(custom: CustomModule, requests: list[MadeUpRequest], vectors: Tensor) -> Inputs:
    """What an encoder is given for the requests, whose items have these `vectors`. A ranker is given more."""
    try:
        tokens = [custom.tokenizer(history, user) for _, history, user in requests]
    except InputError as error:
        raise InputError(f"{custom.name}, on a made-up request: {error}") from None
    lengths = torch.tensor([request.known for request in requests])
    history = vectors * (torch.arange(len(vectors)) < lengths[:, None]).unsqueeze(2)
    return {"history": history, "lengths": lengths, "tokens": torch.tensor(tokens, dtype=torch.int64)}


def check_custom(
    parts: dict[str, CustomModule], items: Items, config: Config, trained: bool, device: torch.device
) -> None:
    """Refuses a faulty module. If the vectors are yet to be `trained`, random ones take their place."""
    if not parts or (items.embedding is None and not trained):  # the caller refuses such a catalog
        return
    random, longest = torch.Generator().manual_seed(0), config.encoder.max_history
    picked = torch.randint(len(items.ids), [longest + CANDIDATES], generator=random).numpy()
    if items.embedding is None or trained:
        vectors = F.normalize(torch.randn(len(picked), config.encoder.width, generator=random), dim=1)
    else:
        vectors = torch.from_numpy(items.embedding[picked])
    requests = made_up_requests(items.ids.take(picked[:longest]).to_pylist(), config)
    for role, custom in parts.items():
        inputs = inputs_for(custom, requests, vectors[:longest])
        if role == "ranker":
            inputs |= {"query": vectors[: len(requests)], "candidates": vectors[longest:].repeat(len(requests), 1, 1)}
            inputs["trend"] = 0.1 * torch.randn(len(requests), CANDIDATES, generator=random)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            custom.part.to(device)
            _check_batch_independence(custom, {key: tensor.to(device) for key, tensor in inputs.items()})
            custom.part.cpu()
            _check_on_meta(custom, inputs)


def _check_batch_independence(custom: CustomModule, inputs: Inputs) -> None:
    together = run_part(custom, inputs)
    for row, length in enumerate(inputs["lengths"].tolist()):
        alone = {key: tensor[row : row + 1] for key, tensor in inputs.items()}
        alone["history"] = alone["history"][:, : max(length, 1)]
        expected = together[row : row + 1]
        if "candidates" in alone:
            alone |= {key: alone[key][:, -2:] for key in ("candidates", "trend")}
            expected = expected[:, -2:]
        if (run_part(custom, alone) - expected).abs().max() > TOLERANCE * together.abs().max():
            raise InputError(
                f"{custom.name} answers a request alone differently from the same request in a batch. It must not "
                "depend on chance, on other requests or candidates, or on the places of a history past `lengths`."
            )


def run_part(custom: CustomModule, inputs: Inputs) -> Tensor:
    """The module's own answer, which must have the protocol's shape and be finite."""
    given = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in inputs.items())
    given += f" on {inputs['history'].device}"
    try:
        result = custom.part.scripted({key: tensor.clone() for key, tensor in inputs.items()})
    except (torch.jit.Error, RuntimeError) as error:
        raise InputError(f"{custom.name} fails when it is given {given}: {last_line(error)}") from None
    batch, _, width = inputs["history"].shape
    ranks = "candidates" in inputs
    shape = [batch, inputs["candidates"].size(1) if ranks else width]
    if list(result.shape) != shape or not result.is_floating_point():
        wanted = "a score for each candidate" if ranks else "for each request, a vector as wide as the items'"
        raise InputError(
            f"{custom.name} returns {str(result.dtype).removeprefix('torch.')} {list(result.shape)} when it is given "
            f"{given}. It must return floats {shape}: {wanted}."
        )
    if (faults := (~result.isfinite()).any(1)).any():
        length = int(inputs["lengths"][faults][0])
        raise InputError(
            f"{custom.name} returns NaN or infinity for a request with {length} items of history. Look for a division "
            "by zero, or a softmax in which all is masked."
        )
    return result.float()


class _HostTensors(TorchDispatchMode):
    """Notes the operations that take a tensor on the CPU, and those that would refuse it beside a GPU's."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: list[str] = []
        self.mixed: list[str] = []

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor) and leaf.dim()]
        if any(tensor.is_cpu for tensor in tensors):
            self.taken.append(str(func))
            if any(tensor.is_meta for tensor in tensors) and not str(func).startswith(_ACROSS_DEVICES):
                self.mixed.append(str(func))
        return func(*args, **(kwargs or {}))


def _check_on_meta(custom: CustomModule, inputs: Inputs) -> None:
    """Runs it on meta tensors, in place of a GPU's. They have no values, so whatever would wait for a GPU fails."""
    inputs = {key: tensor.to("meta") for key, tensor in inputs.items()}
    host, failure = _HostTensors(), None
    try:
        on_meta = copy_to(custom.part.scripted, "meta")
        with host:
            on_meta(inputs)
    except (torch.jit.Error, RuntimeError) as error:
        failure = last_line(error)
    if custom.part.static and (failure or host.taken):  # a CUDA graph cannot hold a copy from the host either
        reason = failure or f"{host.taken[0]} takes a tensor that was made there"
        raise InputError(
            f"{custom.name} says that it is static, but it needs the host as it runs ({reason}). Set static to False, "
            "or keep to operations on the inputs' device whose shapes do not depend on values."
        )
    if host.mixed:
        advice = "Make it on the inputs' device."
        log.warning("%s gives %s a tensor on the CPU, so it will fail on a GPU. %s", custom.name, host.mixed[0], advice)
