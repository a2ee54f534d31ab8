"""A front end's connection to one worker."""

import asyncio
import contextlib
import time

import numpy as np

from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.serving import limits
from silvergrace.serving.frontend import json_arrays
from silvergrace.serving.frontend.answers import count_sources, to_json
from silvergrace.serving.http.bodies import decode_request
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Channel, Failure
from silvergrace.serving.worker.commands import Infer, InferResult, Stale
from silvergrace.serving.worker.shared_codec import CodecClient, SharedCodec

Reply = InferResult | Stale | Failure


class WorkerClient:
    """Calls one version's worker. A request counts against its queue until it is answered, even if its client left."""

    def __init__(self, name: str, version: str, model_version: str) -> None:
        self.name, self.version = name, version
        self._model_version = model_version
        self._channel: Channel | None = None
        self._codecs: CodecClient | None = None
        self._calls = self._admitted = 0  # the HTTP calls under way that may use it, and their requests
        self._depth = series(metrics.QUEUE_DEPTH, name, version)
        self._stages = {stage: series(metrics.STAGES, name, version, stage) for stage in ("parse", "encode", "respond")}

    @property
    def ready(self) -> bool:
        return self._channel is not None and not self._channel.closed.done()

    async def connect(self, address: str) -> None:
        with contextlib.suppress(OSError):  # the worker has died, and new routes will follow its restart
            channel, codecs = await sockets.connect(address), CodecClient(address)
            if (codec := await codecs.latest()) is not None:  # loads the compiled loops for its tables
                json_arrays.strings(codec.encoding.id_tables(), np.frombuffer(bytes(4), np.int32))
                codec.encoding.ids.find([""])
            self._channel, self._codecs, channel.on_replies = channel, codecs, self._note_depth

    async def close(self) -> None:
        """Disconnects once the calls under way have ended, and the worker has answered what it holds."""
        if self._channel is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.PATIENCE_SECONDS):
                    while self._calls or self._channel.pending:
                        await asyncio.sleep(0.01)
            self._channel.close()
        self._codecs = None  # now, as the version's tables would wait for the garbage collector

    def enter(self) -> None:
        """Keeps the connection open for a call, whatever routes follow, until `leave`."""
        self._calls += 1

    def admit(self, count: int, call: int) -> None:
        """Raises unless it can take `count` requests now. That sheds the whole of their call, of `call` requests."""
        if self._channel is None or self._channel.closed.done():
            series(metrics.SHED, "unready").inc(call)
            raise HttpError(503, "The model is restarting. Try again later.")
        if max(len(self._channel.pending), self._admitted) + count > limits.HELD_REQUESTS:
            series(metrics.SHED, "queue_full").inc(call)
            raise HttpError(503, "The host is overloaded: its queue is full. Try again later.")
        self._admitted += count

    def leave(self, admitted: int) -> None:
        self._calls, self._admitted = self._calls - 1, self._admitted - admitted

    def parse(self, body: bytes) -> Request:
        began = time.monotonic()
        request = limits.parse_within(decode_request(body), len(body))
        self._stages["parse"].observe(time.monotonic() - began)
        return request

    async def codec(self) -> SharedCodec | None:
        return None if self._codecs is None else await self._codecs.latest()

    def encode(self, codec: SharedCodec, request: Request, again: bool) -> PackedRequest:
        """Raises InputError. If `again`, the request has been accepted, so a column that has since gone is null."""
        began = time.monotonic()
        packed = codec.encoding.encode(codec.encoding.checked(request), again)
        if not again:
            codec.attributes.count(request.user, self.name, self.version)
            self._stages["encode"].observe(time.monotonic() - began)
        return packed

    def send(self, command: Infer) -> asyncio.Future[Reply]:
        assert self._channel is not None, "`admit` comes first"
        reply = self._channel.call(command)
        self._note_depth()
        return reply

    def respond(
        self, reply: InferResult | Failure, codec: SharedCodec | None, k: int, fields: dict[str, str]
    ) -> bytes | HttpError:
        """The JSON of a response, or its error. It raises for a request that was shed, as that fails its whole call."""
        if isinstance(reply, Failure):
            if reply.status == 503:
                raise reply.error()
            return reply.error()
        began = time.monotonic()
        text = to_json(reply, self._model_version, () if codec is None else codec.encoding.id_tables(), **fields)
        self._stages["respond"].observe(time.monotonic() - began)
        series(metrics.WANTED, self.name, self.version, reply.mode).inc(k)
        for source, count in count_sources(reply).items():
            series(metrics.RESULTS, self.name, self.version, reply.mode, source).inc(count)
        return text

    def _note_depth(self) -> None:
        assert self._channel is not None
        self._depth.set(len(self._channel.pending))
