"""A worker's batches, in this process."""

import asyncio
import copy
import socket
import time
from types import SimpleNamespace

import pytest
import torch

from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import parse_request
from silvergrace.runtime.warmup import warming_batches
from silvergrace.serving import limits
from silvergrace.serving.rpc.sockets import open_channel
from silvergrace.serving.worker.batcher import Batcher
from silvergrace.serving.worker.commands import Infer
from tests.serving.hosts import REQUEST


@pytest.fixture(scope="module")
def engine(files):
    return LiveEngine(files["9"], "cpu")


async def statuses(engine, calls):
    """The statuses of requests that are queued together. `calls` gives each one's k, cost and age."""
    batcher, now, (ours, theirs) = Batcher(engine, "ads", "9"), time.monotonic(), socket.socketpair()
    front_end, worker = await open_channel(ours), await open_channel(theirs, batcher.receive)
    ages = [age for _, _, age in calls]
    commands = [
        Infer(None, parse_request(REQUEST | {"k": k}), cost, now - age, ages.count(age)) for k, cost, age in calls
    ]
    replies = list(map(front_end.call, commands))
    while len(batcher._queue) < len(calls):
        await asyncio.sleep(0.01)
    assert batcher.progress() == 0
    task = asyncio.create_task(batcher.run())
    found = await asyncio.wait_for(asyncio.gather(*replies), 120)
    assert batcher.progress() is None
    task.cancel()
    front_end.close()
    await worker.closed
    return [getattr(reply, "status", 200) for reply in found]


def test_a_request_that_breaks_the_model_fails_alone(engine, monkeypatch):
    def submit(batch, with_slots, submit=engine.snapshot.submit_packed):
        return 1 / 0 if any(one.k == 2 for one in batch) else submit(batch, with_slots)

    monkeypatch.setattr(engine.snapshot, "submit_packed", submit)
    monkeypatch.setattr(limits, "QUEUE_SECONDS", 600)
    assert asyncio.run(statuses(engine, [(1, 1, 0), (2, 1, 0), (3, 1, 0)])) == [200, 500, 200]


def test_a_call_that_has_begun_outlives_its_deadline_and_the_next_does_not(engine, monkeypatch):
    def submit(*arguments, submit=engine.snapshot.submit_packed):
        limits.QUEUE_SECONDS = 0
        return submit(*arguments)

    monkeypatch.setattr(limits, "QUEUE_SECONDS", 600)
    monkeypatch.setattr(engine.snapshot, "submit_packed", submit)
    whole = limits.SLICE_COST
    assert asyncio.run(statuses(engine, [(1, whole, 1)] * 3 + [(1, whole, 0)])) == [200] * 3 + [503]


@pytest.mark.parametrize(
    ("first", "status"), [([(1, limits.SLICE_COST, 1)], 200), ([(1, 1, 1 + at) for at in range(8)], 503)]
)
def test_a_wait_for_one_heavy_slice_is_not_overload(engine, monkeypatch, first, status):
    def submit(*arguments, submit=engine.snapshot.submit_packed):
        clock.monotonic = lambda: time.monotonic() + 1000
        return submit(*arguments)

    monkeypatch.setattr("silvergrace.serving.worker.batcher.time", clock := SimpleNamespace(monotonic=time.monotonic))
    monkeypatch.setattr(limits, "QUEUE_SECONDS", 600)
    monkeypatch.setattr(limits, "BATCH", 8)
    monkeypatch.setattr(engine.snapshot, "submit_packed", submit)
    assert asyncio.run(statuses(engine, [*first, (1, 1, 0)])) == [200] * len(first) + [status]


def test_the_model_takes_every_request_that_warms_a_gpu(engine):
    on_gpu = copy.copy(engine)
    on_gpu.device = torch.device("cuda")
    batches = list(warming_batches(on_gpu))
    assert {len(batch) for batch in batches} == {1, 2, 4, 8, 16, 32, 64}
    assert {engine.prepare(batch[0]).encoded.mode for batch in batches} == set(engine.manifest["modes"])
