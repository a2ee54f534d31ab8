"""A front end's side of experiments: it enrols requests, records them, and sends the records to the supervisor."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections import Counter
from pathlib import Path

from silvergrace.request.parsing import Request
from silvergrace.serving import limits
from silvergrace.serving.experiments.assignment import assign, user_key
from silvergrace.serving.experiments.journal import DROPPED, FAILED, RECORD, Batch
from silvergrace.serving.experiments.schemas import LATENCY_STEP, Arm, Experiment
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
    user: int
    period: int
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
    """Two batches of exposures: one fills while the other is on its way to the state."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._filling, self._sealed = folder, Batch(folder), Batch(folder)
        self._dropped: Counter[int] = Counter()  # by experiment
        self._sending = asyncio.Lock()

    def enrol(self, experiment: Experiment, request: Request, began: float) -> Exposure | None:
        """Assigns a request to an arm. Who stays out is settled before the arm is known, so it biases nothing."""
        if not request.user_id or request.mode is not None or not request.rank:
            return None
        if len(self._filling) >= limits.WAITING_EXPOSURES:  # no arm may answer a user of whom no record can be kept
            self._dropped[experiment.id] += 1
            metrics.DROPPED.inc()
            return None
        key = user_key(experiment.salt, request.user_id)
        arm = experiment.arms[position := assign(key, experiment.periods[-1].weights)]
        fields = {"experiment": experiment.name, "arm": arm.name}
        return Exposure(experiment.id, key, len(experiment.periods) - 1, position, arm, fields, began)

    def count(self, exposure: Exposure, delivered: bool) -> None:
        bucket, results, fallbacks, reply = FAILED, 0, 0, exposure.reply
        if delivered and isinstance(reply, InferResult):
            bucket = round(math.log(max(exposure.seconds * 1000, 0.001), LATENCY_STEP))
            if reply.mode == "hybrid":
                results, fallbacks = len(reply.sources), count_sources(reply)["ann"]
        when = exposure.began, time.time() - (time.monotonic() - exposure.began)
        self._filling.records += RECORD.pack(
            exposure.experiment, exposure.user, *when, exposure.period, exposure.position, bucket, results, fallbacks
        )

    def save(self) -> None:
        """Makes what has been counted outlive this process. Call it before the response is sent."""
        self._filling.save()

    async def connect(self, address: str) -> None:
        self._channel = await sockets.connect(address)
        self._sender = asyncio.create_task(self._keep_sending())

    async def close(self) -> None:
        """Returns once all is in the state, or is left in the folder for the next front end."""
        await self._send()
        self._sender.cancel()
        self._channel.close()
        for batch in (self._sealed, self._filling):
            batch.close()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    async def _keep_sending(self) -> None:
        while True:
            await asyncio.sleep(limits.FLUSH_SECONDS)
            await self._send()

    async def _send(self) -> None:
        async with self._sending:
            if not await self._store(self._sealed):
                return
            while self._dropped:
                experiment, count = self._dropped.popitem()
                self._filling.records += RECORD.pack(experiment, 0, 0, 0, 0, 0, DROPPED, min(count, 2**32 - 1), 0)
            self._filling, self._sealed = self._sealed, self._filling
            if await self._store(self._sealed):
                for batch in Batch.abandoned(self._folder):
                    with contextlib.closing(batch):
                        await self._store(batch)

    async def _store(self, batch: Batch) -> bool:
        for part in batch.parts():
            if isinstance(await self._channel.call(part), Failure):
                return False
        return True
