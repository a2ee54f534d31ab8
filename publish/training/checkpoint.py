"""Training's progress on disk, so that a publish that was stopped goes on from its last epoch."""

import hashlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from silvergrace.publish.training import serialization
from silvergrace.version import release

T = TypeVar("T")

INTERVAL_SECONDS = 60.0  # so a short training writes nothing

log = logging.getLogger("silvergrace")


class Checkpoint:
    """Training's saved state: named entries of tensors and plain values. Without a path, nothing is written."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        self._saved = time.monotonic()
        self._ours = False

    def open(self, settings: object, *arrays: np.ndarray) -> None:
        """Takes up what an earlier run left, if that had the same settings and data."""
        if self._path is None:
            return
        digest = hashlib.sha256(repr((release(), settings, [array.shape for array in arrays])).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._entries = {"inputs": digest.hexdigest()}
        if not self._path.exists():
            return
        found = _load(self._path)
        if found is None:
            log.warning("%s is damaged, so training starts afresh.", self._path)
        elif found.get("inputs") != self._entries["inputs"]:
            log.warning("%s is from other data or settings, so training starts afresh.", self._path)
        else:
            log.info("Resuming from %s.", self._path)
            self._entries, self._ours = found, True

    def get(self, name: str) -> Any:
        return self._entries.get(name)

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Computes an entry only if it was not saved, as a GPU might not compute it alike twice."""
        if name not in self._entries:
            self._entries[name] = make()
        return self._entries[name]

    def put(self, name: str, entry: object) -> None:
        """Sets an entry, and writes the file if it is due. It is not copied, so put it again once it changes."""
        self._entries[name] = entry
        if time.monotonic() - self._saved >= INTERVAL_SECONDS:
            self.write()

    def write(self) -> None:
        if self._path is None:
            return
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                serialization.dump(self._entries, file)
            partial.replace(self._path)
            self._ours = True
        except OSError as error:
            log.warning("%s could not be written (%s). Training goes on without it.", self._path, error)
            partial.unlink(missing_ok=True)
        self._saved = time.monotonic()

    def close(self) -> None:
        """Frees the memory, and leaves the file."""
        self._entries = {}

    def discard(self) -> None:
        if self._path is not None and self._ours:
            self._path.unlink(missing_ok=True)


def _load(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            found = serialization.load(file)
    except (OSError, serialization.MalformedError):
        return None
    return found if isinstance(found, dict) else None
