"""The clients: an open loop of Poisson arrivals, each timed from when it was due.

They share the host's cores, so they send ready-made bytes and drop a response's body without copying it.
"""

import gc
import itertools
import math
import multiprocessing
import re
import select
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np

from benchmarks.loopback import HOST

SERIAL = "NNNNN, NNNNN"  # in a body, it stands for two numbers that no other request has

_HALF = 50_000  # the first number is below this, and the second below twice this
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_START_SECONDS = 0.3  # for every process to be handed its work, and to connect
_GRACE_SECONDS = 0.1  # after a load's end, in which what was due is still sent
_PATIENCE_SECONDS = 60
_HEAD_BYTES = 1024
_UNSENT, _LOST = 0, -1  # in place of a status

_late: Any = [0.0] * 64  # how many answers each process has had late. `start_clients` makes them share it.
_serials = itertools.count()


class Load(NamedTuple):
    """Requests at a rate. It ends early once one has failed or over 1% were later than `late_ms`, if that is finite."""

    rate: float
    settle_seconds: float  # not timed
    seconds: float
    late_ms: float = math.inf


class Outcome(NamedTuple):
    """The figures of one load."""

    qps: float  # of answers with status 200
    p50_ms: float
    p99_ms: float
    failed: int
    client_cores: float
    seconds: float  # that it lasted
    held: bool  # whether none failed, and the 99th percentile was under `late_ms`


class Clients(NamedTuple):
    """The processes that send the requests. A request that finds no connection free waits, with its clock running."""

    pool: Executor
    processes: int
    connections: int  # of each

    def apply(self, port: int, path: str, bodies: Sequence[bytes], load: Load) -> Outcome:
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}:{port}\r\nContent-Type: application/json\r\n".encode()
        messages = [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body) for body in bodies]
        whole = load.settle_seconds + load.seconds
        due = np.sort(np.random.default_rng(0).uniform(0, whole, math.ceil(load.rate * whole)))
        most_late = 0.01 * np.count_nonzero(due >= load.settle_seconds)
        _late[:], start = [0.0] * len(_late), time.monotonic() + _START_SECONDS
        count = self.processes
        running = [
            self.pool.submit(
                _Sender(at, count, load, most_late).run, port, self.connections, list(turns), due[at::count], start
            )
            for at, turns in enumerate(np.array_split(np.array(messages, object), count))
        ]
        answers, cpu_seconds = zip(*(one.result() for one in running))
        due, came, status = np.concatenate(answers).T
        # A request that is still under way at the end has no part in the rate, but its wait counts.
        answered = np.count_nonzero((came >= load.settle_seconds) & (came < whole) & (status == 200))
        waits = (came - due)[(due >= load.settle_seconds) & (due <= came)]
        p50, p99 = map(float, 1000 * np.percentile(waits, [50, 99])) if len(waits) else (math.inf, math.inf)
        failed, lasted = int(np.count_nonzero((status != 200) & (status != _UNSENT))), float(came.max())
        held = not failed and p99 < load.late_ms and sum(_late) <= most_late
        return Outcome(answered / load.seconds, p50, p99, failed, sum(cpu_seconds) / lasted, lasted, bool(held))


@contextmanager
def start_clients(processes: int, connections: int) -> Iterator[Clients]:
    """Starts the clients, and waits for their imports, which take longer than a short load lasts."""
    global _late
    context = multiprocessing.get_context("spawn")
    _late = context.RawArray("d", processes)
    with ProcessPoolExecutor(processes, context, _get_ready, (context.Barrier(processes), _late)) as pool:
        list(pool.map(time.sleep, [0] * processes))  # a process starts when it is given work
        yield Clients(pool, processes, connections)


def numbered(text: str, serial: int) -> str:
    """The text with the two numbers of `serial` in place of `SERIAL`, at the same length."""
    return text.replace(SERIAL, _numbers(serial).decode())


