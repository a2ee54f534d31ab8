"""Runs encoded requests through the pipeline: in CUDA graphs where they fit one, and otherwise on the same kernels.

A pass is queued whole: its input's copy, its kernels, and its output's copy. Passes share the device's buffers, which
is safe as one stream runs them in order. Each has host memory of its own, so any number can be under way.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.indexing.read_back import read_columns
from silvergrace.kernels.runtime.backend import Backend, power_of_two, running_on
from silvergrace.kernels.runtime.numba_threads import threads_at_most
from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.codec.fields import field_name
from silvergrace.layers.codec.plan import cap_scale
from silvergrace.layers.codec.requests import Codec
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.retriever import Retriever
from silvergrace.machine.cores import FreeCores
from silvergrace.runtime import graphs
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.prompt_sizes import PromptSizes
from silvergrace.runtime.running import Hits, Pass, Running
from silvergrace.runtime.staging import Staging, Widths

LEAST_K, MOST_CAPTURED_K = 128, 4096  # buckets of k and of batch size are powers of two
MOST_REQUESTS, MOST_WITHOUT_TRITON = 128, 16  # in one pass; the references' memory grows faster
MOST_RESULTS, MOST_BEAMS = 2**18, 2**15  # in one pass; the second where candidates widen the beam
WIDE = 4096  # a graph's width for candidates, and for a filter that excludes many campaigns or advertisers


class _Replay(NamedTuple):
    staging: Staging
    run: Callable[[], Found]  # always in the same tensors


def graph_widths(codec: Codec) -> Widths:
    """The widths of a CUDA graph's batch. The first three hold all but a prompt, and the others the usual requests."""
    return Widths(
        history=max(codec.max_history, 1),
        features=1 if codec.features is None else max(codec.features.capacity, 1),
        tokens=max(sum(part.count for part in (codec.own_encoder, codec.own_ranker) if part is not None), 1),
        exclude=1024,
        candidates=1,
        values=128,
        number_slots=16,
        numbers=16,
        filter=256,
    )


def widened(widths: Widths, requests: Sequence[PackedRequest]) -> Widths:
    """A graph's widths, with room for these requests' candidates and excluded owners if they need it."""
    if not (wide := [one for one in requests if one.wide]):
        return widths
    is_long = max([one.lengths()[-1] for one in wide]) > widths.filter
    return widths._replace(candidates=WIDE if names_candidates(wide) else 1, filter=WIDE if is_long else widths.filter)


def names_candidates(requests: Sequence[PackedRequest]) -> bool:
    return any(one.has_candidates for one in requests if one.wide)


