"""Calls of the inference port, in this process."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

import silvergrace
from silvergrace.serving import limits
from silvergrace.serving.frontend.calls import answer
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.rpc.channel import Caller, Channel
from silvergrace.serving.rpc.shared_parts import PartSender
from silvergrace.serving.rpc.sockets import listen, new_address
from silvergrace.serving.worker.batcher import Batcher
from silvergrace.serving.worker.commands import Infer, Stale
from tests.serving.hosts import REQUEST
from tests.serving.stage import Stage

WIDE = REQUEST | {"k": 500, "mode": "ann"}


@pytest.fixture(scope="module")
def model(files):
    return silvergrace.load(files["9"], "cpu")


@pytest.fixture
def stage(model):
    return Stage(model)


def test_a_front_end_encodes_for_every_edit_and_a_request_that_edits_overtake_is_answered_after_them(stage):
    packed, both = (True, False), (True, True)

    async def steps():
        first, second, third, *_ = await stage.assert_as_retrieve(WIDE)
        assert await stage.ask(WIDE | {"filter": "shelf = 'top'"}) == [400]
        assert stage.received == [packed]

        stage.upsert({"item_id": first, "shelf": "top", "targeting": "club = 'gold'"})
        member = WIDE | {"user": REQUEST["user"] | {"club": "gold"}, "history": [first], "filter": "shelf = 'top'"}
        assert await stage.assert_as_retrieve(member) == [first]
        assert stage.received == [packed]
        assert await stage.assert_as_retrieve(member | {"exclude": [first]}) == []

        stage.edits = [{"item_id": second, "shelf": "top", "targeting": "club = 'a' OR club = 'gold'"}]
        assert sorted(await stage.assert_as_retrieve(member)) == sorted([first, second])
        assert stage.received == [packed, both]

        stage.edits = [{"item_id": first, "shelf": "low"}, {"item_id": second, "targeting": "club = 'a'"}]
        assert await stage.assert_as_retrieve(member) == []
        assert stage.received == [packed, both]

        dear = WIDE | {"filter": "price > 9000"}
        assert await stage.assert_as_retrieve(dear) == []
        stage.edits = [{"item_id": third, "price": 9001.5}]
        assert await stage.assert_as_retrieve(dear) == [third]
        assert len(stage.model._engine.encoding.filters._rewritten) == 1

    stage.run(steps)


@pytest.mark.parametrize("narrow", [0, 8])
def test_ids_are_spelt_from_the_workers_slots_or_if_wide_from_its_rows(stage, monkeypatch, narrow):
    replies, respond = [], stage.client.respond
    monkeypatch.setattr(stage.client, "respond", lambda reply, *more: replies.append(reply) or respond(reply, *more))
    monkeypatch.setattr("silvergrace.serving.worker.batcher._NARROW_SLOT", narrow)

    async def steps():
        first, *_ = await stage.assert_as_retrieve(WIDE)
        stage.upsert({"item_id": first, "shelf": f"row {narrow}"})
        assert first in await stage.assert_as_retrieve(WIDE)

    stage.run(steps)
    assert [reply.are_rows for reply in replies] == [not narrow] * 2


def test_a_worker_whose_codec_cannot_be_shared_encodes_for_itself(stage, monkeypatch):
    def refuse(self, part):
        raise OSError("Cannot allocate memory")

    async def steps():
        assert await stage.assert_as_retrieve(WIDE)
        assert await stage.ask(WIDE | {"filter": "zzz = 1"}) == [400]
        assert stage.received == [(False, True)] * 2

    monkeypatch.setattr(PartSender, "_write", refuse)
    stage.run(steps)


def test_a_small_call_passes_a_huge_one_in_the_front_end_and_in_the_worker(stage, monkeypatch):
    order, encode, submit = [], stage.client.encode, Batcher._submit

    def note_batch(self, batch):
        order.append([one.command.packed.k for one in batch])
        return submit(self, batch)

    async def steps():
        huge = asyncio.create_task(stage.ask(*[WIDE | {"k": 16_384}] * 40))
        while not order:
            await asyncio.sleep(0)
        await stage.ask(REQUEST)
        assert order.index(5) <= 3  # encoded among the huge call's first
        while not any(isinstance(step, list) and 16_384 in step for step in order):
            await asyncio.sleep(0)
        before = len(order)
        await stage.ask(REQUEST | {"k": 6})
        assert order[before:].index([6]) <= 2  # its encoding, and a slice that may have begun meanwhile
        assert all(one["ids"] for one in await huge)
        assert max(len(step) for step in order if isinstance(step, list)) == 4

    monkeypatch.setattr(stage.client, "encode", lambda *given: order.append(given[1].k) or encode(*given))
    monkeypatch.setattr(Batcher, "_submit", note_batch)
    stage.run(steps)


def test_a_calls_wait_begins_after_its_parsing_and_a_timeout_counts_as_shed(monkeypatch):
    client, parsed, sent = WorkerClient("ads", "9", "v"), [], asyncio.Queue()
    parse = client.parse
    monkeypatch.setattr(client, "parse", lambda body: (parse(body), parsed.append(time.monotonic()))[0])
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0)
    before = REGISTRY.get_sample_value("silvergrace_shed_total", {"reason": "timeout"}) or 0

    def never_answer(caller: Caller, command: Infer) -> None:
        sent.put_nowait(command.sent)

    async def call():
        async with await listen(address := new_address(), lambda: Channel(never_answer)):
            await client.connect(address)
            with pytest.raises(limits.HttpError, match="did not answer"):
                await answer(SimpleNamespace(find=lambda *_: client), None, "ads", "9", [b"{}"] * 2)
            assert await sent.get() >= parsed[-1]
            await client.close()

    asyncio.run(call())
    assert REGISTRY.get_sample_value("silvergrace_shed_total", {"reason": "timeout"}) - before == 2


def test_a_call_that_an_edit_overtook_is_not_shed_as_one_that_never_began(stage, monkeypatch):
    def receive(caller: Caller, command: Infer) -> None:
        limits.QUEUE_SECONDS = 0 if stage.received else 600
        Stage.receive(stage, caller, command)

    async def steps():
        first, *_ = stage.model.retrieve([WIDE])[0].ids
        stage.edits = [{"item_id": first, "price": 9002.5}]
        assert await stage.assert_as_retrieve(WIDE | {"filter": "price = 9002.5"}) == [first]
        assert len(stage.received) == 2

    monkeypatch.setattr(stage, "receive", receive)
    stage.run(steps)


def test_a_call_that_goes_again_gets_no_more_time(stage, monkeypatch):
    def receive(caller: Caller, command: Infer) -> None:
        if command.request is None:
            clock.monotonic = lambda: time.monotonic() + limits.PATIENCE_SECONDS
            caller.send(Stale())
        else:
            unanswered.append(caller)

    async def steps():
        with pytest.raises(limits.HttpError, match="did not answer"):
            await asyncio.wait_for(stage.ask(WIDE), 60)
        while not unanswered:
            await asyncio.sleep(0)
        unanswered[0].send(Stale())

    unanswered = []
    monkeypatch.setattr("silvergrace.serving.frontend.calls.time", clock := SimpleNamespace(monotonic=time.monotonic))
    monkeypatch.setattr(stage, "receive", receive)
    stage.run(steps)
