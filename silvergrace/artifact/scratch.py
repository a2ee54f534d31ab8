"""Where an artifact lies until it has been verified: a hidden folder beside its final place.

A folder, because torch names the archive's root after the file and a temporary file is its owner's alone. The writer
holds a lock in it, which the system lifts when the process dies. So a later publish can tell what was abandoned.
"""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _PARTIAL, _LOCK = ".publishing-", "model.partial", "lock"


@contextmanager
def partial_file(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder, Path(folder, _LOCK).open("w") as lock:
        with suppress(OSError):  # where a file system has no locks, nothing is cleared either
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(folder, _PARTIAL)


def clear_abandoned(parent: Path) -> None:
    """Removes what killed publishes left. A partial file appears only once its folder's lock is held."""
    for partial in list(parent.glob(f"{_PREFIX}*/{_PARTIAL}")):
        with suppress(OSError):  # still being written, just finished, or another user's
            with partial.with_name(_LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if partial.is_dir():  # a set of shards
                    shutil.rmtree(partial)
                else:
                    partial.unlink()
            partial.with_name(_LOCK).unlink()
            partial.parent.rmdir()
