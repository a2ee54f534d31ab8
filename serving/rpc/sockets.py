"""The Unix sockets between the host's processes, which only its own user can use.

Those that listen are in Linux's abstract namespace, so they need no disk and no cleaner can remove them. Such a
socket has no permissions, so each end checks the other's user before it reads or writes.
"""

import asyncio
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from silvergrace.serving.rpc.channel import Channel, Handler

AnyChannel = TypeVar("AnyChannel", bound=Channel)

_CREDENTIALS = struct.Struct("iII")  # process, user and group


def new_address() -> str:
    return f"silvergrace-{secrets.token_hex(16)}"


def is_ours(connection: Any) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return user == os.geteuid()


class _Gate(asyncio.Protocol):
    """Hands a connection of our own user to a channel, and closes any other unread."""

    def __init__(self, accept: Callable[[], Channel]) -> None:
        self._accept = accept

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if is_ours(transport.get_extra_info("socket")):
            transport.set_protocol(channel := self._accept())
            channel.connection_made(transport)
        else:
            transport.close()


def bind(address: str) -> socket.socket:
    return socket.create_server(f"\0{address}", family=socket.AF_UNIX)


async def serve(listener: socket.socket, accept: Callable[[], Channel]) -> asyncio.Server:
    return await asyncio.get_running_loop().create_unix_server(lambda: _Gate(accept), sock=listener)


async def listen(address: str, accept: Callable[[], Channel]) -> asyncio.Server:
    return await serve(bind(address), accept)


async def connect(address: str) -> Channel:
    return await connect_as(address, Channel)


async def connect_as(address: str, new_channel: Callable[[], AnyChannel]) -> AnyChannel:
    return (await asyncio.get_running_loop().create_unix_connection(new_channel, sock=dial(address)))[1]


def dial(address: str) -> socket.socket:
    """Connects to a process of ours, or raises `OSError`. Anyone may take the address of one that has died."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(f"\0{address}")  # which a Unix socket does at once or not at all
        if not is_ours(connection):
            raise PermissionError(f"Another user listens on {address}.")
    except OSError:
        connection.close()
        raise
    return connection


async def open_channel(connection: socket.socket, handler: Handler | None = None) -> Channel:
    return (await asyncio.get_running_loop().create_unix_connection(lambda: Channel(handler), sock=connection))[1]
