"""Side streams inside work that is captured as a CUDA graph. Anywhere else these do nothing, and all runs in order.

The encoder and the decoder's first step are chains of small kernels, which leave most of the card idle. Work on a side
stream fills it. The allocator does not know that another stream reads a tensor, so keep whatever crosses between
streams alive until `wait_for` has returned.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_SIDES = 2


class Streams:
    """The streams of one capture."""

    def __init__(self, device: int) -> None:
        self.main, *self._sides = _streams_of(device)
        self._open: set[int] = set()  # the sides whose work the main stream has not waited for
        self.side: int | None = None  # on which work is now queued

    def switch(self, side: int | None) -> None:
        if side is not None:
            for earlier in [self.main, *(self._sides[one] for one in self._open if one < side)]:
                self._sides[side].wait_stream(earlier)
            self._open.add(side)
        torch.cuda.set_stream(self.main if side is None else self._sides[side])
        self.side = side

    def wait_for(self, side: int = _SIDES) -> None:
        for one in [one for one in self._open if one <= side]:
            self.main.wait_stream(self._sides[one])
            self._open.remove(one)


_streams: ContextVar[Streams | None] = ContextVar("streams", default=None)


@contextmanager
def using(streams: Streams) -> Iterator[None]:
    token = _streams.set(streams)
    try:
        with torch.cuda.stream(streams.main):
            yield
    finally:
        _streams.reset(token)


def to_side(side: int) -> None:
    """Queues what follows on side stream 0 or 1, after all that the main stream and any lower side have been given."""
    if not torch.jit.is_scripting():
        streams = _streams.get()
        if streams is not None:
            streams.switch(side)


def to_main() -> None:
    if not torch.jit.is_scripting():
        streams = _streams.get()
        if streams is not None:
            streams.switch(None)


def wait_for(side: int) -> None:
    """Makes the main stream wait for this side and any lower one."""
    if not torch.jit.is_scripting():
        streams = _streams.get()
        if streams is not None:
            streams.wait_for(side)


@functools.cache
def _streams_of(device: int) -> list[torch.cuda.Stream]:
    """The main stream, whose kernels go first, and the sides. Torch lends those of priority 0 to everyone in turn."""
    return [torch.cuda.Stream(device, priority) for priority in [-2] + [-1] * _SIDES]
