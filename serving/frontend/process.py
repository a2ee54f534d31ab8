"""The routes of the inference port, and the main function of a process that serves them."""

import asyncio
import contextlib
import gc
import json
import socket
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from silvergrace.serving import limits
from silvergrace.serving.frontend import answers, calls, open_inference
from silvergrace.serving.frontend.exposures import ExposureLog
from silvergrace.serving.frontend.router import Router
from silvergrace.serving.frontend.routes import Routes
from silvergrace.serving.frontend.statistics import ReadStatistics, Version
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.http import access, openapi
from silvergrace.serving.http.bodies import form_data, read_bytes
from silvergrace.serving.http.openapi import route, routes_of
from silvergrace.serving.http.ports import application, drain, json_reply, start_server
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc.channel import Caller, Channel, unwrap
from silvergrace.serving.rpc.sockets import open_channel
from silvergrace.version import release

_MODELS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_READY, _INFER, _CONFIG, _STATS = (
    [f"{model}/{end}" for model in _MODELS] for end in ("ready", "infer", "config", "stats")
)
_PROBES = {"/ping", "/v2/health/live", "/v2/health/ready", *_READY}
_PREDICTIONS = ("/predictions/{name}", "/predictions/{name}/{version}")
# Before the collector runs. Calls under way reach Python's 700, and their survivors bring on full collections.
_YOUNG_OBJECTS = 10_000


