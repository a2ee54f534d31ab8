"""Batches a worker's requests, and keeps the device fed."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from silvergrace.errors import InputError
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.fields import read_fields
from silvergrace.runtime.index import IndexSnapshot, Prepared
from silvergrace.runtime.running import Running
from silvergrace.serving import limits
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc.channel import Caller, Failure
from silvergrace.serving.worker.attributes import KnownAttributes
from silvergrace.serving.worker.commands import Infer, InferResult, Stale, encode_fields
from silvergrace.serving.worker.fair_queue import FairQueue, Queued

Reply = InferResult | Stale | Failure

_ON_DEVICE = 2  # batches: one runs, and the next starts without waiting for the host
_NARROW_SLOT = 2  # words. Sending wider ids costs the one worker more than finding them costs the many front ends.


class QueuedRequest(Queued):
    """A request, and where its result goes."""

    caller: Caller
    command: Infer
    prepared: Prepared | None = None  # once the worker has encoded it


class RunningBatch(NamedTuple):
    """A batch that the device has been given."""

    requests: list[QueuedRequest]
    done: Callable[[], bool]
    replies: Iterator[Reply]  # which wait for nothing once it is done
    began: float


class Batcher:
    """Runs as one batch whatever came while the device was busy, and waits for no more."""

    def __init__(self, engine: Engine, name: str, version: str) -> None:
        self._engine, self._name, self._version = engine, name, version
        self._queue = FairQueue[QueuedRequest]()
        self._running: deque[RunningBatch] = deque()
        self._arrived = asyncio.Event()
        self._ended = 0  # batches
        self._slice = (0.0, 0.0)  # when the last batch of heavy requests began and ended
        # A CPU does the work within `submit`, and the sockets must be served meanwhile.
        self._thread = ThreadPoolExecutor(1) if engine.device.type == "cpu" else None
        self._stages = {stage: series(metrics.STAGES, name, version, stage) for stage in ("encode", "queue", "model")}
        self._sizes = series(metrics.BATCH_SIZE, name, version)
        self.attributes = KnownAttributes(engine.module.codec)
        sizes = engine.snapshot.executor.prompts
        self._usual_prompt = 0 if sizes is None else sizes.usual[-1]

    def receive(self, caller: Caller, command: Infer) -> None:
        cost = command.cost + limits.prompt_cost(self._prompt_length(command)) if self._usual_prompt else command.cost
        one = QueuedRequest(self._queue.call_of(caller.channel, command.sent, command.count), cost, caller, command)
        if command.packed is not None and command.request is not None:  # its turn had come when an edit overtook it
            one.call.begun = True
        # The device works meanwhile. A heavy one waits for its turn, or a call of many would hold up the others.
        is_due = command.packed is None and cost <= limits.LIGHT_COST and not self._is_late(one)
        if not is_due or self._encode(one):
            self._queue.add(one)
            self._arrived.set()

    async def run(self) -> None:
        while True:
            while self._running and self._running[0].done():
                self._finish(self._running.popleft())
            if self._should_start() and (batch := self._queue.take(self._may_start)):
                await self._start(batch)
            if self._queue or self._running:
                await self._yield()
            else:
                self._arrived.clear()
                await self._arrived.wait()

    def progress(self) -> int | None:
        """A number that rises as batches end, or None when idle."""
        return self._ended if self._arrived.is_set() else None

    def _prepare(self, request: Request) -> Prepared:
        return self._engine.prepare_parsed(request)

    async def _yield(self) -> None:
        await asyncio.sleep(0)  # polls the GPU, as a thread that waited for it would then wait for the GIL

    def _should_start(self) -> bool:
        if not self._running:
            return bool(self._queue)
        return len(self._running) < _ON_DEVICE and self._queue.may_follow(len(self._running[-1].requests))

    def _prompt_length(self, command: Infer) -> int:
        """The tokens that a pretrained decoder reads: its prompt, and a beam for each candidate unless it searches."""
        if (packed := command.packed) is not None:
            return len(packed.tokens) + (len(packed.candidates) if packed.wide and not packed.search else 0)
        request = command.request
        assert request is not None
        prompt = len(request.prompt_ids or ()) or self._usual_prompt
        return 0 if request.mode == "ann" else prompt + len(request.candidates or ())

    def _is_late(self, one: QueuedRequest) -> bool:
        """Whether it has waited too long, not counting one slice of heavy requests, which a CPU may take seconds over.

        A call that has begun is never late, or a long one would fail on an idle host, and waste what was done.
        """
        sent, (began, ended) = one.command.sent, self._slice
        waited = time.monotonic() - sent
        return waited > limits.QUEUE_SECONDS + max(ended - max(began, sent), 0) and not one.call.begun

    def _may_start(self, one: QueuedRequest) -> bool:
        """Whether a request whose turn has come joins the batch. If not, it is answered here."""
        if self._is_late(one):
            series(metrics.SHED, "deadline").inc()
            one.caller.send(Failure(503, "The host is overloaded: the request waited too long. Try again later."))
            return False
        if one.command.packed is None and one.prepared is None and not self._encode(one):
            return False
        self._stages["queue"].observe(time.monotonic() - one.command.sent)
        return True

    def _encode(self, one: QueuedRequest) -> bool:
        """Encodes a request that its front end could not. A bad one is answered here."""
        began, request = time.monotonic(), one.command.request
        assert request is not None
        try:
            one.prepared = self._prepare(request)
        except Exception as error:
            one.caller.send(request_failure(error))
            return False
        self.attributes.names.count(request.user, self._name, self._version)
        self._stages["encode"].observe(time.monotonic() - began)
        return True

    async def _start(self, batch: list[QueuedRequest]) -> None:
        began = time.monotonic()
        try:
            if self._thread is None:
                running, replies = self._submit(batch)
            else:
                running, replies = await asyncio.wrap_future(self._thread.submit(self._submit, batch))
        except Exception as error:
            if self._engine.device.type == "cuda":
                # Raises if only a new process can use the GPU. Waiting for the device would break an upsert's capture.
                torch.cuda.default_stream(self._engine.device).synchronize()
            if len(batch) == 1:
                batch[0].caller.send(request_failure(error))
                return
            for one in batch:
                await self._start([one])
        else:
            self._running.append(RunningBatch(batch, running.done, replies, began))

    def _submit(self, batch: list[QueuedRequest]) -> tuple[Running, Iterator[Reply]]:
        with self._engine.lock:
            snapshot = self._engine.snapshot
            packed = [self._packed_for(snapshot, one) for one in batch]
            is_narrow = snapshot.slots is not None and snapshot.slots.size(1) <= _NARROW_SLOT
            with_slots = is_narrow or any([one.prepared is not None for one in batch])
            running = snapshot.submit_packed([one for one in packed if one is not None], with_slots)
        return running, _replies(batch, packed, running, snapshot)

    def _packed_for(self, snapshot: IndexSnapshot, one: QueuedRequest) -> PackedRequest | None:
        """The request in the snapshot's vocabulary, or None if only its front end can give that."""
        packed, request = one.command.packed, one.command.request
        if one.prepared is not None:
            one.prepared = self._engine.refresh(one.prepared)
        elif packed is not None and packed.generation == snapshot.encoding.generation:
            return packed
        elif request is not None:  # which was accepted, so a column that has since gone is null
            one.prepared = self._engine.prepare_parsed(request, lenient=True)
        return None if one.prepared is None else one.prepared.encoded

    def _finish(self, running: RunningBatch) -> None:
        self._ended += 1
        if running.requests[0].cost > limits.LIGHT_COST:
            self._slice = running.began, time.monotonic()
        answered = 0
        for one, reply in zip(running.requests, running.replies, strict=True):
            one.caller.send(reply)
            answered += not isinstance(reply, Stale)
        if answered:  # before the replies leave, so that whoever has one finds it counted
            self._sizes.observe(answered)
            self._stages["model"].observe(time.monotonic() - running.began)
        for channel in {one.caller.channel for one in running.requests}:
            channel.flush()


def _replies(
    batch: list[QueuedRequest], packed: list[PackedRequest | None], running: Running, snapshot: IndexSnapshot
) -> Iterator[Reply]:
    found = iter(running.wait())
    for one, request in zip(batch, packed):
        if request is None:
            yield Stale()
            continue
        hits = next(found)
        ids: bytes | list[str]
        if are_rows := hits.slots is None and one.prepared is None:
            ids = hits.rows.astype(np.int32).tobytes()
        else:
            ids = snapshot.read_ids(hits.rows) if hits.slots is None else hits.slots.tobytes()
        fields = b"" if request.fields is None else encode_fields(read_fields(snapshot, request, hits))
        yield InferResult(request.mode, hits.scores.tobytes(), hits.sources.tobytes(), ids, are_rows, fields)


def request_failure(error: Exception) -> Failure:
    if isinstance(error, InputError):
        return Failure.of(error)
    log("request failed", logging.ERROR, error)
    return Failure(500, f"The model failed on this request ({type(error).__name__}).")
