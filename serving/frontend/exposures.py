"""A front end's side of experiments: it enrols requests, counts them, and sends the counts to the supervisor."""

import asyncio
import dataclasses
import math
import time
from collections import Counter

from silvergrace.request.parsing import Request
from silvergrace.serving import limits
from silvergrace.serving.experiments.assignment import assign, user_key
from silvergrace.serving.experiments.schemas import LATENCY_STEP, Arm, Experiment, Exposures
from silvergrace.serving.frontend.answers import count_sources
from silvergrace.serving.frontend.worker_client import Reply
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.rpc import sockets
from silvergrace.serving.rpc.channel import Failure
from silvergrace.serving.worker.commands import InferResult


@dataclasses.dataclass(slots=True)
class Exposure:
    """One request that is enrolled in an experiment."""

    experiment: int
    position: int  # of its arm
    arm: Arm
    fields: dict[str, str]  # for its response
    began: float
    seconds: float = 0
    reply: Reply | None = None

    def note_reply(self, reply: asyncio.Future[Reply]) -> None:
        """Stops the clock as the reply comes, so that a slow arm in the same call does not add to it."""
        if not reply.cancelled() and self.reply is not reply.result():
            self.reply, self.seconds = reply.result(), time.monotonic() - self.began


class ExposureLog:
    """A buffer of exposures. One batch at a time is on its way to the disk, so a slow disk fills only this."""

    def __init__(self) -> None:
        self._users: dict[tuple[int, int], tuple[int, int, float]] = {}
        self._counts: Counter[tuple[int, int, str, int]] = Counter()
        self._sending = asyncio.Lock()

    def enrol(self, experiment: Experiment, request: Request, began: float) -> Exposure | None:
        """Assigns a request to an arm. Who stays out is settled before the arm is known, so it biases nothing."""
        if not request.user_id or request.mode is not None or not request.rank:
            return None
        key = user_key(experiment.salt, request.user_id)
        position = assign(key, experiment.periods[-1].weights)
        if len(self._users) < limits.BUFFERED_USERS or (experiment.id, key) in self._users:
            self._users.setdefault((experiment.id, key), (len(experiment.periods) - 1, position, began))
        else:
            self._drop(experiment.id, position)
        arm = experiment.arms[position]
        return Exposure(experiment.id, position, arm, {"experiment": experiment.name, "arm": arm.name}, began)

    def count(self, exposure: Exposure, delivered: bool) -> None:
        counts, experiment, arm, reply = self._counts, exposure.experiment, exposure.position, exposure.reply
        counts[experiment, arm, "requests", 0] += 1
        if not delivered or not isinstance(reply, InferResult):
            counts[experiment, arm, "errors", 0] += 1
            return
        counts[experiment, arm, "latency", round(math.log(max(exposure.seconds * 1000, 0.001), LATENCY_STEP))] += 1
        if reply.mode == "hybrid":
            counts[experiment, arm, "hybrid_results", 0] += len(reply.sources)
            counts[experiment, arm, "fallbacks", 0] += count_sources(reply)["ann"]

    async def connect(self, address: str) -> None:
        self._channel = await sockets.connect(address)
        self._sender = asyncio.create_task(self._keep_sending())

    async def close(self) -> None:
        """Returns once all is on disk, or the supervisor has gone."""
        await self._send()
        self._sender.cancel()
        self._channel.close()

    async def _keep_sending(self) -> None:
        while True:
            await asyncio.sleep(limits.FLUSH_SECONDS)
            await self._send()

    async def _send(self) -> None:
        async with self._sending:
            if not (self._users or self._counts) or self._channel.closed.done():
                return
            users, counts, self._users, self._counts = self._users, self._counts, {}, Counter()
            rows = [(*who, *where) for who, where in users.items()]
            reply = await self._channel.call(Exposures(rows, [(*what, count) for what, count in counts.items()]))
            if isinstance(reply, Failure):
                self._counts.update(counts)  # which are few, so they can wait for the disk to recover
                for who, where in users.items():  # which wait only for a database that is away, and while there is room
                    if reply.status == 503 and (who in self._users or len(self._users) < limits.BUFFERED_USERS):
                        self._users[who] = where
                    else:
                        self._drop(who[0], where[1])

    def _drop(self, experiment: int, arm: int) -> None:
        self._counts[experiment, arm, "dropped", 0] += 1
        metrics.DROPPED.inc()
