"""A channel that closes when the other end falls silent."""

import asyncio
import logging
import socket

from silvergrace.serving import limits
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc.channel import HEARTBEAT, Channel, Handler

_BEATS = 10  # in `SILENT_SECONDS`


class HeartbeatChannel(Channel):
    """A channel between two ranks. Its heartbeats begin only with `beat`, as a process that still loads is silent."""

    _missed = 0

    def __init__(self, handler: Handler | None = None, beats_at_once: bool = False) -> None:
        super().__init__(handler)
        self._beats_at_once = beats_at_once

    @property
    def local_address(self) -> str:
        """The IP address by which this end reaches the other."""
        address = self._transport.get_extra_info("sockname")
        return address[0] if isinstance(address, tuple) else "127.0.0.1"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if (connection := transport.get_extra_info("socket")).family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._beats_at_once:
            self.beat()

    def data_received(self, data: bytes) -> None:
        self._missed = 0
        super().data_received(data)

    def beat(self) -> None:
        """Sends heartbeats from now on, and expects them.

        It counts its own beats and not seconds, so a process that was held up does not blame the other.
        """
        if self.closed.done():
            return
        if self._missed >= _BEATS:
            log("rank silent", logging.ERROR, seconds=limits.SILENT_SECONDS)
            self._transport.abort()
            return
        self._missed += 1
        self._write(HEARTBEAT, 0, b"")
        self._loop.call_later(limits.SILENT_SECONDS / _BEATS, self.beat)
