"""Reading a state in PostgreSQL from any process. It needs only the right to read."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import msgspec
import psycopg

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import EDITS, EXPERIMENTS, STATE, Connection, Reader
from silvergrace.serving.storage.location import DatabaseUrl
from silvergrace.serving.storage.postgres import schema
from silvergrace.serving.storage.postgres.connections import Connections, Queries
from silvergrace.serving.storage.postgres.history import History

CHANNEL = "silvergrace"
BULKY = EDITS, EXPERIMENTS  # whose queries may take long
BULKY_SECONDS = 4 * limits.PATIENCE_SECONDS

_LISTEN_SECONDS = 1


def reason(error: psycopg.Error) -> str:
    """An error's first line. The others may quote a row."""
    return " ".join((error.diag.message_primary or str(error).partition("\n")[0]).split()).rstrip(".")


class PostgresReader(Reader):
    """Reads a database, and refuses it once it lacks a change that this has seen."""

    def __init__(self, url: DatabaseUrl) -> None:
        self.url, self._connections, self._history = url, Connections(url), History(url)

    def close(self) -> None:
        self._connections.close()

    @contextlib.contextmanager
    def snapshot(self, partition: str) -> Iterator[Connection]:
        # A reader may work for long between two queries, and holds no lock.
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0"
        with self._session(begin) as database:
            self._history.check(database, partition)
            if partition in BULKY:
                database.connection.patience = BULKY_SECONDS
            yield database
            database.run("COMMIT")  # a rollback would have psycopg forget its prepared statements

    @contextlib.contextmanager
    def checked_snapshot(self, partition: str) -> Iterator[Connection]:
        try:
            with self._session() as database:
                if not schema.is_made(database, self.url):
                    raise self._absent()
            with self.snapshot(partition) as snapshot:
                yield snapshot
        except HttpError as error:
            raise InputError(str(error)) from None

    def now(self) -> int:
        with self._session() as database:
            return database.execute("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint").fetchone()[0]

    def watch(self, wake: Callable[[str], object]) -> Callable[[], None]:
        stopped = threading.Event()

        def listen() -> None:
            while not stopped.is_set():
                with (
                    contextlib.suppress(psycopg.Error),
                    contextlib.closing(self._connections.connect().connection) as one,
                ):
                    one.execute(f"LISTEN {CHANNEL}")
                    wake(STATE)  # for what it has missed
                    while not stopped.is_set():
                        for news in one.notifies(timeout=_LISTEN_SECONDS):
                            wake(news.payload)
                        one.execute("")  # which fails if the server has fallen silent
                stopped.wait(_LISTEN_SECONDS / 4)

        threading.Thread(target=listen, daemon=True).start()
        return stopped.set

    def _absent(self) -> InputError:
        return InputError(f"{self.url} is not the state of a host. Give the database that `serve --state` names.")

    @contextlib.contextmanager
    def _session(self, first: str = "", outcome: str = "") -> Iterator[Queries]:
        """A connection whose errors become `HttpError`s, which end with `outcome`."""
        try:
            with self._connections.borrow(first) as database:
                yield database
        except psycopg.errors.UndefinedTable:
            raise self._history.lost() if self._history.heads else HttpError(503, str(self._absent())) from None
        except psycopg.errors.ProgramLimitExceeded:
            raise HttpError(400, f"An id or a name is too long for PostgreSQL: keep to 2,000 bytes.{outcome}") from None
        except psycopg.Error as error:
            passes = isinstance(error, psycopg.OperationalError | psycopg.InternalError | psycopg.InterfaceError)
            raise HttpError(503 if passes else 500, f"{self.url} cannot be used: {reason(error)}.{outcome}") from None
        except msgspec.DecodeError as error:
            raise HttpError(500, f"{self.url} holds a damaged row: {error}.{outcome}") from None
