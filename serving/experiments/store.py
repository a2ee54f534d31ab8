"""The exposures and outcomes of experiments, in the state."""

import asyncio
import bisect
import functools
import itertools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from silvergrace.errors import InputError
from silvergrace.serving.experiments.analysis import Counts, analyse
from silvergrace.serving.experiments.assignment import user_key
from silvergrace.serving.experiments.population import TOTAL, USER, period_starts
from silvergrace.serving.experiments.schemas import MOST_METRICS, Analysis, Experiment, Exposures, Outcome, Receipt
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Caller, Channel, Failure
from silvergrace.serving.storage.interface import EXPERIMENTS, Connection
from silvergrace.serving.storage.state import State
from silvergrace.text.messages import shown
from silvergrace.text.times import DAY_DIGITS, to_seconds

BEFORE_START = -1  # the time of outcomes that can never count, so that they add up in one row for their user

_SECOND, _DAY = 10**6, 86_400 * 10**6
_ROWS_AT_ONCE = 2000  # so that reading them keeps the GIL from a pause only for a moment
_Key = tuple[int, int, str | None]  # an outcome's metric, user and id
_KEYS_AT_ONCE = 100  # in a query
_CLAIMED = 'SELECT * FROM outcome_ids WHERE metric = ? AND "user" = ? AND id = ?'
_EXPOSE = """
INSERT INTO exposures VALUES (?, ?, ?, ?, ?) ON CONFLICT (experiment, "user") DO UPDATE SET
    period = CASE WHEN excluded.period < exposures.period THEN excluded.period ELSE exposures.period END,
    arm = CASE WHEN excluded.period < exposures.period THEN excluded.arm ELSE exposures.arm END,
    at = CASE WHEN excluded.at < exposures.at THEN excluded.at ELSE exposures.at END
WHERE excluded.period < exposures.period OR excluded.at < exposures.at
"""
_COUNT = """
INSERT INTO counts VALUES (?, ?, ?, ?, ?)
ON CONFLICT (experiment, arm, name, bucket) DO UPDATE SET count = counts.count + excluded.count
"""
_ADVANCE = """
INSERT INTO senders VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET latest = excluded.latest
WHERE senders.latest < excluded.latest
"""
# A first exposure only ever moves earlier, so an outcome that follows a stored one counts for good, and is dated back
# to that or to the start of its period. Any other keeps its time, as a front end may still hold an earlier exposure.
_ADD = """
INSERT INTO outcomes VALUES (?, ?, coalesce((
    SELECT CASE WHEN at < ? THEN ? ELSE at END FROM exposures WHERE experiment = ? AND "user" = ? AND at <= ?
), ?), ?, ?) ON CONFLICT (metric, "user", at)
DO UPDATE SET total = outcomes.total + excluded.total, count = outcomes.count + excluded.count
"""
_METRICS = "SELECT name, id FROM metrics WHERE experiment = ?"
_USERS = 'SELECT "user", period, arm, at FROM exposures WHERE experiment = ?'
_COUNTS = "SELECT arm, name, bucket, count FROM counts WHERE experiment = ?"
_TOTALS = 'SELECT "user", at, total, count FROM outcomes WHERE metric = ?'


