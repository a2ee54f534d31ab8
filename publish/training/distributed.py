"""Data-parallel training's collectives. Outside `data_parallel` there is one rank, and all of this does nothing.

Ranks wait for each other on the host, over gloo, where a wait may be long and a lost rank is noticed at once. They
enter a collective on the devices only once all have met there, so none times out or waits for a rank that has stopped.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from silvergrace.errors import InputError
from silvergrace.publish.training import serialization

T = TypeVar("T")


class LostRankError(Exception):
    """Another rank has stopped."""


class _World(NamedTuple):
    rank: int = 0
    size: int = 1
    group: Any = None  # the process group for tensors


_world = _World()


@contextmanager
def data_parallel(device: torch.device) -> Iterator[None]:
    """Shares training among the ranks of the default process group, which is gloo's."""
    global _world
    with _detect_lost_rank():
        dist.barrier()
        group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    _world = _World(dist.get_rank(), dist.get_world_size(), group)
    try:
        yield
    finally:
        _world = _World()


def rank() -> int:
    return _world.rank


def is_single() -> bool:
    return _world.size == 1


def is_main() -> bool:
    return _world.rank == 0


def local_rows(before: int = 0) -> slice:
    """This rank's share of some rows, which come after `before` others of their batch. It may be empty."""
    return slice((_world.rank - before) % _world.size, None, _world.size)


def broadcast(make: Callable[[], T], *classes: type) -> T:
    """Calls `make` on rank 0 alone, and gives every rank the result. It may hold objects of `classes`."""
    value = make() if is_main() else None
    return cast(T, value if is_single() else _from_rank(0, value, classes))


def randperm(count: int) -> Tensor:
    """A random order that is the same on every rank."""
    return broadcast(lambda: torch.randperm(count))


def all_gather(local: T) -> list[T]:
    """Every rank's value, by rank. Tensors must be on the CPU."""
    return [local] if is_single() else [_from_rank(sender, local, ()) for sender in range(_world.size)]


def _from_rank(sender: int, value: Any, classes: Sequence[type]) -> Any:
    """The sender's value. Torch's collectives of objects would run whatever a pickle from the network asks for."""
    is_sender, written = _world.rank == sender, io.BytesIO()
    if is_sender:
        serialization.dump(value, written, classes)
    with _detect_lost_rank():
        dist.broadcast(size := torch.tensor(len(written.getbuffer())), sender)
        data = written.getbuffer() if is_sender else bytearray(int(size))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), sender)
    try:
        return value if is_sender else serialization.load(io.BytesIO(data), classes)
    except serialization.MalformedError as error:
        raise InputError(f"what rank {sender} sent cannot be read ({error}). Give every rank one release.") from None


def all_reduce(tensor: Tensor) -> Tensor:
    """Sums the tensor over the ranks, in place."""
    if not is_single():
        with _detect_lost_rank():
            dist.barrier()
            dist.all_reduce(tensor, group=_world.group)
    return tensor


def sync_parameters(module: nn.Module) -> None:
    """Gives every rank the parameters of rank 0."""
    if not is_single():
        with _detect_lost_rank():
            dist.barrier()
            for parameter in module.parameters():
                dist.broadcast(parameter.detach(), 0, _world.group)


def step(optimizer: torch.optim.Optimizer, rows: Mapping[Tensor, Tensor] | None = None) -> None:
    """One step down the sum of the ranks' gradients. A rank with no share of the batch has none.

    For a large table, `rows` gives the only rows in which any rank has a gradient, and only those are sent.
    """
    if not is_single():
        places = []
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            places.append((parameter.grad, (rows or {}).get(parameter, slice(None))))
        parts = [gradient[some] for gradient, some in places]
        totals = all_reduce(torch.cat([part.flatten() for part in parts])).split([part.numel() for part in parts])
        for (gradient, some), part, total in zip(places, parts, totals):
            gradient[some] = total.view_as(part)
    optimizer.step()
    optimizer.zero_grad()


@contextmanager
def _detect_lost_rank() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no narrower class
        raise LostRankError(str(error)) from error
