"""Which rank this process is, by the variables that torchrun sets, and where the ranks meet."""

import os
import socket
from datetime import timedelta
from typing import Any, NamedTuple

from silvergrace.errors import InputError
from silvergrace.serving.distributed import links
from silvergrace.text.messages import last_line, shown

_KEY = "silvergrace/port"
_STORE_SECONDS = 30


class World(NamedTuple):
    """This process's place among the ranks, and the address of rank 0."""

    rank: int
    size: int
    local_rank: int
    host: str  # rank 0's
    port: int
    has_store: bool  # whether rank 0 must name its port in torchrun's store, which holds `port`

    @classmethod
    def of_environment(cls) -> "World | None":
        """Reads torchrun's variables. It gives None for a process that is alone."""
        if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        size = _number("WORLD_SIZE", 2, 2**16)
        local_rank = _number("LOCAL_RANK", 0, 2**16) if "LOCAL_RANK" in os.environ else 0
        # On one machine torchrun may name it by an address that others can reach too.
        host = "127.0.0.1" if os.environ.get("LOCAL_WORLD_SIZE") == str(size) else _variable("MASTER_ADDR")
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        rank, port = _number("RANK", 0, size - 1), _number("MASTER_PORT", 1, 65535)
        links.check_secret(host)
        # A Unix socket only takes its name from the port, so it needs no other.
        return cls(rank, size, local_rank, host, port, has_store and links.has_secret())

    def open(self) -> socket.socket:
        """Opens the socket on which rank 0 takes the other ranks."""
        listener = links.listen(self.host, 0 if self.has_store else self.port)
        if self.has_store:
            self._store().set(_KEY, str(links.port_of(listener)))
        return listener

    def find_port(self) -> int | None:
        """The port of rank 0's socket, if it is known yet. After a restart it may at first be the one before.

        Anyone can write to torchrun's store, so whatever listens at that port has still to prove itself.
        """
        if not self.has_store:
            return self.port
        store = self._store()
        return int(store.get(_KEY)) if store.check([_KEY]) else None

    def _store(self) -> Any:
        from torch.distributed import DistError, TCPStore  # which ranks that are started by hand never import

        try:
            return TCPStore(_variable("MASTER_ADDR"), self.port, timeout=timedelta(seconds=_STORE_SECONDS))
        except DistError as error:
            raise InputError(f"torchrun's store does not answer: {last_line(error)}. Check MASTER_ADDR.") from None


def _variable(name: str) -> str:
    if not (text := os.environ.get(name, "")):
        raise InputError(f"RANK and WORLD_SIZE are set, but {name} is not. Set it, or start the ranks with torchrun.")
    return text


def _number(name: str, least: int, most: int) -> int:
    text = _variable(name)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(f"{name} is {shown(text)}. Set it to an integer from {least} to {most}.")
    return int(text)