class Executor:
    """Runs one pipeline on the device, and keeps its CUDA graphs. Threads may share it."""

    def __init__(
        self, module: Retriever, device: torch.device, backend: Backend, pipeline: Pipeline | None = None
    ) -> None:
        """Moves the module's pipeline to the device, unless `pipeline` runs in its place. Its codec stays behind."""
        self.pipeline = module.pipeline.to(device) if pipeline is None else pipeline
        self.device = device
        self.backend = backend
        codec = module.codec
        self._vector_width = codec.width
        static = all(part is None or part.static for part in (self.pipeline.own_encoder, self.pipeline.own_ranker))
        self.captures = _has_graphs(backend, device) and static
        self.widths = graph_widths(codec)
        self._widest = self.widths._replace(candidates=WIDE, filter=WIDE)
        self._columns = {name: column.spelt for name, column in read_columns(codec.constraints.compiler).items()}
        self.prompts = None if codec.prompt is None else PromptSizes(codec, self.pipeline, backend == "triton")
        self._replays: dict[tuple[int, Stages, Widths], _Replay] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None  # shared: one runs at a time
        self._lock = threading.Lock()
        self._cores = FreeCores() if device.type == "cpu" else None
        # The default stream, whichever is the caller's: graphs of different models share cuBLAS's workspace.
        self._stream = torch.cuda.default_stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            torch.cuda.current_stream(device).synchronize()

    def run(self, requests: Sequence[PackedRequest]) -> list[Hits]:
        return self.submit(requests).wait()

    def submit(
        self,
        requests: Sequence[PackedRequest],
        id_slots: Tensor | None = None,
        before: Callable[[list[int]], None] | None = None,
    ) -> Running:
        """Runs the requests in passes. On a GPU this returns once the work is queued, and on a CPU once it is done.

        `before` is called for each pass, with the indices of its requests.
        """
        groups: dict[tuple[int, int, bool, int, int], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[self._group(request)].append(index)
        passes = []
        with self._lock, self.running():
            for (k, scale, captured, prompt, beam), indices in groups.items():
                while indices:
                    count = self._pass_size(k * scale, prompt, beam, len(indices))
                    part, indices = indices[:count], indices[count:]
                    batch = [requests[index] for index in part]
                    if before is not None:
                        before(part)
                    found = self._replay(batch, k, beam) if captured else self._launch(batch, beam)
                    passes.append(self._download(part, batch, found, id_slots))
        return Running(passes)

    def stage(self, request: PackedRequest) -> tuple[Batch, Stages]:
        """What the pipeline is given when the request is served alone, so that a run of it needs no other kernel."""
        k, _, captured, _, beam = self._group(request)
        widths = self._widths_for([request]) if captured else Widths.of([request])
        staging = Staging(1, self._vector_width, widths, self.device)
        return staging.upload([request]), _stages([request], k if captured else request.k, beam)

    def warmup(self, other: "Executor", count: int | None) -> None:
        """Captures all the graphs that `other` has, or `count` for the kinds of request that it served last."""
        with other._lock:
            keys = list(other._replays)
        last_use = {stages: turn for turn, (_, stages, _) in enumerate(keys)}
        recent = sorted(keys, key=lambda key: last_use[key[1]])[-(count or 0) :]
        with self._lock, self.running():
            for key in sorted(recent, reverse=True):
                self._graph(*key)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The state in which the pipeline runs, whatever the caller's."""
        selected = torch.cuda.device(self.device) if self._cores is None else threads_at_most(self._cores.count())
        ordered = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        precise = torch.autocast(self.device.type, enabled=False)
        with selected, ordered, precise, torch.inference_mode(), running_on(self.backend):
            yield

    def _group(self, request: PackedRequest) -> tuple[int, int, bool, int, int]:
        """What a pass's requests share: the bucket of k, the budget's scale, whether a graph fits, the most tokens of a
        pretrained decoder's prompt, and the `Stages.beam`. Every request comes here, and a named tuple is slow."""
        widths, prompt, beam = self.widths, 0, 0
        if self.prompts is not None:
            widths, prompt = self._widths_for([request]), self.prompts.group(request)
        if request.wide:
            widths = self._widest if self.prompts is None else self._widest._replace(tokens=widths.tokens)
            if not request.search and request.has_candidates:
                count = sum([len(part.candidates) for part in (request, *request.fresh)])
                beam = self.pipeline.beam_for(count, request.k, request.cap > 0)
        scale = cap_scale() if request.cap else 1  # a request with a cap has the candidates of a greater k
        captured = self.captures and request.k * scale <= MOST_CAPTURED_K and widths.hold(request)
        return max(1 << (request.k - 1).bit_length(), LEAST_K), scale, captured, prompt, beam

    def _pass_size(self, results: int, prompt: int, beam: int, waiting: int) -> int:
        most = MOST_REQUESTS if self.backend == "triton" else MOST_WITHOUT_TRITON
        most = min(most, MOST_RESULTS // results, MOST_BEAMS // max(beam, 1), waiting)
        return most if self.prompts is None or not prompt else self.prompts.pass_size(prompt, most, beam)

    def _widths_for(self, requests: list[PackedRequest]) -> Widths:
        """The widths of the graph for these requests, if they fit one."""
        widths = widened(self.widths, requests)
        if self.prompts is None:
            return widths
        return widths._replace(tokens=self.prompts.before + max(map(self.prompts.padded, requests)))

    def _launch(self, requests: list[PackedRequest], beam: int) -> Found:
        staging = Staging(len(requests), self._vector_width, Widths.of(requests), self.device)
        return self.pipeline(staging.upload(requests), _stages(requests, max(one.k for one in requests), beam))

    def _graph(self, size: int, stages: Stages, widths: Widths) -> _Replay:
        if (replay := self._replays.pop((size, stages, widths), None)) is None:
            staging = Staging(size, self._vector_width, widths, self.device)
            work = functools.partial(self.pipeline, staging.upload([]), stages)
            replay = _Replay(staging, graphs.capture(work, self._pool))
        self._replays[size, stages, widths] = replay  # so that they are in the order of their last use
        return replay

    def _replay(self, requests: list[PackedRequest], k: int, beam: int) -> Found:
        key = power_of_two(len(requests)), _stages(requests, k, beam), self._widths_for(requests)
        if self.prompts is not None and key not in self._replays:
            held = [(size, widths.tokens) for size, _, widths in self._replays]
            if not self.prompts.may_capture((key[0], key[2].tokens), held):
                return self._launch(requests, beam)
        replay = self._graph(*key)
        # Outside the graph, whose first kernel would start 140 microseconds after a copy.
        replay.staging.upload(requests)
        return replay.run()

    def _download(
        self, indices: list[int], requests: list[PackedRequest], found: Found, id_slots: Tensor | None
    ) -> Pass:
        tensors = list(found) if id_slots is None else [*found, id_slots[found.rows]]  # -1 is a row too
        columns, cells, estimated = list[dict[str, int]](), None, False
        if any([one.fields for one in requests]):
            places: dict[str, int] = {}
            for one in requests:
                names = filter(self._columns.__contains__, map(field_name, one.fields or ()))
                columns.append({name: places.setdefault(name, len(places)) for name in names})
            estimated = _wants_estimates(requests)
            if places:  # in the stream, so that no feed comes between the results and their cells
                cells = _to_host(self.pipeline.eligibility.cells_at([self._columns[one] for one in places], found.rows))
        outputs = list(map(_to_host, tensors))
        done = None if self._stream is None else self._stream.record_event()
        return Pass(indices, outputs, estimated, columns, cells, done)


def _to_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)


def _has_graphs(backend: Backend, device: torch.device) -> bool:
    return backend == "triton" and device.type == "cuda"


def _wants_estimates(requests: list[PackedRequest]) -> bool:
    return any(one.estimates for one in requests if one.fields)


def _stages(requests: list[PackedRequest], k: int, beam: int) -> Stages:
    decode, search = any(r.decode for r in requests), any(r.search for r in requests)
    rank, cap = any(r.rank for r in requests), any(r.cap for r in requests)
    return Stages(k, decode, search, rank, cap, names_candidates(requests), beam, _wants_estimates(requests))
