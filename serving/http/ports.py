"""A port's sockets and server, with its request ids and the form of its errors."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import random
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring.logs import log

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_BACKLOG = 2048
_USABLE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


@dataclasses.dataclass(slots=True)
class _Calls:
    under_way: int = 0
    draining: bool = False


_CALLS = web.AppKey("calls", _Calls)


def listen(host: str, port: int, option: str, count: int = 1) -> list[socket.socket]:
    """`count` sockets on one port, among which the kernel spreads connections."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        alone = socket.create_server(address, family=family, backlog=_BACKLOG)
        if count == 1:
            return [alone]
        with alone:  # it has shown that no other host shares the port
            address = alone.getsockname()
        return [socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True) for _ in range(count)]
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Change --host or {option}."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def json_reply(body: Any, status: int = 200) -> web.Response:
    """A JSON response, whose `body` may hold structs."""
    return web.Response(
        body=json.dumps(body, default=msgspec.to_builtins).encode(), status=status, content_type="application/json"
    )


def _as_http_error(error: Exception, request_id: str) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError):
        return HttpError(400, str(error))
    if isinstance(error, web.HTTPException):
        return HttpError(error.status, f"{error.reason}. GET /api-description lists this port's routes.")
    log("handler failed", logging.ERROR, error, request_id=request_id)
    return HttpError(500, "The host failed. Its log has the details, under this response's X-Request-ID.")


def _error_reply(request: web.Request, error: HttpError) -> web.Response:
    body: dict[str, Any] = {"code": error.status, "type": error.kind, "message": str(error)}
    reply = json_reply({"error": str(error)} if request.path.startswith("/v2") else body, error.status)
    reply.headers.update(_ADVICE.get(error.status, {}))
    return reply


def application(
    routes: Iterable[web.RouteDef],
    admit: Callable[[web.Request, str], None],
    observe: Callable[[str, int, float], None] | None = None,
) -> web.Application:
    """A port's application. `admit` may refuse a request, and `observe` gets its route, status and seconds."""
    calls = _Calls()

    @web.middleware
    async def around(request: web.Request, handler: Handler) -> web.StreamResponse:
        began = time.monotonic()
        resource = request.match_info.route.resource
        route = "other" if resource is None else resource.canonical
        given = request.headers.get("X-Request-ID", "")
        request_id = given if _USABLE_ID.fullmatch(given) else random.randbytes(16).hex()  # which needs no system call
        calls.under_way += 1
        try:
            admit(request, route)
            reply = await handler(request)
        except Exception as error:
            reply = _error_reply(request, _as_http_error(error, request_id))
            if isinstance(error, web.HTTPMethodNotAllowed):
                reply.headers["Allow"] = error.headers["Allow"]
            if request.content.exception():  # else aiohttp would read on, and log the same error as unhandled
                request.content.feed_eof()
                reply.force_close()
            if reply.status != 503:  # an overloaded host has no time to write a line for each
                log("refused", logging.WARNING, request_id=request_id, route=route, status=reply.status)
        finally:
            calls.under_way -= 1
        if calls.draining:
            reply.force_close()
        reply.headers["X-Request-ID"] = request_id
        if observe is not None:
            observe(route, reply.status, time.monotonic() - began)
        return reply

    app = web.Application(middlewares=[around])
    app[_CALLS] = calls
    app.add_routes(routes)
    return app


async def start_server(
    app: web.Application, listener: socket.socket, patience: float = limits.PATIENCE_SECONDS
) -> web.AppRunner:
    """Serves an application until the runner's `cleanup`, which gives the calls under way `patience` seconds."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=patience)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    return runner


async def drain(runner: web.AppRunner) -> None:
    """Stops a server once its calls have ended. `cleanup` alone would drop a body that is still arriving."""
    calls = runner.app[_CALLS]
    calls.draining = True
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.PATIENCE_SECONDS):
            for site in runner.sites:
                await site.stop()
            while calls.under_way:
                await asyncio.sleep(0.01)
            await runner.cleanup()
