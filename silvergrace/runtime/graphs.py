"""Captures work as a CUDA graph, or as several with the host's decisions or work between them."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from silvergrace.kernels.runtime.branches import Recorder, reached, recording

T = TypeVar("T")

_capturing = threading.Lock()  # torch allows a process one capture at a time


class _Piece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    branch: int | None
    decision: tuple[Tensor, list[int]] | None = None  # with which it ends
    work: Callable[[], None] | None = None  # that the host then does


class _Pieces(Recorder):
    def __init__(self, pool: "torch.cuda._POOL_HANDLE | None") -> None:
        self._pool = pool
        self._pieces: list[_Piece] = []

    def decide(self, values: Tensor, bounds: list[int]) -> None:
        self._pieces[-1] = self._pieces[-1]._replace(decision=(values, bounds))

    def cut(self, branch: int | None) -> None:
        if self._pieces:
            self.end()
        self._pieces.append(_Piece(torch.cuda.CUDAGraph(), branch))
        self._pieces[-1].graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def interrupt(self, work: Callable[[], None]) -> None:
        self._pieces[-1] = self._pieces[-1]._replace(work=work)
        self.cut(None)

    def end(self) -> None:
        self._pieces[-1].graph.capture_end()

    def replay(self) -> None:
        chosen: list[bool] = []
        for graph, branch, decision, work in self._pieces:
            runs = branch is None or (bool(chosen) and chosen[branch])
            if runs:
                graph.replay()
            if decision is not None:
                chosen = reached(*decision) if runs else []
            if work is not None:
                work()


def capture(work: Callable[[], T], pool: "torch.cuda._POOL_HANDLE | None", small: bool = False) -> Callable[[], T]:
    """Returns a function that does `work` again, into the same tensors. Graphs of one `pool` must not overlap."""
    with recording(Recorder()):
        work()  # compiles the kernels
    pieces = _Pieces(pool)
    with _capturing, _collector_paused():
        if not small:
            torch.cuda.empty_cache()  # as the pool cannot use what the run has freed. It waits for the device.
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), recording(pieces):
            pieces.cut(None)
            try:
                result = work()
            finally:
                pieces.end()

    def replay() -> T:
        pieces.replay()
        return result

    return replay


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which might free another model's graph. CUDA refuses that during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """A stream to capture on. Torch's default one lies on whichever device captured first."""
    return torch.cuda.Stream(device)
