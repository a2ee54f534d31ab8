"""What a database must provide to keep the state. tests/serving/storage/test_contract.py holds each one to it.

An implementation makes, checks and upgrades the tables, which `sqlite/schema.py` lists. Queries are written once, in
the SQL that SQLite and PostgreSQL share, with `?` for each value.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

# The partitions: groups of tables. A query or a transaction stays within one, and never waits for another's writer.
PARTITIONS = STATE, PAUSES, EDITS, EXPERIMENTS = "state.db", "pauses.db", "edits.db", "experiments.db"
FOLLOWED = STATE, PAUSES, EDITS  # those whose changes a host must apply
REPLICAS = "replicas"  # news that concerns only a host which waits for the others


class Contact(NamedTuple):
    """A host's last check-in."""

    id: str
    age: float  # in seconds, by the state's clock
    remaining: float  # for which it may still be answering requests
    status: bytes

    @property
    def live(self) -> bool:
        return self.remaining > 0


class Roster(NamedTuple):
    """The hosts that share a state, and the number of the last commit to each of the `FOLLOWED` partitions."""

    numbers: dict[str, int]
    contacts: list[Contact]


class Connection(Protocol):
    """Runs queries within a snapshot or a transaction."""

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Any:
        """Returns a DB-API cursor, whose rows are tuples."""

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class Reader(Protocol):
    """Reads a state from any process. It changes nothing, and neither waits for a host nor holds one up."""

    def snapshot(self, partition: str) -> AbstractContextManager[Connection]:
        """One moment of a state that a host has open, with every acknowledged change, or else an `HttpError`."""

    def checked_snapshot(self, partition: str) -> AbstractContextManager[Connection]:
        """One moment of any state, in the present schema. One that is absent or damaged is an `InputError`."""

    def now(self) -> int:
        """The time in Unix microseconds, by a clock that all who share the state agree on."""

    def watch(self, wake: Callable[[str], object]) -> Callable[[], None]:
        """Calls `wake` in a thread with news, such as a partition that has changed, until the result is called.

        It may miss any, so poll as well.
        """

    def close(self) -> None: ...


class Storage(Reader, Protocol):
    """A host's access to its state, for any thread. To open one that is damaged or in use is an `InputError`."""

    is_shared: bool  # whether several hosts may have it open. Otherwise its one host is never out of touch.
    local_folder: Path  # for what waits to be stored. It is not made, and this machine's next host is given the same.

    @property
    def is_made(self) -> bool:
        """False while making it is put off until the first change. It then reads as empty, and has no `Reader`."""

    def read(self, partition: str, query: str, *values: Any) -> list[Any]:
        """The rows of a short query, which sees every acknowledged change and waits for no transaction."""

    def transaction(self, partition: str) -> AbstractContextManager[Connection]:
        """A change that is durable once the block ends. A partition's transactions take turns, and are numbered.

        If the block raises, or the database fails, which is an `HttpError`, none of it ever takes effect, unless the
        message says that this is unknown. One of STATE also takes turns with other hosts' of PAUSES.
        """

    def number(self, partition: str) -> int:
        """The number of the partition's last commit that this host has made or met. It does not ask the database."""

    def exclusive(self, name: str) -> AbstractContextManager[Callable[[], None]]:
        """A lock that hosts take in turn. One that stops calling the result, every second or so, loses it unawares."""

    def check_in(self, id: str, max_stale: float, status: bytes, news: str | None = None) -> None:
        """Records that a host is live for `max_stale` seconds from now, and passes any `news` to those who watch."""

    def check_out(self, id: str) -> None:
        """Records that a host answers no more requests."""

    def roster(self) -> Roster: ...

    def verify(self) -> None:
        """Raises an `HttpError` if the next start would not find what this host has written."""
