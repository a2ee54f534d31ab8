"""Edits as only a host makes them."""

import time
from pathlib import Path
from typing import NamedTuple

from silvergrace.catalog.reader.upserts import read_upserts
from silvergrace.live.changes import plan_deletes, plan_settling, plan_upserts
from silvergrace.live.edits import Change, HostEdits
from silvergrace.live.engine import LiveEngine
from silvergrace.live.times import VersionTimes


def upsert_leniently(engine, items):
    """As a version that is not the default takes an upsert: it withholds what it cannot serve."""
    catalog, version = engine.catalog, VersionTimes()
    rows = read_upserts(items, catalog.config.item_columns())
    published_rows = catalog.published.published_rows([row.item_id for row in rows])
    catalog.commit(
        catalog.prepare(plan_upserts(rows, {}, published_rows, version, 1, True).changes, version, strict=False)
    )


class Redated(NamedTuple):
    """A version whose publish began at `began`, of the same table as the file at `path`. It saves a publish."""

    path: Path
    began: int

    def __fspath__(self):
        return str(self.path)


def _load(version):
    engine = LiveEngine(version, "cpu")
    times = VersionTimes.of(engine.manifest)
    if isinstance(version, Redated):
        times = times._replace(published=version.began, after=version.began)
    return engine, times


class Recorded:
    """A host's log of one model's edits, without the host. It checks no row against the model."""

    def __init__(self, path):
        self._edits, self._last = {}, 0
        self.promote(path)

    def edits(self):
        return HostEdits(dict(self._edits), self._last, self._time(None))

    def promote(self, path):
        self._path, (self._default, self._times) = path, _load(path)
        ids = list(self._edits.keys() | self._default.catalog.published.folded_ids())
        self._note(plan_settling(ids, self._edits, self._listings(ids), self._times), self._last)

    def upsert(self, items, at=None):
        rows, at = read_upserts(items, self._default.catalog.config.item_columns()), self._time(at)
        published_rows = self._listings([row.item_id for row in rows])
        self._note(plan_upserts(rows, self._edits, published_rows, self._times, at, True).changes, at)

    def delete(self, ids, at=None):
        self._note(plan_deletes(ids, self._edits, self._listings(ids), self._times, at := self._time(at)), at)

    def engine(self, path=None):
        """A version, by default the default one, as a host would load it now."""
        (engine, times), changes = _load(path or self._path), [Change(*edit) for edit in self._edits.items()]
        engine.catalog.commit(engine.catalog.prepare(changes, times, strict=False))
        return engine

    def catalog(self, path=None):
        return self.engine(path).catalog

    def _listings(self, ids):
        return self._default.catalog.published.published_rows(ids)

    def _time(self, seconds):
        return round((seconds or time.time()) * 10**6)

    def _note(self, changes, at):
        self._edits.update(change[:2] for change in changes)
        self._last = at
