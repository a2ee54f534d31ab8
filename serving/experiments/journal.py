"""A front end's exposures on their way to the state, each copied to a local file so that a kill loses none.

To wait for the database instead would put its commits into every request's latency. A file is locked while its front
end lives, and any other sends one that is not. The state counts a sender's records once, however often they come.
"""

import contextlib
import fcntl
import os
import re
import secrets
import struct
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from silvergrace.serving.experiments.schemas import Exposures

# One request: its experiment and user, when it began by `time.monotonic` and by `time.time`, its period and arm, its
# latency's bucket, and its hybrid results and fallbacks. Nobody sets the first clock, and the second outlives a reboot.
RECORD = struct.Struct("<qqddIBhII")
# In place of a bucket: the request failed, or the record's `results` counts requests that were not enrolled.
FAILED, DROPPED = -(2**15), -(2**15) + 1

RECORDS_AT_ONCE = 5000  # so that adding them up holds a front end only for a moment

_NAME = re.compile(r"(\d+)-(\d+)\.exposures")  # the sender, and the number of its first record in this file


class Batch:
    """The records that one sender has not seen stored yet."""

    def __init__(self, folder: Path, sender: int | None = None, first: int = 0) -> None:
        self._folder, self._sender, self._first = folder, secrets.randbits(63) if sender is None else sender, first
        self.records, self._is_own = bytearray(), sender is None
        self._file: int | None = None
        self._saved = self._stored = 0  # in bytes

    def __len__(self) -> int:
        return len(self.records) // RECORD.size

    def save(self) -> None:
        """Brings the file up to date. If the disk is full, the records are still sent from memory."""
        with contextlib.suppress(OSError), memoryview(self.records) as records:
            if self._file is None and records:
                self._folder.mkdir(0o700, exist_ok=True)
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._file is not None:
                self._saved += os.pwrite(self._file, records[self._saved :], self._saved)

    def parts(self) -> Iterator[Exposures]:
        """The records that remain, added up. To ask for the next part says that the last is stored."""
        while self._stored < (size := len(self) * RECORD.size):  # a kill may have cut the last record short
            end = min(self._stored + RECORDS_AT_ONCE * RECORD.size, size)
            first = self._first + self._stored // RECORD.size
            yield Exposures(self._sender, first, *_add_up(self.records[self._stored : end], self._is_own))
            self._stored = end
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()
        self.close()
        self._first, self.records, self._saved, self._stored = self._first + len(self), bytearray(), 0, 0

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    @classmethod
    def abandoned(cls, folder: Path) -> Iterator["Batch"]:
        """The batches that dead front ends have left. Close each."""
        names = []
        with contextlib.suppress(OSError):  # the folder comes and goes
            names = os.listdir(folder)
        for name in filter(None, map(_NAME.fullmatch, names)):
            if (batch := cls(folder, int(name[1]), int(name[2])))._take_over():
                yield batch

    def _take_over(self) -> bool:
        with contextlib.suppress(OSError):
            self._file = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            found = os.fstat(self._file)
            if found.st_size and found.st_uid == os.geteuid():  # an empty one may be about to be locked
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with open(self._file, "rb", closefd=False) as file:
                    self.records = bytearray(file.read())
                return True
        self.close()
        return False

    @property
    def _path(self) -> Path:
        return self._folder / f"{self._sender}-{self._first}.exposures"


def _add_up(records: bytearray, is_own: bool) -> tuple[list[Any], list[Any]]:
    """The `users` and the `counts` of an `Exposures`."""
    users: dict[tuple[int, int], tuple[int, int, float]] = {}
    counts: Counter[tuple[int, int, str, int]] = Counter()
    booted = time.time() - time.monotonic()
    for experiment, user, began, dated, period, arm, bucket, results, fallbacks in RECORD.iter_unpack(records):
        if bucket == DROPPED:
            counts[experiment, 0, "dropped", 0] += results
        elif dated:  # a power cut may leave zeros
            at = began if is_own else dated - booted
            seen = users.setdefault((experiment, user), (period, arm, at))
            if period < seen[0] or at < seen[2]:  # records are in the order of their calls' ends
                users[experiment, user] = *min(seen[:2], (period, arm)), min(seen[2], at)
            counts[experiment, arm, "requests", 0] += 1
            counts[(experiment, arm, "errors", 0) if bucket == FAILED else (experiment, arm, "latency", bucket)] += 1
            if results:
                counts[experiment, arm, "hybrid_results", 0] += results
                counts[experiment, arm, "fallbacks", 0] += fallbacks
    return [(*who, *where) for who, where in users.items()], [(*what, count) for what, count in counts.items()]