class ExperimentStore:
    """Stores the front ends' exposures and the callers' outcomes, and analyses them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._analyser = ThreadPoolExecutor(1)  # one at a time, as each holds every user in memory
        self._queued: dict[int, tuple[Experiment, Future[Analysis]]] = {}  # each experiment's last

    async def listen(self, address: str) -> asyncio.Server:
        """Takes batches of exposures from the front ends."""
        return await sockets.listen(address, lambda: Channel(self._receive))

    async def record(self, experiment: Experiment, outcomes: list[Outcome]) -> Receipt:
        arrived = time.monotonic()

        def add(database: Connection) -> Receipt:
            waited = round((time.monotonic() - arrived) * _SECOND)
            return _add_outcomes(experiment, outcomes, self._state.storage.now() - waited, database)

        return await self._state.commit(EXPERIMENTS, add)

    async def analyse(self, experiment: Experiment) -> Analysis:
        """An analysis that begins after the call. Calls that wait together share one."""
        queued = self._queued.get(experiment.id)
        if queued is None or queued[0] != experiment or queued[1].running() or queued[1].done():
            queued = self._queued[experiment.id] = experiment, self._analyser.submit(self._analyse, experiment)
        return await asyncio.shield(asyncio.wrap_future(queued[1]))

    def _receive(self, caller: Caller, batch: Exposures) -> None:
        def reply(written: asyncio.Future[None]) -> None:
            if error := written.exception():
                log("exposures delayed", logging.ERROR, reason=str(error))
            caller.send(Failure(getattr(error, "status", 500), str(error)) if error else None)

        self._state.commit(EXPERIMENTS, functools.partial(self._add_exposures, batch)).add_done_callback(reply)

    def _add_exposures(self, batch: Exposures, database: Connection) -> None:
        if not database.execute(_ADVANCE, (batch.sender, batch.first)).rowcount:
            return
        # Replicas' clocks differ, so times are the state's. The wait for it makes an exposure a little early, and an
        # outcome's arrival a little late, so that an outcome is never dated before the request that caused it.
        offset = self._state.storage.now() - round(time.monotonic() * _SECOND)
        database.executemany(_EXPOSE, [(*user, offset + round(began * _SECOND)) for *user, began in batch.users])
        database.executemany(_COUNT, batch.counts)

    def _analyse(self, experiment: Experiment) -> Analysis:
        with self._state.storage.snapshot(EXPERIMENTS) as database:
            users = _by_key(database.execute(_USERS, (experiment.id,)), USER)
            counts: Counts = {}
            for arm, name, bucket, count in database.execute(_COUNTS, (experiment.id,)):
                counts.setdefault((arm, name), {})[bucket] = count
            metrics = dict(database.execute(_METRICS, (experiment.id,)).fetchall())

            def read(name: str) -> np.ndarray:
                return _by_key(database.execute(_TOTALS, (metrics.get(name, 0),)), TOTAL)  # ids begin at 1

            return analyse(experiment, users, counts, metrics, read)


def _by_key(cursor: Any, kind: np.dtype) -> np.ndarray:
    """A query's rows, in order of their key. PostgreSQL would be slower to sort them, and SQLite has them so."""
    pages = itertools.takewhile(len, map(cursor.fetchmany, itertools.repeat(_ROWS_AT_ONCE)))
    rows = np.frombuffer(b"".join(np.fromiter(page, kind, len(page)).tobytes() for page in pages), kind)
    return rows if (rows["key"][1:] >= rows["key"][:-1]).all() else rows.take(np.argsort(rows["key"]))


def _time_of(given: str | float, place: int) -> int:
    """The last microsecond that an outcome's time may mean. A whole second or a date may hold its user's exposure."""
    try:
        at = round(to_seconds(given) * _SECOND)
    except InputError as error:
        raise InputError(f"field outcomes[{place}].time: {error}") from None
    text = str(given).strip()
    is_day = int(text) in range(*DAY_DIGITS) if text.isdecimal() else isinstance(given, str) and ":" not in text
    return at + next((span - 1 for span in [_DAY] * is_day + [_SECOND] if at % span == 0), 0)


def _add_outcomes(experiment: Experiment, outcomes: list[Outcome], arrival: int, database: Connection) -> Receipt:
    """Adds to the users' totals. Outcomes meet exposures again in the analysis, so either may be stored first."""
    times = [arrival if one.time is None else _time_of(one.time, place) for place, one in enumerate(outcomes)]
    metrics = dict(database.execute(_METRICS, (experiment.id,)).fetchall())
    new = {outcome.metric for outcome in outcomes} - metrics.keys()
    for name in new & experiment.ratios.keys():
        parts = " and ".join(map(shown, experiment.ratios[name]))
        raise InputError(f"field metric: {shown(name)} is a ratio. Send outcomes of {parts}.")
    (last,) = database.execute("SELECT coalesce(max(id), 0) FROM metrics").fetchone()
    metrics |= {name: id for id, name in enumerate(new, last + 1)}
    if len(metrics) > MOST_METRICS:
        raise InputError(f"field metric: an experiment has at most {MOST_METRICS} metrics. Use fewer names.")
    database.executemany("INSERT INTO metrics VALUES (?, ?, ?)", [(metrics[one], experiment.id, one) for one in new])
    keys = [
        (
            metrics[one.metric],
            user_key(experiment.salt, str(one.user_id).strip()),
            None if one.id is None else str(one.id),
        )
        for one in outcomes
    ]
    claims, fresh = _unclaimed(database, list({key for key in keys if key[2] is not None})), []
    database.executemany("INSERT INTO outcome_ids VALUES (?, ?, ?)", claims)
    starts = [BEFORE_START, *period_starts(experiment)]
    for key, outcome, at in zip(keys, outcomes, times):
        if outcome.id is None or key in claims:
            claims.discard(key)
            at = BEFORE_START if at < starts[1] else at
            start = starts[bisect.bisect(starts, at) - 1]
            fresh.append(
                (*key[:2], start, start, experiment.id, key[1], at, at, outcome.value, int(outcome.value != 0))
            )
    database.executemany(_ADD, fresh)
    return Receipt(len(fresh), len(outcomes) - len(fresh))


def _unclaimed(database: Connection, keys: list[_Key]) -> set[_Key]:
    """Those that `outcome_ids` lacks. It asks for many at a time, as the database may be across a network."""
    unclaimed = set(keys)
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[first : first + _KEYS_AT_ONCE]
        query = " UNION ALL ".join([_CLAIMED] * len(some))
        unclaimed.difference_update(database.execute(query, [field for key in some for field in key]))
    return unclaimed
