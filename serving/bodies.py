"""Reading the body of a call, within limits of size and time."""

import asyncio
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from silvergrace.errors import InputError
from silvergrace.json_lines import decode_object
from silvergrace.serving import limits
from silvergrace.serving.limits import Refusal

Body = TypeVar("Body")


async def next_chunk(request: web.Request) -> bytes:
    try:
        return request.content.read_nowait() or await asyncio.wait_for(
            request.content.readany(), limits.PATIENCE_SECONDS
        )
    except TimeoutError:
        raise Refusal(408, "The body stopped arriving.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Refusal(400, "The body is cut short, or does not fit its Content-Encoding.") from None


def check_size(size: int, most: int = limits.BODY_BYTES) -> None:
    if size > most:
        raise Refusal(413, f"The body is over {most >> 20} MB. Send less in one call.")


async def read_json(request: web.Request, kind: type[Body], most: int = limits.BODY_BYTES) -> Body:
    """For the management port."""
    check_size(request.content_length or 0, most)
    body = bytearray()
    while not request.content.at_eof():
        body += await next_chunk(request)
        check_size(len(body), most)
    return await asyncio.to_thread(_decode, bytes(body), kind)


def _decode(body: bytes, kind: type[Body]) -> Body:
    try:
        decoded = msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the body is wrong: {str(error)[:400]}. GET /api-description gives its form.") from None
    decode_object(body)  # refuses a field that is given twice
    return decoded
