"""What a process has seen of a database's commits, by which it tells that the database has lost some."""

import secrets
import threading
from typing import NamedTuple

from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import FOLLOWED
from silvergrace.serving.storage.location import DatabaseUrl
from silvergrace.serving.storage.postgres.connections import Queries
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION

_TOKEN_BYTES, _KEPT_TOKENS = 6, 256  # which fit in their row


class Head(NamedTuple):
    """A partition's last commit. Each has a random token, as a database that is restored gives its numbers again."""

    state: str  # the state's random id
    count: int  # type: ignore[assignment]
    tokens: bytes  # of the latest commits, newest first

    def next(self) -> "Head":
        tokens = secrets.token_bytes(_TOKEN_BYTES) + self.tokens[: _TOKEN_BYTES * (_KEPT_TOKENS - 1)]
        return Head(self.state, self.count + 1, tokens)

    def includes(self, other: "Head") -> bool | None:
        """Whether the other commit is this one or led to it. None if too many have followed to tell."""
        if self.state != other.state or (later := self.count - other.count) < 0:
            return False
        if later >= _KEPT_TOKENS:
            return None
        return self.tokens.startswith(other.tokens[:_TOKEN_BYTES], later * _TOKEN_BYTES)


class History:
    """The latest head of each partition that any thread has met."""

    def __init__(self, url: DatabaseUrl) -> None:
        self._url, self._lock = url, threading.Lock()
        self.heads: dict[str, Head] = {}
        self._is_lost = False

    def lost(self) -> HttpError:
        self._is_lost = True
        return HttpError(
            503,
            f"{self._url} lacks changes that were acknowledged: it was emptied, replaced or restored. Put the latest "
            "back. To go on from what it holds now, stop every host that uses it, and then start them.",
        )

    def check(self, database: Queries, partition: str | None = None) -> dict[str, Head]:
        """Reads the heads, and raises unless they include all that was seen before. A snapshot begins with this.

        An experiment's counts stop no ad, so their loss does not stop the hosts.
        """
        earlier = dict(self.heads)
        rows = database.execute("SELECT partition, version, state, count, tokens FROM commits").fetchall()
        if any(row[1] != SCHEMA_VERSION for row in rows):
            raise HttpError(503, f"{self._url} has been upgraded by a newer silvergrace. Upgrade this one too.")
        heads = {name: Head(*head) for name, _, *head in rows}
        if not heads.keys() >= {*FOLLOWED, partition or FOLLOWED[0]}:
            raise self.lost()
        for name in earlier.keys() & FOLLOWED:
            if (found := heads[name].includes(earlier[name])) is False or (found is None and self._is_lost):
                raise self.lost()
        self._is_lost = False
        for name, head in heads.items():
            self.note(name, head)
        return heads

    def note(self, partition: str, head: Head) -> None:
        with self._lock:
            if partition not in self.heads or self.heads[partition].count < head.count:
                self.heads[partition] = head

    def claim(self) -> str:
        """What this host has seen, as a session's name. Other sessions can read that, whatever became of the tables."""
        heads = [self.heads[partition] for partition in FOLLOWED]
        return " ".join(["silvergrace", heads[0].state, *(str(head.count) for head in heads)])

    def check_claims(self, database: Queries, is_made: bool) -> None:
        """Raises if a running host has seen more than the database holds."""
        query = "SELECT application_name FROM pg_stat_activity WHERE datname = current_database()"
        names = database.execute(f"{query} AND application_name ~ '^silvergrace [0-9a-f]+( [0-9]+){{3}}$'").fetchall()
        heads = self.check(database) if is_made else {}
        for (name,) in names:
            _, state, *counts = name.split()
            for partition, count in zip(FOLLOWED, counts):
                if not heads or heads[partition].state != state or heads[partition].count < int(count):
                    raise self.lost()
