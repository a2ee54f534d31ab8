"""A replica follows the changes of another, on a real database, with stand-ins for its processes."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from silvergrace.live.pauses import Names
from silvergrace.live.times import VersionTimes
from silvergrace.serving.frontend.router import Router
from silvergrace.serving.frontend.worker_client import WorkerClient
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage.interface import PAUSES
from silvergrace.serving.storage.pause_log import PauseLog
from silvergrace.serving.storage.state import State
from silvergrace.serving.supervisor.edit_coordinator import EditCoordinator
from silvergrace.serving.supervisor.follower import Follower
from silvergrace.serving.supervisor.versions import Versions
from tests.serving.supervisor.test_edit_coordinator import Stalling


def test_a_replica_whose_file_lacks_the_column_of_anothers_pause_does_not_serve(database_url, monkeypatch):
    monkeypatch.setattr(WorkerClient, "ready", True)
    router, campaign, key = Router(), Names([], ["spring"], []), ("ads", "1")

    async def run():
        versions = Versions(SimpleNamespace(is_folder=False), state, [SimpleNamespace(follow=router.apply)], None)
        versions.coordinators["ads"] = coordinator = EditCoordinator(state, "ads", versions)
        await coordinator.add_worker("1", Stalling(), VersionTimes(), owners=["advertiser_id"])
        loaded = SimpleNamespace(model_version="abc")
        versions.warm[key] = SimpleNamespace(ready=True, address="", loaded=loaded, times=VersionTimes())
        versions.apply(versions.choices, key)
        follower, other = Follower(versions, None), PauseLog(state, "ads")

        async def is_ready():
            await follower.followers[PAUSES]()
            assert follower.describe().ready == router.ready
            return router.ready

        await other.pause(Names([], [], ["acme"]), lambda: ["campaign_id", "advertiser_id"])
        assert await is_ready()
        await other.pause(campaign, lambda: ["campaign_id", "advertiser_id"])
        assert not await is_ready()
        for version in (None, "1"):
            with pytest.raises(HttpError, match="no column campaign_id") as refused:
                router.find("ads", version)
            assert refused.value.status == 503
        await other.resume(campaign)
        assert (await is_ready(), router.find("ads").version) == (True, "1")

    with closing(State(database_url)) as state:
        asyncio.run(run())
