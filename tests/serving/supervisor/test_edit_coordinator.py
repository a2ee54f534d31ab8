"""The edit log and the coordinator of edits, in this process."""

import asyncio
from contextlib import closing, suppress

import numpy as np
import pytest

from silvergrace.catalog.feed import Feed
from silvergrace.catalog.rows import Row
from silvergrace.live.edits import PublishedRow
from silvergrace.live.feeds import CELL_STATE, IN_PLACE
from silvergrace.live.pauses import Coverage, Names
from silvergrace.live.times import VersionTimes, microseconds
from silvergrace.serving import limits
from silvergrace.serving.http.catalog_schemas import CatalogStatus
from silvergrace.serving.rpc.channel import DISCONNECTED, Failure
from silvergrace.serving.storage import edit_log
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.worker import commands

RESULTS = {commands.LookUp: [PublishedRow()], commands.Cover: Coverage(0, 0, Names([], [], []))}


class Defaults:
    def default(self, name):
        return "1"

    stored_default = default

    async def refresh(self, name):
        pass


def test_an_edit_is_later_than_every_catalog_and_edit_whatever_the_clock_says(tmp_path):
    ahead = microseconds("2999-01-01T00:00:00.000001Z")

    async def delete(id, floor):
        coordinator = EditCoordinator(state, "ads", Defaults())
        await coordinator.add_worker("1", Stalling(), VersionTimes(after=floor), [])
        await coordinator.delete([id])

    with closing(State(tmp_path)) as state:
        for id, floor in (("a", ahead), ("b", 0)):
            asyncio.run(delete(id, floor))
    found = edit_log.read_edits(tmp_path)["ads"]
    assert ([edit.deleted.at for edit in found.edits.values()], found.until) == ([ahead + 1, ahead + 2], ahead + 2)


class Stalling:
    """In place of a worker, which answers no command of one kind."""

    pid, stopped = 0, False

    def __init__(self, kind=()):
        self.kind, self.held, self.received = kind, [], []

    def call(self, command):
        self.received.append(type(command).__name__)
        self.held.append(reply := asyncio.get_running_loop().create_future())
        if self.stopped:
            reply.set_result(DISCONNECTED)
        elif not isinstance(command, self.kind):
            reply.set_result(RESULTS.get(type(command), CatalogStatus("", [], 0, 0, 0, 0, {})))
        return reply

    async def stop(self):
        self.stopped = True
        for reply in self.held:
            reply.done() or reply.set_result(DISCONNECTED)


@pytest.mark.parametrize(
    ("version", "step", "last"),
    [("1", commands.Prepare, "Abort"), ("2", commands.Prepare, "Commit"), ("1", commands.Commit, "Commit")],
)
def test_a_worker_that_hangs_is_killed_and_the_others_agree_with_the_state(tmp_path, monkeypatch, version, step, last):
    monkeypatch.setattr(limits, "HUNG_SECONDS", 0.01)
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.01)
    workers = {one: Stalling(step if one == version else ()) for one in "123"}

    async def edit():
        coordinator = EditCoordinator(state, "ads", Defaults())
        for one, worker in workers.items():
            await coordinator.add_worker(one, worker, VersionTimes(), [])
        with suppress(limits.HttpError):
            await coordinator.upsert([Row("a", {})], True)
        workers["3"].kind = commands.Pause
        assert [one for one, worker in workers.items() if worker.stopped] == [version]
        await coordinator.pauses.pause(Names(["a"], [], []))

    with closing(State(tmp_path)) as state:
        asyncio.run(edit())
    assert (workers["3"].received[-2:], workers["3"].stopped) == ([last, "Pause"], True)
    assert bool(edit_log.read_edits(tmp_path)) == (last == "Commit")


def test_a_version_that_cannot_say_how_it_takes_a_feed_is_killed(tmp_path, monkeypatch):
    """The item may be fresh there, and the feed's number alone would be hidden or would undo its other edits."""
    monkeypatch.setitem(RESULTS, commands.LookUpCells, np.array([(IN_PLACE, False, 5, 5)], CELL_STATE).tobytes())
    workers = {"1": Stalling(), "2": Stalling(commands.LookUpCells)}

    async def edit():
        coordinator = EditCoordinator(state, "ads", Defaults())
        for one, worker in workers.items():
            await coordinator.add_worker(one, worker, VersionTimes(), [])
        fed = asyncio.create_task(coordinator.upsert(Feed(["a"], {"bid": np.array([2.5])}), True))
        while "LookUpCells" not in workers["2"].received and not fed.done():
            await asyncio.sleep(0)
        workers["2"].held[-1].set_result(Failure(500, "out of memory"))
        await fed

    with closing(State(tmp_path)) as state:
        asyncio.run(edit())
    assert [worker.stopped for worker in workers.values()] == [False, True]
    assert edit_log.read_edits(tmp_path)["ads"].edits["a"].cells["bid"].value == ("2.5",)