def _numbers(serial: int) -> bytes:
    return b"%5d, %5d" % (serial % _HALF, _HALF + serial // _HALF)


def _get_ready(barrier: Barrier, late: Any) -> None:
    global _late
    _late = late
    gc.freeze()  # a collection that walked all of torch would pass for the host's latency
    barrier.wait(_PATIENCE_SECONDS)


class _Connection:
    __slots__ = ("head", "left", "request", "socket", "status")

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self.socket, self.request = connection, -1
        self.head, self.left, self.status = b"", 0, 0  # `left` is of the body's bytes, once the head has come

    def read(self, sink: bytearray) -> int | None:
        """Reads what has come, and gives the status once all has."""
        if self.left:
            count = self.socket.recv_into(sink, 0, socket.MSG_TRUNC)  # by which TCP drops the bytes
            self.left -= count
            return _LOST if not count else None if self.left else self.status
        if not (data := self.socket.recv(_HEAD_BYTES)):
            return _LOST
        self.head += data
        if (end := self.head.find(b"\r\n\r\n")) < 0:
            return None
        length = _LENGTH.search(self.head, 0, end)
        assert length is not None, self.head
        self.status, self.left, self.head = int(self.head[9:12]), end + 4 + int(length[1]) - len(self.head), b""
        return None if self.left else self.status


class _Sender(NamedTuple):
    """One process's part in a load."""

    place: int
    processes: int
    load: Load
    most_late: float

    def run(
        self, port: int, count: int, messages: Sequence[bytes], due: np.ndarray, start: float
    ) -> tuple[np.ndarray, float]:
        """For each request, when it was due, when its answer came and its status. And the seconds of CPU."""
        with ExitStack() as stack:
            poller, connections = stack.enter_context(select.epoll()), {}
            for _ in range(count):
                opened = stack.enter_context(socket.create_connection((HOST, port), _PATIENCE_SECONDS))
                connections[opened.fileno()] = _Connection(opened)
                poller.register(opened, select.EPOLLIN)
            turns = itertools.cycle([message.partition(SERIAL.encode()) for message in messages])
            before = time.process_time()
            came, statuses = self._converse(poller, connections, turns, due.tolist(), start)
        return np.column_stack([due, came, statuses]), time.process_time() - before

    def _converse(
        self,
        poller: select.epoll,
        connections: dict[int, _Connection],
        turns: Iterator[tuple[bytes, bytes, bytes]],
        due: list[float],
        start: float,
    ) -> tuple[list[float], list[int]]:
        place, processes, load, most_late = self
        came, statuses, idle, sink = (
            [0.0] * len(due),
            [_UNSENT] * len(due),
            deque(connections.values()),
            bytearray(2**20),
        )
        sent, last, end = 0, len(due), load.settle_seconds + load.seconds + _GRACE_SECONDS
        while connections and (sent < last or len(idle) < len(connections)):
            now = time.monotonic() - start
            if now > end or sum(_late) > most_late:
                last = sent
            if now > end + _PATIENCE_SECONDS:
                raise TimeoutError("The host has stopped answering.")
            while sent < last and idle and due[sent] <= now:
                connection, (first, marked, rest) = idle.popleft(), next(turns)
                connection.request, sent = sent, sent + 1
                connection.socket.sendall(
                    first + _numbers(next(_serials) * processes + place) + rest if marked else first
                )
            for number, _ in poller.poll(max(due[sent] - now, 0) if sent < last and idle else 0.05):
                connection = connections[number]
                if (status := connection.read(sink)) is None:
                    continue
                if (request := connection.request) < 0:
                    raise ConnectionError("The host has closed an idle connection.")
                came[request], statuses[request], connection.request = time.monotonic() - start, status, -1
                if status != 200 and load.late_ms < math.inf:
                    _late[place] = math.inf
                elif 1000 * (came[request] - due[request]) >= load.late_ms and due[request] >= load.settle_seconds:
                    _late[place] += 1
                if status == _LOST:
                    poller.unregister(connections.pop(number).socket)
                else:
                    idle.append(connection)
        came[sent:] = [time.monotonic() - start] * (len(due) - sent)
        return came, statuses
