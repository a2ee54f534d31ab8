"""A real PostgreSQL in a temporary folder, on a free port of loopback, and a proxy that can fail in front of it."""

import contextlib
import socket
import threading

import pytest


@pytest.fixture(scope="session")
def postgres():
    from benchmarks.postgres import Postgres  # here, so that other tests run without psycopg

    with Postgres(durable=False) as server:
        yield server


@pytest.fixture
def database_url(postgres):
    """An empty database. Its URL has a password."""
    return postgres.url(postgres.make_database())


class Proxy:
    """Passes connections on to a server of the tests, until it is told to fail them."""

    def __init__(self, port):
        self._port, self._listener, self._sockets = port, socket.create_server(("127.0.0.1", 0)), set()
        self.port = self._listener.getsockname()[1]
        self.flowing, self.refusing = threading.Event(), False  # while it does not flow, connections hang
        self.at_commit = None  # "before" or "after": it cuts the connection of the next change there
        self.on_cut = lambda: None
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def url(self, direct):
        return direct.replace(f":{self._port}/", f":{self.port}/")

    def cut(self, sockets=None):
        for one in list(sockets or self._sockets):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.refusing = True
        self.flowing.set()
        self.cut([self._listener, *self._sockets])
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self._listener.accept()[:1], daemon=True).start()

    def _connect(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            self._sockets |= (pair := {client, server})
            for one in pair:
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = threading.Event()
            (back := threading.Thread(target=self._pump, args=(server, client, doomed), daemon=True)).start()
            self._pump(client, server, doomed)
            back.join()
            self._sockets -= pair

    def _pump(self, source, target, doomed):
        with contextlib.suppress(OSError):
            while not self.refusing and (data := source.recv(2**16)) and self.flowing.wait():
                if doomed.is_set():
                    break
                if self.at_commit and b"; COMMIT" in data:
                    when, self.at_commit = self.at_commit, None
                    doomed.set()
                    self.on_cut()
                    if when == "before":
                        break
                target.sendall(data)
        self.cut([source, target])


@pytest.fixture
def proxy(postgres):
    with contextlib.closing(Proxy(postgres.port)) as proxy:
        yield proxy
