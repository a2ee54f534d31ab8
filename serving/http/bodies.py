"""Reading the body of a call, within limits of size and time."""

import asyncio
import re
from collections.abc import Callable
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.text.json_lines import decode_object

Body = TypeVar("Body")

_PART_HEADER_BYTES = 4096
_MAY_END_A_KEY = re.compile(rb':(?<=["\s]:)')

_decode_object = msgspec.json.Decoder(dict).decode


async def read_bytes(
    request: web.Request, most: int = limits.BODY_BYTES, arrived: Callable[[int], None] = lambda size: None
) -> bytes:
    """The body of a call. `arrived` is given the size of each piece, and may refuse the call."""
    check_size(request.content_length or 0, most)
    chunks, size, content = [], 0, request.content
    while not content.at_eof():
        try:
            chunk = content.read_nowait() or await asyncio.wait_for(content.readany(), limits.PATIENCE_SECONDS)
        except TimeoutError:
            raise HttpError(408, "The body stopped arriving.") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
            error.__traceback__ = None  # `content` keeps the error, so the chunks would wait for the garbage collector
            raise HttpError(400, "The body is cut short, or does not fit its Content-Encoding.") from None
        check_size(size := size + len(chunk), most)
        arrived(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def check_size(size: int, most: int) -> None:
    if size > most:
        raise HttpError(413, f"The body is over {most >> 20} MB. Send less in one call.")


def form_data(request: web.Request, body: bytes) -> bytes:
    """The one field of a multipart form, under either of TorchServe's names. Any other body is returned as it is.

    aiohttp's own reader of forms would bypass the limits of `read_bytes`.
    """
    if (kind := request.headers.get("Content-Type", ""))[:19].lower() != "multipart/form-data":
        return body
    header = Message()
    header["Content-Type"] = kind
    parts = (b"\r\n" + body).split(b"\r\n--" + header.get_boundary("").encode(errors="replace"), 3)
    if len(parts) == 3 and parts[2].startswith(b"--"):
        head, _, content = parts[1].partition(b"\r\n\r\n")
        part = BytesHeaderParser().parsebytes(head[:_PART_HEADER_BYTES].lstrip())
        if part.get_param("name", header="Content-Disposition") in ("data", "body"):
            return content
    raise InputError("a form must be whole, with the request as its only field, `data`: curl -F data=@request.json.")


def decode_request(body: bytes) -> dict[str, Any]:
    """As `decode_body`, and sooner for a usual request. msgspec would let the last of two equal keys win."""
    try:
        request = _decode_object(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return decode_body(body)
    keys = len(request) + sum([len(value) for value in request.values() if type(value) is dict])
    return request if keys == len(_MAY_END_A_KEY.findall(body)) else decode_body(body)


def decode_body(body: bytes) -> dict[str, Any]:
    try:
        body.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start + 1} is not valid text. Send JSON in UTF-8.") from None
    return decode_object(body, "Send one whole JSON object, and nothing else.")


async def read_json(request: web.Request, kind: type[Body]) -> Body:
    """The body of a management call, decoded in a thread as `kind`."""
    return await asyncio.to_thread(_decode, await read_bytes(request), kind)


def _decode(body: bytes, kind: type[Body]) -> Body:
    try:
        decoded = msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the body is wrong: {str(error)[:400]}. GET /api-description gives its form.") from None
    decode_object(body)  # refuses a field that is given twice
    return decoded
