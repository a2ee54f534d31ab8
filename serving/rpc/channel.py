"""Calls between two processes: typed MessagePack over a socket, with each reply matched to its call.

A feature declares its commands beside its own code, as subclasses of `Command`.
"""

import asyncio
import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast, get_args, get_type_hints

import msgspec
import numpy as np

from silvergrace.errors import InputError
from silvergrace.serving.limits import HttpError

Result = TypeVar("Result")

_HEADER = struct.Struct("<IBQ")  # of a frame: its body's length, its kind, and the number of its call
_CALL, _RESULT, _FAILURE, HEARTBEAT = range(4)


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """A value that crosses a socket under the name of its class."""


class Command(Message, Generic[Result]):
    """A message that is answered with a `Result`, or with a `Failure`."""


class Failure(Message):
    """The reply to a command that failed, with the HTTP status that a client should get."""

    status: int
    message: str

    @classmethod
    def of(cls, error: InputError | HttpError) -> "Failure":
        return cls(error.status if isinstance(error, HttpError) else 400, str(error))

    def error(self) -> HttpError:
        return HttpError(self.status, self.message)


DISCONNECTED = Failure(503, "The model stopped, and is restarting. Try again later.")


def unwrap(reply: Result | Failure) -> Result:
    if isinstance(reply, Failure):
        raise reply.error()
    return reply


def _read_vector(kind: type, data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.float32).copy()  # torch wants to be able to write


_encode = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode
_decoder_of = functools.partial(msgspec.msgpack.Decoder, dec_hook=_read_vector)
_failures = _decoder_of(Failure)


@functools.cache
def _result_decoder(command: Any) -> msgspec.msgpack.Decoder:
    return _decoder_of(*get_args(command.__orig_bases__[0]))


class Caller(msgspec.Struct):
    """The return address of one call."""

    channel: "Channel"
    number: int

    def send(self, result: Any) -> None:
        self.channel._write(_FAILURE if isinstance(result, Failure) else _RESULT, self.number, _encode(result))

    def send_when_done(self, result: asyncio.Future[Any]) -> None:
        result.add_done_callback(lambda _: self.send(result.result()))
        result.add_done_callback(lambda _: self.channel.flush())


Handler = Callable[[Any, Any], None]  # given a `Caller` and a message


class Channel(asyncio.Protocol):
    """One end of a connection, which makes calls and takes them. Messages arrive in the order sent.

    The annotation of the handler's last parameter lists the messages that this end takes. Any other closes it.
    """

    def __init__(self, handler: Handler | None = None) -> None:
        self._handler = handler or (lambda *_: self.close())
        self._decoder = _decoder_of(list(get_type_hints(handler).values())[-2] if handler else None)
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._numbers = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        self.pending: dict[int, tuple[asyncio.Future[Any], msgspec.msgpack.Decoder]] = {}  # the calls not yet answered
        self.closed: asyncio.Future[None] = self._loop.create_future()  # by either end
        self.on_replies: Callable[[], None] = lambda: None  # called after `pending` may have shrunk

    def call(self, command: Command[Result]) -> asyncio.Future[Result | Failure]:
        """Sends a command. Its reply is `DISCONNECTED` if the connection has closed, or closes first."""
        reply = self._loop.create_future()
        if self.closed.done():
            reply.set_result(DISCONNECTED)
        else:
            self._write(_CALL, number := next(self._numbers), _encode(command))
            self.pending[number] = reply, _result_decoder(type(command))
        return reply

    def send(self, message: Message) -> None:
        """Sends a message that has no reply."""
        self._write(_CALL, 0, _encode(message))

    def flush(self) -> None:
        """Writes now what would otherwise go out, in one write, after this turn of the event loop."""
        data, self._outgoing = self._outgoing, bytearray()
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
        for number in list(self.pending):
            self._resolve(number, DISCONNECTED)
        self.on_replies()

    def data_received(self, data: bytes) -> None:
        self._incoming += data
        frames, at = [], 0
        with memoryview(self._incoming) as view:
            while (start := at + _HEADER.size) <= len(view):
                length, kind, number = _HEADER.unpack_from(view, at)
                if start + length > len(view):
                    break
                at = start + length
                if kind != HEARTBEAT:
                    frames.append((kind, number, self._decoder_for(kind, number).decode(view[start:at])))
        del self._incoming[:at]
        for kind, number, body in frames:
            if kind == _CALL:
                self._handler(Caller(self, number), body)
            else:
                self._resolve(number, body)
        self.on_replies()

    def _decoder_for(self, kind: int, number: int) -> msgspec.msgpack.Decoder:
        return self._decoder if kind == _CALL else self.pending[number][1] if kind == _RESULT else _failures

    def _resolve(self, number: int, result: Any) -> None:
        if not (reply := self.pending.pop(number)[0]).done():  # its caller may have given up
            reply.set_result(result)

    def _write(self, kind: int, number: int, body: bytes) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing += _HEADER.pack(len(body), kind, number)
        self._outgoing += body
