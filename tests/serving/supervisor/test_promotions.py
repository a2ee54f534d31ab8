"""Edits and pauses when a real host switches versions."""

from contextlib import closing

import numpy as np
import pytest

from silvergrace.publish import build
from silvergrace.publish.reindex.folding import Edited
from silvergrace.serving.storage.state import State
from tests.editing import Recorded
from tests.serving.faults import choices_of
from tests.serving.hosts import has_ended, serving
from tests.worlds import vector_catalog

ARMS = [{"name": "a", "weight": 1}, {"name": "b", "weight": 1}]
AN_HOUR_BEHIND = """
import time
time.time, time.time_ns = lambda now=time.time: now() - 3600, lambda now=time.time_ns: now() - 3600 * 10**9
"""


def table(youngest=18, campaigns=True):
    columns = {"targeting": [f"age >= {youngest}"] * 3} | ({"campaign_id": ["a", "b", "b"]} if campaigns else {})
    return vector_catalog(np.eye(3), **columns)


def publish(store, version, **options):
    build(table(**options), out=store / f"ads/{version}.pt", device="cpu")


def served(host, age=30):
    return sorted(host.predict({"vector": [1, 1, 1], "user": {"age": age}}).json["ids"])


@pytest.mark.slow
def test_a_host_whose_clock_is_behind_loses_no_edit(tmp_path):
    publish(tmp_path, 1)
    with serving(tmp_path, first=AN_HOUR_BEHIND) as host:
        assert host.change("upsert", items=[{"item_id": "item-2", "targeting": "FALSE"}]).status == 200
        publish(tmp_path, 2, youngest=13)
        assert host.change("delete", item_ids=["item-0"]).status == 200
        assert host.change("upsert", items=[{"item_id": "item-1", "targeting": "age >= 21"}]).status == 200
        reply = host.promote(2).json
        assert (reply["edits_held"], reply["edits_overridden"]) == (2, 1)  # which was made before the publish
        assert (served(host), served(host, 13)) == (["item-1", "item-2"], ["item-2"])


@pytest.mark.slow
def test_a_version_that_lacks_the_column_of_a_pause_never_takes_over(tmp_path):
    publish(tmp_path, 1)
    with serving(tmp_path) as host:
        assert host.change("pause", campaign_ids=["b"]).json["matched"] == 2
        assert host.change("upsert", items=[{"item_id": "item-0", "campaign_id": "c"}]).status == 200
        publish(tmp_path, 2, campaigns=False)
        refused = host.manage("POST", "/models?url=ads/2.pt")  # which as the highest would be the default
        assert (refused.status, "no column campaign_id" in refused.json["message"]) == (409, True)
        assert (list(host.manage("GET", "/catalog/ads").json["versions"]), served(host)) == (["1"], ["item-0"])
    with serving(tmp_path) as host:
        assert (host.manage("GET", "/models/ads").json[0]["modelVersion"], served(host)) == ("1", ["item-0"])
        assert host.promote(1).status == host.manage("POST", "/models?url=ads/2.pt").status == 200
        assert (host.promote(2).status, served(host)) == (409, ["item-0"])

        arms = [{"name": "old", "weight": 0}, {"name": "new", "weight": 1, "version": "2"}]
        request = {"vector": [1, 1, 1], "user": {"age": 30}, "user_id": "u"}
        assert "no column campaign_id" in host.manage("PUT", "/experiments/ads/e", body={"arms": arms}).json["message"]
        assert host.call("POST", "/predictions/ads/2", body=request).status == 409
        assert host.change("resume", campaign_ids=["b"]).json["lifted"] == 1
        assert len(host.call("POST", "/predictions/ads/2", body=request).json["ids"]) == 3
        assert host.manage("PUT", "/experiments/ads/e", body={"arms": arms}).status == 200
        assert host.predict(request).json["arm"] == "new"
        assert host.change("pause", campaign_ids=["b"]).status == 200
        assert host.predict(request).json["ids"] == ["item-0"]
        assert "no column campaign_id" in host.call("POST", "/predictions/ads/2", body=request).json["message"]
        assert host.change("resume", campaign_ids=["b"]).status == host.promote(2).status == 200


@pytest.mark.slow
def test_a_new_replica_takes_up_the_edits_that_were_folded_into_its_file(tmp_path):
    publish(tmp_path / "other", 1)
    other = Recorded(earlier := tmp_path / "other/ads/1.pt")
    other.upsert([{"item_id": "item-1", "targeting": "age >= 21"}])
    other.delete(["item-0"])
    build(Edited(table(), other.edits()), from_model=earlier, out=tmp_path / "store/ads/2.pt", device="cpu")
    with serving(tmp_path / "store") as host:
        publish(tmp_path / "store", 3)
        assert (host.promote(3).json["edits_held"], served(host, 19)) == (2, ["item-2"])


@pytest.mark.slow
def test_the_only_version_stays_unloaded_until_one_is_loaded_with_its_pauses(tmp_path):
    publish(tmp_path, 1)
    with serving(tmp_path) as host:
        assert host.change("pause", campaign_ids=["b"]).status == 200
        assert host.manage("PUT", "/experiments/ads/e", body={"arms": ARMS}).status == 200
        assert "Stop the experiment" in host.manage("DELETE", "/models/ads/1").json["message"]
        assert host.manage("POST", "/experiments/ads/e/stop").status == 200
        worker = host.worker()
        assert (host.manage("DELETE", "/models/ads").status, has_ended(worker)) == (200, True)
        refused = host.predict(), host.change("resume", campaign_ids=["b"]), host.manage("DELETE", "/models/ads/1")
        assert [reply.status for reply in refused] == [404] * 3
    with serving(tmp_path) as host:
        assert (host.manage("GET", "/models").json, host.call("GET", "/ping").status) == ({"models": []}, 200)
        assert (host.manage("POST", "/models?url=ads/1.pt").status, served(host)) == (200, ["item-0"])
    with closing(State(tmp_path / ".state")) as state:
        assert choices_of(state).defaults == {"ads": "1"}
