"""When a replica may serve and when a change waits for it, on a real database with no models."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError, uptime
from silvergrace.serving.storage.interface import EDITS, FOLLOWED, PAUSES, STATE
from silvergrace.serving.storage.postgres.reader import PostgresReader
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor import replicas
from silvergrace.serving.supervisor.replica_metrics import ReplicaMetrics
from silvergrace.serving.supervisor.replica_status import Status, WarmVersion

VERSION = WarmVersion("ads", "2", "abc", 0)


class Member:
    """In place of a host. It follows a partition only while that partition's gate is open."""

    def __init__(self, url, max_stale):
        self.state, self.until, self.warm, self.refusals = State(url), 0, [], {}
        self.replicas = replicas.Replicas(self.state.storage, 0, max_stale)
        self.gates = {partition: asyncio.Event() for partition in FOLLOWED}
        self.followers = {partition: gate.wait for partition, gate in self.gates.items()}
        for gate in self.gates.values():
            gate.set()

    def describe(self):
        return Status(True, {}, {}, list(self.warm), {}, dict(self.refusals))

    def extend(self, until):
        self.until = until
        return asyncio.create_task(asyncio.sleep(0))

    async def change(self, partition):
        await self.state.commit(partition, lambda database: None)
        return await self.replicas.behind(partition, began=uptime())

    def metrics(self):
        families = ReplicaMetrics(self.replicas).collect()
        return {one.name.removeprefix("silvergrace_replica_"): one.samples[0].value for one in families}

    async def looks(self, count=3):
        for _ in range(count):
            await self.replicas._look_after(self.replicas._looks)


@asynccontextmanager
async def joined(*urls, max_stale=60):
    async with asyncio.timeout(120), AsyncExitStack() as stack:
        members = [Member(url, max_stale) for url in urls]
        for member in members:
            stack.callback(member.state.close)
            stack.push_async_callback(member.replicas.leave)
            assert member.metrics() == {"ready": 0}
            await member.replicas.join(member)
        yield members


async def until(holds):
    while not holds():
        await asyncio.sleep(0.01)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(replicas, "CHECK_IN_SECONDS", 0.05)


def test_a_replica_serves_through_a_long_edit_but_not_past_a_pause_that_it_lacks(database_url):
    async def run():
        async with joined(database_url, database_url) as (first, slow):
            slow.gates[EDITS].clear()
            assert await first.change(EDITS) == [slow.replicas.id]
            await until(lambda later=uptime() + 60: slow.until > later)  # noqa: B008
            slow.gates[PAUSES].clear()
            await first.state.commit(PAUSES, lambda database: None)
            paused = uptime()
            await slow.looks(6)
            assert slow.until < paused + 60
            assert {one.lag for one in (await first.replicas.report()).replicas if not one.this} == {2}
            assert (slow.metrics()["lag"], slow.metrics()["ready"]) == (2, 1)
            slow.gates[PAUSES].set()
            await until(lambda: slow.until > paused + 60)

    asyncio.run(run())


def test_a_replica_that_was_not_waited_for_serves_only_once_it_has_caught_up(database_url, proxy):
    async def run():
        async with joined(database_url) as (first,), joined(proxy.url(database_url), max_stale=0.5) as (away,):
            away.gates[EDITS].clear()
            proxy.refusing = True
            await first.looks(1)
            await until(lambda: not first.replicas.live)
            assert (await first.change(EDITS), away.until < uptime()) == ([], True)
            assert (away.metrics()["ready"], away.metrics()["silent_seconds"] > 0.5) == (0, True)
            proxy.refusing, before = False, away.until
            await away.looks()
            assert away.until == before
            away.gates[EDITS].set()
            await until(lambda: away.until > uptime())

    asyncio.run(run())


def test_polling_stands_in_for_news_and_a_clock_that_jumps_drops_no_replica(postgres, database_url, proxy, monkeypatch):
    monkeypatch.setattr(PostgresReader, "watch", lambda *_: lambda: None)

    async def run():
        async with joined(database_url, proxy.url(database_url)) as (first, second):
            monkeypatch.setattr(limits, "BEHIND_SECONDS", 60)
            monkeypatch.setattr(replicas, "_SILENT_SECONDS", 60)
            assert await first.change(PAUSES) == []
            proxy.refusing, serves_until = True, uptime() + 30
            await until(lambda: second.replicas._failing)
            postgres.execute("UPDATE silvergrace.replicas SET contact = contact - interval '5 minutes'", database_url)
            assert (await first.change(PAUSES), second.until > serves_until) == ([second.replicas.id], True)

    asyncio.run(run())


def test_a_change_is_not_confirmed_if_the_database_goes_before_the_roster_is_read(database_url, proxy, monkeypatch):
    async def run():
        async with joined(proxy.url(database_url)) as (member,):
            await member.state.commit(PAUSES, lambda database: None)
            proxy.refusing = True
            proxy.cut()
            monkeypatch.setattr(limits, "BEHIND_SECONDS", 0.05)
            monkeypatch.setattr(replicas, "UNREACHABLE_SECONDS", 0.2)
            with pytest.raises(HttpError, match="is stored"):
                await member.replicas.behind(PAUSES, began=uptime())

    asyncio.run(run())


def test_a_proposal_waits_for_every_live_replica_and_one_that_joins(database_url):
    async def run():
        async with joined(database_url, database_url) as (first, second):
            with first.replicas.proposing(VERSION) as proposal:
                agreed = asyncio.create_task(first.replicas.until_warm(proposal))
                await until(lambda: second.replicas.proposed() == {proposal: VERSION})
                async with joined(database_url) as (third,):
                    second.warm = [VERSION]
                    await first.looks()
                    assert not agreed.done()
                    third.warm = [VERSION]
                    await agreed
                    third.warm = [WarmVersion("ads", "2", "other", 0)]
                    await third.looks(1)
                    with pytest.raises(HttpError, match="another file"):
                        await first.replicas.until_warm(proposal)
                await first.replicas.until_warm(proposal)
            await until(lambda: not second.replicas.proposed())
            assert first.state.storage.number(STATE) == 0

    asyncio.run(run())
