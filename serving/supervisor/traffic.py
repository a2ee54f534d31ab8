"""The routes that give the inference port's traffic as JSON, on the management port."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from aiohttp import web

from silvergrace.serving.http.openapi import route
from silvergrace.serving.http.ports import json_reply
from silvergrace.serving.limits import uptime
from silvergrace.serving.monitoring import history
from silvergrace.serving.monitoring.history import STEP_SECONDS, History, Reading, Readings
from silvergrace.serving.monitoring.shared_metrics import CHILDREN
from silvergrace.serving.storage.model_repository import version_order
from silvergrace.serving.supervisor.versions import Versions


def _read() -> Reading:
    samples = (sample for family in CHILDREN.collect() for sample in family.samples)
    return Reading(time.time(), uptime(), history.add_up(samples))


class TrafficRoutes:
    """The handlers of /traffic."""

    def __init__(self, versions: Versions) -> None:
        self._versions, self._start = versions, Reading(time.time(), uptime(), Counter())
        self._readings, self._in_order = Readings(self._start), asyncio.Lock()

    async def recording(self, app: web.Application) -> AsyncIterator[None]:
        """Takes readings for as long as the application runs, whether or not anybody watches."""
        task = asyncio.create_task(self._record())
        yield
        task.cancel()

    @route("GET", "/traffic")
    async def count_traffic(self, request: web.Request) -> web.Response:
        """Running totals of the inference calls, and of each loaded version."""
        total = history.between(self._start, now := await asyncio.to_thread(_read))
        versions = [
            {"model": name, "version": version} | history.of_version(now, name, version)
            for name, held in sorted(self._versions.workers.items())
            for version in sorted(held, key=version_order)
        ]
        calls = {"responses": total.responses, "latency_buckets": total.latency_buckets, "slower": total.slower}
        return json_reply({"time": now.time, **calls, "shed": sum(total.shed.values()), "versions": versions})

    @route("GET", "/traffic/history", gives=History)
    async def recall_traffic(self, request: web.Request) -> web.Response:
        """The inference calls of the last hour, by minute and status."""
        async with self._in_order:
            return json_reply(await asyncio.to_thread(lambda: self._readings.until(_read())))

    async def _record(self) -> None:
        while True:
            await asyncio.sleep(STEP_SECONDS - time.time() % STEP_SECONDS)
            async with self._in_order:
                self._readings.add(await asyncio.to_thread(_read))
