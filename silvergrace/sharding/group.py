"""The ranks that serve one set, as a process group of torch.distributed. It carries tensors, and never a pickle."""

import hmac
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from silvergrace.errors import InputError


def card_of(device: torch.device) -> str | None:
    """What tells a GPU from every other, on any machine."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def suits_nccl(cards: Sequence[str | None]) -> bool:
    """Whether each rank has a GPU to itself, as NCCL requires."""
    return None not in cards and len(set(cards)) == len(cards)


class Group:
    """A process's collectives. Every rank must make the same calls in the same order, the constructor first."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, nccl: torch.device | None, seconds: float, key: bytes = b""
    ) -> None:
        """With `nccl`, this rank's GPU, vectors go from card to card. What the host must read always goes by gloo.

        Only the ranks may know the `store` and the `key`.
        """
        self.size, timeout = size, timedelta(seconds=seconds)
        store.set_timeout(timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        _prove(dist.group.WORLD, key)
        self._cards = None
        if nccl is not None:
            torch.cuda.set_device(nccl)
            self._cards = dist.new_group(backend="nccl", timeout=timeout)
            self.add_up(torch.zeros(1, device=nccl))  # NCCL connects at first use, and a fault should show now

    def gather(self, local: np.ndarray) -> np.ndarray:
        """Every rank's array of this shape, as [ranks, ...]."""
        every = np.empty((self.size, *local.shape), local.dtype)
        dist.all_gather(list(map(torch.from_numpy, every)), torch.from_numpy(local))
        return every

    def add_up(self, tensor: Tensor) -> None:
        """Sums over the ranks, in place. NCCL queues that on the current stream, and the host does not wait."""
        if self._cards is not None:
            dist.all_reduce(tensor, group=self._cards)
        else:
            dist.all_reduce(on_host := tensor.cpu())
            tensor.copy_(on_host)


def _prove(group: Any, key: bytes) -> None:
    """Has both ends of each of gloo's connections prove the key, as gloo takes whoever connects first for a rank.

    NCCL needs none of this: its connections must give a random number that it passes through the store.
    """
    rank, size = group.rank(), group.size()

    def proofs(pairs: list[tuple[int, int]]) -> Tensor:
        digests = [list(hmac.digest(key, repr(pair).encode(), "sha256")) for pair in pairs]
        return torch.tensor(digests, dtype=torch.uint8)

    sent, expected = proofs([(rank, to) for to in range(size)]), proofs([(sender, rank) for sender in range(size)])
    group.alltoall_base(received := torch.empty_like(sent), sent, [], []).wait()
    if strangers := (received != expected).any(1).nonzero().flatten().tolist():
        raise InputError(f"what joined the process group as rank {strangers[0]} is no rank of this host.")
