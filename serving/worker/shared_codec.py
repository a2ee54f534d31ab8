"""How a worker's codec reaches its front ends, and how they learn that an edit has replaced it.

The worker keeps the present generation in a word of shared memory, which it changes before an edit is acknowledged. A
front end reads that word for each call, so it never judges a request by a catalog that its caller knows to be past.

The codec lies in memory that has no name, which the kernel frees with its last user. Each edit makes a new generation,
of which a front end fetches only the parts that changed. A packed request names its generation. If an edit overtakes
it, the front end packs it again and sends the request too, so that the worker can encode it after another.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import mmap
import os
import socket
import threading
import time
from collections.abc import Iterable
from typing import cast

from silvergrace.layers.codec.packed_text import hash_bytes
from silvergrace.runtime.encoding.parts import Cache, Part
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.encoding.users import CACHED_NAMES
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.shared_parts import PartReceiver, PartSender, receive_file, send_file

_SECONDS = 10  # that a transfer may stall, and that pass before one which failed is tried again


class AttributeNames(Part):
    """The user attributes that a model reads. It ignores the others, so only a metric shows that one is misspelt."""

    def __init__(self, in_features: set[str], in_rules: set[int]) -> None:
        """`in_rules` are hashes."""
        self._in_features, self._in_rules = in_features, in_rules
        self._known = Cache[str, bool](CACHED_NAMES)

    def count(self, names: dict[str, list[str]], model: str, version: str) -> None:
        """Adds a request's attributes to the metric."""
        try:
            known = sum(map(self._known.__getitem__, names))
        except KeyError:
            known = sum([self._known.keep(name, self._knows(name)) for name in names])
        series(metrics.ATTRIBUTES, model, version, "true").inc(known)
        if known < len(names):
            series(metrics.ATTRIBUTES, model, version, "false").inc(len(names) - known)

    def _knows(self, name: str) -> bool:
        return name in self._in_features or hash_bytes(list(name.partition("`")[0].encode())) in self._in_rules


@dataclasses.dataclass(eq=False)
class SharedCodec(Part):
    """All that a front end needs to encode requests, and to spell the ids of their results."""

    encoding: RequestEncoding
    attributes: AttributeNames


def _address_of(worker: str) -> str:
    """The codec's socket. Anyone can list it while the worker warms up, so it must not give the worker's away."""
    return f"silvergrace-{hashlib.sha256(worker.encode()).hexdigest()[:32]}"


class CodecServer:
    """A worker's side."""

    def __init__(self, address: str, codec: SharedCodec) -> None:
        """Serves from now on, beside the worker's own `address`."""
        self._sender, self._word = PartSender(), os.memfd_create("silvergrace-generation")
        os.truncate(self._word, 8)
        self._generation = memoryview(mmap.mmap(self._word, 0)).cast("q")
        self.prepare([codec])
        self.follow(codec)
        self._listener = sockets.bind(_address_of(address))
        self._is_open, self._thread = True, threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def prepare(self, parts: Iterable[Part]) -> None:
        """Shares parts that the next codec will have, so that no request waits for that."""
        with contextlib.suppress(OSError):  # which a transfer then meets too, and reports
            for part in parts:
                self._sender.share(part)

    def follow(self, codec: SharedCodec) -> None:
        self._codec = codec
        self._generation[0] = codec.encoding.generation

    def close(self) -> None:
        self._is_open = False
        self._listener.shutdown(socket.SHUT_RDWR)  # which ends a wait in `accept`
        self._thread.join()
        self._listener.close()
        os.close(self._word)

    def _serve(self) -> None:
        while self._is_open:
            try:
                with self._listener.accept()[0] as connection:
                    if sockets.is_ours(connection):
                        connection.settimeout(_SECONDS)
                        send_file(connection, self._word)
                        self._sender.send(connection, self._codec)
            except OSError as error:
                if self._is_open:
                    log("codec not sent", logging.WARNING, reason=str(error))
                    time.sleep(0.1)  # in case it is `accept` that fails


def share_codec(address: str, codec: SharedCodec) -> CodecServer | None:
    """Starts to serve a codec, unless only its worker can run it."""
    return None if codec.encoding.needs_torch else CodecServer(address, codec)


class CodecClient:
    """A front end's side. Without a codec, its requests go to the worker as they were parsed."""

    def __init__(self, address: str) -> None:
        self._address, self._receiver, self._fetching = _address_of(address), PartReceiver(), asyncio.Lock()
        self._codec: SharedCodec | None = None
        self._generation = memoryview(bytes(8)).cast("q")
        self._retry_at = 0.0

    async def latest(self) -> SharedCodec | None:
        """A codec that has every edit acknowledged so far. It waits only if there has been one since the last call."""
        wanted = self._generation[0]
        if self._lacks(wanted) and time.monotonic() >= self._retry_at:
            async with self._fetching:
                if self._lacks(wanted) and time.monotonic() >= self._retry_at:
                    await self._refresh()
        return None if self._lacks(wanted) else self._codec

    def _lacks(self, generation: int) -> bool:
        return self._codec is None or self._codec.encoding.generation < generation

    async def _refresh(self) -> None:
        try:
            self._codec = await asyncio.to_thread(self._fetch)
        except ConnectionRefusedError:  # the worker shares none, or has died
            self._codec, self._retry_at = None, float("inf")
        except OSError as error:
            log("codec not received", logging.WARNING, reason=str(error))
            self._retry_at = time.monotonic() + _SECONDS

    def _fetch(self) -> SharedCodec:
        with sockets.dial(self._address) as connection:
            connection.settimeout(_SECONDS)
            with open(receive_file(connection)[1], "rb") as word:
                self._generation = memoryview(mmap.mmap(word.fileno(), 0, prot=mmap.PROT_READ)).cast("q")
            return cast(SharedCodec, self._receiver.receive(connection))
