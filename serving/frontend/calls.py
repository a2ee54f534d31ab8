"""One call of the inference port: its requests go to their workers, and come back as JSON."""

import asyncio
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import cast

from silvergrace.errors import InputError
from silvergrace.request.parsing import Request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.serving import limits
from silvergrace.serving.frontend import statistics
from silvergrace.serving.frontend.exposures import Exposure, ExposureLog
from silvergrace.serving.frontend.router import Router
from silvergrace.serving.frontend.worker_client import Reply, WorkerClient
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.metrics import series
from silvergrace.serving.rpc.channel import Failure
from silvergrace.serving.worker.commands import Infer, Stale
from silvergrace.serving.worker.shared_codec import SharedCodec

_TIMED_OUT = Failure(503, "The model did not answer in time.")
_PARSED_IN_COST = 4096  # bytes


@dataclasses.dataclass(slots=True)
class _Job:
    place: int  # in its call
    client: WorkerClient
    request: Request
    cost: int
    exposure: Exposure | None = None
    codec: SharedCodec | None = None
    packed: PackedRequest | None = None  # by that codec


class Turns:
    """Cuts one call's work on the event loop into turns, between which other calls go on."""

    _spent = 0

    def is_over(self, cost: int) -> bool:
        """Whether to give way before doing work of this cost."""
        over = self._spent > 0 and self._spent + cost > limits.TURN_COST
        self._spent = cost if over else self._spent + cost
        return over


async def answer(
    router: Router, exposures: ExposureLog, name: str, version: str | None, bodies: Sequence[bytes]
) -> tuple[list[bytes | HttpError], str | None]:
    """Answers each request's JSON, and names the version if one had them all. If any is shed, it raises.

    All follow the routes that held when the call began.
    """
    call = _Call(router, exposures, name, version, len(bodies))
    try:
        return await call.answer(bodies)
    finally:
        call.end()


class _Call:
    def __init__(self, router: Router, exposures: ExposureLog, name: str, version: str | None, size: int) -> None:
        self._client, self._exposures, self._size, self._began = (
            router.find(name, version),
            exposures,
            size,
            time.monotonic(),
        )
        self._experiment = None if version else router.experiment(name)
        self._arms = [router.find(name, arm.version) for arm in self._experiment.arms] if self._experiment else []
        self._admitted = dict.fromkeys([self._client, *self._arms], 0)
        self._jobs: dict[int, _Job] = {}
        self._results: dict[int, bytes | HttpError] = {}
        self._is_answered, self._due = False, math.inf
        for client in self._admitted:
            client.enter()

    async def answer(self, bodies: Sequence[bytes]) -> tuple[list[bytes | HttpError], str | None]:
        if self._experiment is None:
            self._admit(self._client, self._size)  # an overloaded host has no time to parse
        turns = Turns()
        for place, body in enumerate(bodies):
            if turns.is_over(1 + len(body) // _PARSED_IN_COST):
                await asyncio.sleep(0)
            self._parse(place, body)
        jobs, version = list(self._jobs.values()), cast("str | None", self._client.version)
        if sum([len(job.request.filter) for job in jobs]) > limits.FILTERS_IN_CALL:
            self._jobs.clear()  # as no arm is to blame
            raise InputError(
                f"the filters of one call have at most {limits.FILTERS_IN_CALL:,} characters. Split this one."
            )
        if self._experiment is not None:
            loads = Counter(job.client for job in jobs)
            for client, count in loads.items():
                self._admit(client, count)
            version = None if len(loads) > 1 else next(iter(loads), self._client).version
        if stale := await self._run(await self._encode(jobs, False), False):
            await self._run(await self._encode(stale, True), True)
        self._is_answered = True
        return [self._results[place] for place in range(self._size)], version

    def end(self) -> None:
        for client, count in self._admitted.items():
            client.leave(count)
        seconds = time.monotonic() - self._began
        for place in range(self._size):
            job, delivered = self._jobs.get(place), self._is_answered and isinstance(self._results[place], bytes)
            statistics.count(self._client.name, (job.client if job else self._client).version, delivered, seconds)
            if job is not None and job.exposure is not None:
                self._exposures.count(job.exposure, delivered)
        if self._experiment is not None:
            self._exposures.save()

    def _admit(self, client: WorkerClient, count: int) -> None:
        client.admit(count, self._size)
        self._admitted[client] = count

    def _parse(self, place: int, body: bytes) -> None:
        client, experiment, exposure = self._client, self._experiment, None
        try:
            request = client.parse(body)
        except InputError as error:
            self._results[place] = HttpError(400, str(error))
            return
        if experiment is not None and (exposure := self._exposures.enrol(experiment, request, self._began)):
            client, request = self._arms[exposure.position], dataclasses.replace(request, mode=exposure.arm.mode)
        self._jobs[place] = _Job(place, client, request, limits.cost_of(request), exposure)

    async def _encode(self, jobs: list[_Job], again: bool) -> list[_Job]:
        """The jobs that are not refused, packed where their worker shares its codec."""
        accepted, turns = [], Turns()
        for job in jobs:
            if turns.is_over(job.cost):
                await asyncio.sleep(0)
            codec = await job.client.codec()
            try:
                job.codec, job.packed = codec, job.client.encode(codec, job.request, again) if codec else None
                accepted.append(job)
            except InputError as error:
                self._results[job.place] = HttpError(400, str(error))
        return accepted

    async def _run(self, jobs: list[_Job], again: bool) -> list[_Job]:
        """Gets the jobs' results, and returns those that an edit overtook.

        These go `again` with their requests, which the worker encodes itself if another edit does.
        """
        if not jobs:
            return []
        clients, replies, now = [job.client for job in jobs], [], time.monotonic()  # its own work is not waiting
        for job in jobs:
            request = job.request if again or job.packed is None else None
            replies.append(job.client.send(Infer(job.packed, request, job.cost, now, clients.count(job.client))))
            if job.exposure is not None:
                replies[-1].add_done_callback(job.exposure.note_reply)
        self._due = min(self._due, now + limits.PATIENCE_SECONDS)
        timer = replies[0].get_loop().call_later(self._due - now, _give_up, replies)
        stale, turns = [], Turns()
        try:
            for job, coming in zip(jobs, replies):
                if turns.is_over(job.cost):
                    await asyncio.sleep(0)
                if isinstance(reply := await coming, Stale):
                    stale.append(job)
                    continue
                if job.exposure is not None:
                    job.exposure.note_reply(coming)  # whose callback may still be to come
                fields = job.exposure.fields if job.exposure else {}
                self._results[job.place] = job.client.respond(reply, job.codec, job.request.k, fields)
        finally:
            timer.cancel()
        return stale


def _give_up(replies: list[asyncio.Future[Reply]]) -> None:
    if unanswered := [reply for reply in replies if not reply.done()]:
        series(metrics.SHED, "timeout").inc(len(replies))
    for reply in unanswered:
        reply.set_result(_TIMED_OUT)