class InferenceRoutes:
    """The handlers of the inference port."""

    def __init__(self, router: Router, exposures: ExposureLog, supervisor: Channel) -> None:
        self._router, self._exposures, self._supervisor = router, exposures, supervisor
        self._tokens = access.tokens(access.INFERENCE_TOKEN)
        self._held_bytes = 0

    @route("POST PUT", *_PREDICTIONS, takes=openapi.REQUEST, gives=openapi.RESPONSE)
    async def predict(self, request: web.Request) -> web.Response:
        """Answer one request, which is the body, or the field `data` of a multipart form."""
        with self._memory() as hold:
            body = form_data(request, await read_bytes(request, arrived=hold))
            (result,), _ = await calls.answer(self._router, self._exposures, *_model(request), [body])
        if isinstance(result, HttpError):  # raising it itself would make a cycle with this frame, and keep the body
            raise HttpError(result.status, str(result))
        return web.Response(body=result, content_type="application/json")

    @route("POST", *_INFER, takes=openapi.TENSOR_REQUEST, gives=openapi.TENSOR_RESPONSE)
    async def infer(self, request: web.Request) -> web.Response:
        """Answer several requests. A bad one gets {"error": ...} in its place."""
        with self._memory() as hold:
            body = await read_bytes(request, arrived=hold)
            name = self._client(request).name
            call = open_inference.read_call(body, request.headers.get(open_inference.JSON_LENGTH))
            results, version = await calls.answer(self._router, self._exposures, *_model(request), call.requests)
        texts = [json.dumps({"error": str(one)}).encode() if isinstance(one, HttpError) else one for one in results]
        return await open_inference.write_reply(call, name, version, texts)

    @route("GET", "/ping")
    async def ping(self, request: web.Request) -> web.Response:
        """200 while every model's default version is warm, else 503."""
        return json_reply({"status": "Healthy"}) if self._router.ready else json_reply({"status": "Unhealthy"}, 503)

    @route("GET", "/v2/health/live")
    async def live(self, request: web.Request) -> web.Response:
        """200 while the host runs."""
        return json_reply({"live": True})

    @route("GET", "/v2/health/ready")
    async def ready(self, request: web.Request) -> web.Response:
        """As /ping."""
        return json_reply({"ready": self._router.ready}, 200 if self._router.ready else 503)

    @route("GET", *_READY)
    async def model_ready(self, request: web.Request) -> web.Response:
        """200 while this version is warm, else 503."""
        try:
            client = self._client(request)
        except HttpError as error:  # this route needs no token, so it lists no names
            raise HttpError(error.status, HTTPStatus(error.status).phrase) from None
        return json_reply({"name": client.name, "ready": client.ready}, 200 if client.ready else 503)

    @route("GET", "/v2")
    async def describe_server(self, request: web.Request) -> web.Response:
        """The server's name, release and extensions."""
        return json_reply({"name": "silvergrace", "version": release(), "extensions": open_inference.EXTENSIONS})

    @route("GET", *_MODELS)
    async def describe_model(self, request: web.Request) -> web.Response:
        """The model's loaded versions and its tensors."""
        return self._describe(self._client(request).name)

    @route("GET", *_CONFIG)
    async def configuration(self, request: web.Request) -> web.Response:
        """The model's tensors, in the form of Triton's configuration."""
        return json_reply({"name": self._client(request).name} | open_inference.CONFIG)

    @route("GET", *_STATS)
    async def model_statistics(self, request: web.Request) -> web.Response:
        """Triton's statistics of this version, or of each loaded one, since the host started."""
        name, version = _model(request)
        self._client(request)
        return await self._statistics([(name, one) for one in ([version] if version else self._router.versions(name))])

    @route("GET", "/v2/models/stats")
    async def all_statistics(self, request: web.Request) -> web.Response:
        """The same for every model."""
        if "stats" in (names := self._router.names()):  # this path is then that model's own
            return self._describe("stats")
        return await self._statistics([(name, version) for name in names for version in self._router.versions(name)])

    def admit(self, request: web.Request, path: str) -> None:
        if path not in _PROBES:
            access.check_token(request, self._tokens)

    def _describe(self, name: str) -> web.Response:
        tensors = {"inputs": [open_inference.INPUT], "outputs": [open_inference.OUTPUT]}
        return json_reply({"name": name, "versions": self._router.versions(name), "platform": "silvergrace", **tensors})

    async def _statistics(self, versions: list[Version]) -> web.Response:
        return json_reply({"model_stats": unwrap(await self._supervisor.call(ReadStatistics(versions)))})

    def _client(self, request: web.Request) -> WorkerClient:
        return self._router.find(*_model(request))

    @contextlib.contextmanager
    def _memory(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts bytes against the front end's share of memory, until the block ends."""
        sizes: list[int] = []

        def hold(size: int) -> None:
            sizes.append(size)
            self._held_bytes += size
            if self._held_bytes > limits.HELD_BYTES:
                series(metrics.SHED, "memory").inc()
                raise HttpError(503, "The host is overloaded: it holds too many large requests. Try again later.")

        try:
            yield hold
        finally:
            self._held_bytes -= sum(sizes)


def _model(request: web.Request) -> tuple[str, str | None]:
    return request.match_info["name"], request.match_info.get("version")


def _observe(path: str, status: int, seconds: float) -> None:
    series(metrics.RESPONSES, path, status).inc()
    series(metrics.LATENCY, path).observe(seconds)


async def run(control: socket.socket, listener: int, exposures_address: str, exposures_folder: str) -> None:
    """Follows the supervisor's routes until it closes `control` or dies, and then drains."""
    router, exposures = Router(), ExposureLog(Path(exposures_folder))
    await exposures.connect(exposures_address)
    inbox: asyncio.Queue[tuple[Caller, Routes] | None] = asyncio.Queue()

    def receive(caller: Caller, routes: Routes) -> None:
        inbox.put_nowait((caller, routes))

    supervisor = await open_channel(control, receive)
    supervisor.closed.add_done_callback(lambda _: inbox.put_nowait(None))
    server = None
    answers.warm_up()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    while (received := await inbox.get()) is not None:
        caller, routes = received
        await router.apply(routes)
        if server is None:  # not sooner, or one that replaces another would refuse the connections that waited for it
            handlers = InferenceRoutes(router, exposures, supervisor)
            app = application(routes_of("silvergrace inference", handlers), handlers.admit, _observe)
            server = await start_server(app, socket.socket(fileno=listener))
        caller.send(None)
    if server is not None:
        await drain(server)
    await exposures.close()
