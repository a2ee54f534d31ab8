"""The exposures and outcomes of experiments, in the state."""

import asyncio
import functools
import logging

import numpy as np

from silvergrace.errors import InputError
from silvergrace.serving.experiments.analysis import TOTAL, USER, Counts, analyse
from silvergrace.serving.experiments.assignment import user_key
from silvergrace.serving.experiments.schemas import Analysis, Experiment, Exposures, Outcome, Receipt
from silvergrace.serving.monitoring.logs import log
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Caller, Channel, Failure
from silvergrace.serving.storage.interface import EXPERIMENTS, Connection
from silvergrace.serving.storage.state import State

MOST_METRICS = 100  # of one experiment

_Key = tuple[int, int, str | None]  # an outcome's metric, user and id
_KEYS_AT_ONCE = 100  # in a query
_CLAIMED = 'SELECT * FROM outcome_ids WHERE metric = ? AND "user" = ? AND id = ?'
_EXPOSE = """
INSERT INTO exposures VALUES (?, ?, ?, ?) ON CONFLICT (experiment, "user")
DO UPDATE SET period = excluded.period, arm = excluded.arm WHERE excluded.period < exposures.period
"""
_COUNT = """
INSERT INTO counts VALUES (?, ?, ?, ?, ?)
ON CONFLICT (experiment, arm, name, bucket) DO UPDATE SET count = counts.count + excluded.count
"""
_ADD = """
INSERT INTO outcomes VALUES (?, ?, ?) ON CONFLICT (metric, "user") DO UPDATE SET total = outcomes.total + excluded.total
"""
_METRICS = "SELECT name, id FROM metrics WHERE experiment = ?"
_USERS = 'SELECT "user", period, arm FROM exposures WHERE experiment = ? ORDER BY "user"'
_COUNTS = "SELECT arm, name, bucket, count FROM counts WHERE experiment = ?"
_TOTALS = 'SELECT "user", total FROM outcomes WHERE metric = ?'


class ExperimentStore:
    """Stores the front ends' exposures and the callers' outcomes, and analyses them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._analysing = asyncio.Lock()  # one at a time, as each holds every user in memory

    async def listen(self, address: str) -> asyncio.Server:
        """Takes batches of exposures from the front ends."""
        return await sockets.listen(address, lambda: Channel(self._receive))

    async def record(self, experiment: Experiment, outcomes: list[Outcome]) -> Receipt:
        return await self._state.commit(EXPERIMENTS, functools.partial(_add_outcomes, experiment, outcomes))

    async def analyse(self, experiment: Experiment) -> Analysis:
        async with self._analysing:
            return await asyncio.to_thread(self._analyse, experiment)

    def _receive(self, caller: Caller, batch: Exposures) -> None:
        def reply(written: asyncio.Future[None]) -> None:
            if error := written.exception():
                log("exposures dropped", logging.ERROR, reason=str(error))
            caller.send(Failure(getattr(error, "status", 500), str(error)) if error else None)

        self._state.commit(EXPERIMENTS, functools.partial(_add_exposures, batch)).add_done_callback(reply)

    def _analyse(self, experiment: Experiment) -> Analysis:
        with self._state.storage.snapshot(EXPERIMENTS) as database:
            users = np.fromiter(database.execute(_USERS, (experiment.id,)), USER)
            counts: Counts = {}
            for arm, name, bucket, count in database.execute(_COUNTS, (experiment.id,)):
                counts.setdefault((arm, name), {})[bucket] = count
            metrics = sorted(database.execute(_METRICS, (experiment.id,)))
            totals = ((name, np.fromiter(database.execute(_TOTALS, (metric,)), TOTAL)) for name, metric in metrics)
            return analyse(experiment, users, counts, totals)


def _add_exposures(batch: Exposures, database: Connection) -> None:
    database.executemany(_EXPOSE, batch.users)
    database.executemany(_COUNT, batch.counts)


def _add_outcomes(experiment: Experiment, outcomes: list[Outcome], database: Connection) -> Receipt:
    """Adds to the users' totals. Outcomes meet exposures only in the analysis, so either may come first."""
    metrics = dict(database.execute(_METRICS, (experiment.id,)).fetchall())
    new = {outcome.metric for outcome in outcomes} - metrics.keys()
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
    for key, outcome in zip(keys, outcomes):
        if outcome.id is None or key in claims:
            claims.discard(key)
            fresh.append((*key[:2], outcome.value))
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
