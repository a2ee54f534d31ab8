"""One call of the inference port: its requests go to their workers, and come back as JSON."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Sequence

from silvergrace.errors import InputError
from silvergrace.request.parsing import Request
from silvergrace.serving import limits
from silvergrace.serving.frontend import statistics
from silvergrace.serving.frontend.exposures import Exposure, ExposureLog
from silvergrace.serving.frontend.router import Router
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.limits import HttpError
from silvergrace.serving.monitoring import metrics
from silvergrace.serving.monitoring.metrics import series


@dataclasses.dataclass(slots=True)
class _Job:
    client: WorkerClient
    request: Request
    exposure: Exposure | None = None


async def answer(
    router: Router, exposures: ExposureLog, name: str, version: str | None, bodies: Sequence[bytes]
) -> tuple[list[bytes | HttpError], str | None]:
    """Answers each request's JSON, and names the version if one had them all. If any is shed, it raises.

    It sends them all before it first waits, so they follow the same routes, and `WorkerClient.close` sees them.
    """
    client, now = router.find(name, version), time.monotonic()
    jobs: dict[int, _Job] = {}
    results: list[bytes | HttpError] = []
    try:
        results, version = await _answer(router, exposures, client, bool(version), bodies, jobs)
        return results, version
    finally:
        seconds = time.monotonic() - now
        for index in range(len(bodies)):
            succeeded = bool(results) and isinstance(results[index], bytes)
            statistics.count(name, (jobs[index].client if index in jobs else client).version, succeeded, seconds)


async def _answer(
    router: Router,
    exposures: ExposureLog,
    client: WorkerClient,
    pinned: bool,
    bodies: Sequence[bytes],
    jobs: dict[int, _Job],
) -> tuple[list[bytes | HttpError], str | None]:
    """`pinned` is whether the call named its version, and `jobs` gets the requests that parse."""
    name, now = client.name, time.monotonic()
    experiment = None if pinned else router.experiment(name)
    if experiment is None:
        client.admit(len(bodies), len(bodies))  # an overloaded host has no time to parse
    results: dict[int, bytes | HttpError] = {}
    for index, body in enumerate(bodies):
        try:
            request = client.parse(body)
        except InputError as error:
            results[index] = HttpError(400, str(error))
            continue
        if experiment is None or (exposure := exposures.enrol(experiment, request, now)) is None:
            jobs[index] = _Job(client, request)
        else:
            request = dataclasses.replace(request, mode=exposure.arm.mode)
            jobs[index] = _Job(router.find(name, exposure.arm.version), request, exposure)
    if sum([len(job.request.filter) for job in jobs.values()]) > limits.FILTERS_IN_CALL:
        raise InputError(f"the filters of one call have at most {limits.FILTERS_IN_CALL:,} characters. Split this one.")
    if experiment is None:
        results |= await _run(jobs)
        return [results[index] for index in range(len(bodies))], client.version

    loads = Counter(job.client for job in jobs.values())
    try:
        for one, count in loads.items():
            one.admit(count, len(bodies))
        results |= await _run(jobs)
    finally:
        for index, job in jobs.items():
            if job.exposure is not None:
                exposures.count(job.exposure, delivered=isinstance(results.get(index), bytes))
    version = None if len(loads) > 1 else next(iter(loads), client).version
    return [results[index] for index in range(len(bodies))], version


async def _run(jobs: dict[int, _Job]) -> dict[int, bytes | HttpError]:
    replies, now = [], time.monotonic()  # the call's own parsing does not count as waiting
    for job in jobs.values():
        replies.append(job.client.send(job.request, now))
        if job.exposure is not None:
            replies[-1].add_done_callback(job.exposure.note_reply)
    if replies:
        await asyncio.wait(replies, timeout=limits.PATIENCE_SECONDS)
    results = {}
    for (index, job), reply in zip(jobs.items(), replies):
        if not reply.done():
            series(metrics.SHED, "timeout").inc(len(jobs))
            raise HttpError(503, "The model did not answer in time.")
        fields = job.exposure.fields if job.exposure else {}
        results[index] = job.client.respond(reply.result(), job.request.k, fields)
    return results
