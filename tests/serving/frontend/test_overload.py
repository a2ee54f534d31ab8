"""A real host that is given more than it can do."""

import asyncio
import json
import socket
import time
from collections import Counter

import aiohttp
import pytest

from silvergrace.serving import limits
from tests.serving.hosts import REQUEST, tensor, wait_until

CALL = json.dumps(tensor([REQUEST | {"k": 500}] * 64))


async def post(session):
    async with session.post("/v2/models/ads/infer", data=CALL) as response:
        await response.read()
        return response.status


def session_of(host):
    return aiohttp.ClientSession(f"http://{host.addresses['inference']}", connector=aiohttp.TCPConnector(limit=0))


@pytest.mark.slow
def test_three_times_its_capacity_is_shed_with_flat_memory_and_it_recovers(host):
    children = host.children()

    def memory():
        return sum(child.memory_info().rss for child in children)

    async def capacity(session):
        began, served = time.monotonic(), 0
        while time.monotonic() < began + 0.5:
            served += (await asyncio.gather(*(post(session) for _ in range(3)))).count(200)
        return served / (time.monotonic() - began)

    async def overload():
        async with session_of(host) as session:
            # The best of several tries, as other processes may take the cores during one.
            rate, calls, sizes = 3 * max([await capacity(session) for _ in range(3)]), [], []
            began = time.monotonic()
            for second in range(1, 9):
                while len(calls) < second * rate:  # whether or not earlier calls were answered
                    await asyncio.sleep(began + len(calls) / rate - time.monotonic())
                    calls.append(asyncio.create_task(post(session)))
                sizes.append(memory())
            return Counter(await asyncio.gather(*calls)), sizes

    shed = host.metric("shed_total")
    statuses, sizes = asyncio.run(overload())
    assert set(statuses) == {200, 503}
    assert host.metric("shed_total") - shed >= statuses[503]
    assert max(sizes[3:]) - max(sizes[:3]) < 16 * 2**20
    assert (host.metric("queue_depth"), host.predict().status, host.children()) == (0, 200, children)


def test_bodies_that_are_cut_short_leave_no_memory_behind(host):
    front_ends, (name, port) = host.children("front_end"), host.addresses["inference"].split(":")
    start = f"POST /predictions/ads HTTP/1.1\r\nHost: {name}\r\nContent-Length: {2**22}\r\n\r\n".encode()
    before = sum(one.memory_info().rss for one in front_ends)
    for _ in range(100):
        with socket.create_connection((name, int(port))) as connection:
            connection.sendall(start + b" " * 2**21)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)  # until the host has read it all
    assert sum(one.memory_info().rss for one in front_ends) - before < 64 * 2**20


def test_a_stalled_worker_fills_the_queue_and_then_drops_what_is_stale(host):
    worker = host.worker()
    capacity = limits.HELD_REQUESTS * len(host.children("front_end"))
    full, late = (host.metric("shed_total", reason=reason) for reason in ("queue_full", "deadline"))
    computed = host.metric("batch_size_sum")

    def count_arrived():
        return host.metric("queue_depth") + host.metric("shed_total", reason="queue_full") - full

    async def stall():
        async with session_of(host) as session:
            worker.suspend()
            try:
                calls = [asyncio.create_task(post(session)) for _ in range(capacity // 64 + 1)]
                assert await next(asyncio.as_completed(calls)) == 503
                await asyncio.to_thread(wait_until, lambda: count_arrived() == 64 * len(calls))
                await asyncio.sleep(limits.QUEUE_SECONDS + 0.1)
                assert 0 < host.metric("queue_depth") <= capacity
            finally:
                worker.resume()
            return await asyncio.gather(*calls)

    statuses = asyncio.run(stall())
    wait_until(lambda: host.metric("queue_depth") == 0)
    full, late = (
        host.metric("shed_total", reason="queue_full") - full,
        host.metric("shed_total", reason="deadline") - late,
    )
    assert set(statuses) == {503}
    assert min(full, late) > 0
    assert (full + late, host.metric("batch_size_sum")) == (64 * len(statuses), computed)
    assert host.predict().status == 200
