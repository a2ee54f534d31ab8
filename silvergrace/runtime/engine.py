"""From requests to responses: `prepare` each, `submit` some together, and later ask for their `result`.

So a host can fail a bad request alone, and can prepare or finish one batch while the device works on another. Any
thread may take any step.
"""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from silvergrace.artifact import read
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.retriever import Retriever
from silvergrace.limits import MAX_K
from silvergrace.machine.devices import choose_backend, choose_device, require_on
from silvergrace.request.parsing import Request, parse_request
from silvergrace.request.response import SOURCE_NAMES, Response
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor
from silvergrace.runtime.fallbacks import warn_of_fallbacks
from silvergrace.runtime.fields import read_fields
from silvergrace.runtime.id_slots import read_slots
from silvergrace.runtime.index import IndexSnapshot, Prepared
from silvergrace.runtime.published import PublishedIndex
from silvergrace.runtime.running import Hits, Running

_SOLE_SOURCE = {name: np.broadcast_to(np.array(name, dtype=object), MAX_K) for name in ("ann", "generative")}


def mode_of(request: Prepared) -> str:
    return request.encoded.mode


class Pending(NamedTuple):
    """Requests that were submitted together."""

    requests: Sequence[Prepared]
    running: Running
    snapshot: IndexSnapshot
    model_version: str

    def result(self) -> list[Response]:
        """Waits for the device, and returns the responses in order."""
        return list(map(self._respond, self.requests, self.running.wait()))

    def ids(self, hits: Hits) -> list[str]:
        return self.snapshot.read_ids(hits.rows) if hits.slots is None else read_slots(hits.slots)

    def _respond(self, request: Prepared, hits: Hits) -> Response:
        ids, mode = self.ids(hits), mode_of(request)
        if mode == "hybrid":
            sources = SOURCE_NAMES.take(hits.sources)
            sources.flags.writeable = False
        else:
            sources = _SOLE_SOURCE[mode][: len(ids)]
        fields = read_fields(self.snapshot, request.encoded, hits)
        return Response(ids, hits.scores.copy(), sources, mode, self.model_version, fields)


class Engine:
    """One loaded model. Whoever holds `lock` sees no change to the catalog, and no other submission."""

    def __init__(
        self, path: str | os.PathLike[str], device: str | torch.device | None = None, backend: str = "auto"
    ) -> None:
        self.device = choose_device(device)
        self.backend = choose_backend(backend, self.device)
        self.manifest, module = read(os.fspath(path))
        self.module = retriever = cast(Retriever, module)
        warn_of_fallbacks(retriever, self.device, self.backend)
        size = sum(size for layer, size in self.manifest["sizes"]["bytes"].items() if layer.startswith("pipeline"))
        require_on(self.device, size, os.fspath(path), 'Use a GPU with more free memory, or the device "cpu".')
        executor = self.executor_for(retriever.pipeline.to(self.device))
        self.snapshot: IndexSnapshot = PublishedIndex(retriever, RequestEncoding(retriever.codec), executor)
        self.lock = threading.RLock()

    @property
    def encoding(self) -> RequestEncoding:
        return self.snapshot.encoding

    def executor_for(self, pipeline: Pipeline) -> Executor:
        return Executor(self.module, self.device, self.backend, pipeline)

    def prepare(self, raw: Mapping[str, Any]) -> Prepared:
        """Checks and encodes a request. Raises InputError for everything that can be wrong with it."""
        return self.prepare_parsed(parse_request(raw))

    def prepare_parsed(self, request: Request, lenient: bool = False) -> Prepared:
        """As `prepare`, for a parsed request. With `lenient`, a column that the catalog lacks is null in every item."""
        snapshot = self.snapshot
        return snapshot.encode(snapshot.encoding.checked(request), lenient)

    def submit(self, requests: Sequence[Prepared]) -> Pending:
        """Queues the requests. On a GPU this does not wait, unless it first has to capture a graph."""
        with self.lock:
            requests = list(map(self.refresh, requests))
            return Pending(requests, self.snapshot.submit(requests), self.snapshot, self.manifest["model_version"])

    def answer(self, requests: Sequence[Prepared]) -> list[Response]:
        return self.submit(requests).result()

    def refresh(self, request: Prepared) -> Prepared:
        """The request for the snapshot that serves now. It was accepted, so a column that has since gone is null."""
        return request if request.snapshot is self.snapshot else self.snapshot.encode(request.request, lenient=True)
