"""The catalog's routes on a real host. Each test leaves the published items as they were."""

import json
import sqlite3
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import numpy as np
import pytest

from silvergrace.publish import build
from silvergrace.serving import limits
from silvergrace.serving.storage import edit_log
from silvergrace.serving.supervisor import upsert_body
from tests.serving.hosts import REQUEST, wait_until
from tests.worlds import MODES, vector_catalog

BIG = ["9007199254740992", "9007199254740993"]
NEW = ["a", "b", *BIG]


@pytest.fixture(autouse=True)
def tidy(host):
    yield
    assert host.change("delete", item_ids=NEW).status == 200
    assert host.change("resume", item_ids=NEW, campaign_ids=["c"]).status == 200


def rows(*ids, **columns):
    return [{"item_id": id, "text": "topic1", "price": -1, "targeting": None} | columns for id in ids]


def found(host, **request):
    """The upserted items, on which every version and mode must agree."""
    requests = [REQUEST | {"filter": "price < 0", "mode": mode} | request for mode in MODES]
    first, *others = (sorted(one["ids"]) for version in ("9", "10") for one in host.infer(requests, version))
    assert others == [first] * 5
    return first


def stored(store):
    return {name: read.edits for name, read in edit_log.read_edits(store / ".state").items()}


def test_a_pause_names_one_of_two_ids_that_a_float_cannot_tell_apart(host):
    assert host.change("upsert", items=rows(*map(int, BIG))).json["withheld"] == {}
    assert host.change("upsert", items=[{"item_id": BIG[0], "campaign_id": "d"}]).status == 200
    assert host.change("pause", item_ids=[int(BIG[1])], campaign_ids=["c"]).json == {
        "status": "paused",
        "behind": [],
        "matched": 1,
        "unmatched": {"item_ids": [], "campaign_ids": ["c"], "advertiser_ids": []},
    }
    assert found(host) == BIG[:1]
    overview = host.manage("GET", "/catalog/ads").json
    assert overview["paused"] == {"item_ids": BIG[1:], "campaign_ids": ["c"], "advertiser_ids": []}
    assert overview["paused_counts"] == {"item_ids": 1, "campaign_ids": 1, "advertiser_ids": 0}
    assert {version: one["fresh_items"] for version, one in overview["versions"].items()} == {"9": 2, "10": 2}


def test_a_listing_pages_what_the_route_of_one_item_gives_and_counts_what_a_pause_would_stop(host):
    def listed(**parameters):
        return host.manage("GET", f"/catalog/ads/items?{urlencode(parameters)}").json

    assert host.change("upsert", items=rows(*NEW, campaign_id="c")).status == 200
    assert host.change("delete", item_ids=["b"]).status == host.change("pause", item_ids=["a"]).status == 200
    first = listed(filter="campaign_id = 'c'", limit=3, status="")
    last = listed(filter="campaign_id = 'c'", limit=3, after=first["next"])
    assert (first["count"], first["next"], last["count"], last["next"]) == (4, "a", 4, None)
    singly = [host.manage("GET", f"/catalog/ads/items/{id}").json for id in sorted(NEW)]
    assert first["items"] + last["items"] == singly
    assert [one["status"] for one in singly] == ["serving", "serving", "paused", "deleted"]
    covered = listed(filter="campaign_id = 'c'", status="serving,paused,out_of_flight", limit=0)
    assert covered == {"items": [], "count": host.change("pause", campaign_ids=["c"]).json["matched"], "next": None}
    assert [listed(**wrong)["code"] for wrong in ({"filter": "prise < 0"}, {"limit": "all"}, {"page": 2})] == [400] * 3
    assert host.manage("GET", "/catalog/other/items").status == 404


def test_an_item_that_another_version_cannot_use_is_withheld_there_visibly(host, store):
    build(vector_catalog(np.eye(2)), out=store / "ads/vectors.pt", device="cpu")
    assert host.change("upsert", items=rows("a")).status == 200
    try:
        assert host.promote("vectors").status == 200
        assert host.change("upsert", items=rows("b")).status == 400
        reply = host.change("upsert", items=rows("b", embedding=[9, 9], sid=[999, 0, 0])).json
        versions = host.manage("GET", "/catalog/ads").json["versions"]
        assert host.predict({"vector": [1, 1], "k": 1}).json["ids"] == ["b"]
    finally:
        assert host.promote(9).status == host.manage("DELETE", "/models/ads/vectors").status == 200
        (store / "ads/vectors.pt").unlink()
    assert found(host) == ["a"]
    assert reply["withheld_counts"] == {"9": 1, "10": 1}
    assert reply["withheld"]["9"] == versions["9"]["withheld"]
    assert versions["9"]["withheld"]["b"].startswith("field sid")
    assert versions["vectors"]["withheld"]["a"].startswith("field embedding")
    assert host.metric("withheld_items", version="10") == 1
    assert '"items withheld"' in host.log()


def test_an_attribute_that_only_an_upserted_rule_names_is_known(host):
    before = host.metric("user_attributes_total", known="false")
    assert found(host, user={"tier": "gold"}) == []
    assert host.change("upsert", items=rows("a", targeting="tier = 'gold'")).status == 200
    assert found(host, user={"tier": "gold"}) == ["a"]
    assert host.metric("user_attributes_total", known="false") - before == 6


@pytest.mark.parametrize(
    ("action", "body", "word"),
    [
        ("pause", b"", "the body is wrong"),
        ("pause", {"item_ids": "a"}, "item_ids"),
        ("resume", {"items": ["a"]}, "unknown field"),
        ("delete", {"campaign_ids": ["c"]}, "campaign_ids"),
        ("upsert", b'{"items": ["\xff"]}', "UTF-8"),
        ("upsert", b'{"items": [{"item_id": "a", "targeting": "FALSE", "targeting": ""}]}', "twice"),
        ("pause", {"item_ids": ["sku-4"], "advertiser_ids": ["acme"]}, "no column advertiser_id"),
        ("upsert", {"rows": []}, "field items"),
        ("upsert", {"items": [], "create": "false"}, "true or false"),
        ("upsert", {"items": rows("a") + [{"item_id": "misspelt", "price": 2}]}, "items[1], field title"),
        ("upsert", {"items": rows("a", "a")}, "repeated"),
        ("upsert", {"items": rows("a") + rows("b", targeting="age >")}, "items[1], field targeting"),
    ],
)
def test_a_bad_body_changes_nothing(host, store, action, body, word):
    before = stored(store)
    reply = host.manage("POST", f"/catalog/ads/{action}", body=body)
    assert reply.status == 400
    assert word in reply.json["message"]
    assert (found(host), stored(store)) == ([], before)
    assert host.manage("POST", f"/catalog/other/{action}", body=body).status == 404


def test_large_bodies(host):
    def upsert(items, size):
        return host.manage("POST", "/catalog/ads/upsert", body=json.dumps({"items": items}).ljust(size)).status

    assert upsert(rows("a"), limits.UPSERT_BYTES) == 200
    assert upsert(rows("b"), limits.UPSERT_BYTES + 1) == 413
    assert upsert(rows("b", "b"), upsert_body.THREAD_BYTES + 1) == 400
    assert host.manage("POST", "/catalog/ads/pause", body=iter([b"{}".ljust(limits.BODY_BYTES + 1)])).status == 413
    assert found(host) == ["a"]


def test_a_failed_commit_changes_nothing(host, store):
    before = stored(store)
    with closing(sqlite3.connect(store / ".state" / edit_log.EDITS)) as database:
        database.execute("BEGIN IMMEDIATE")  # until the host gives up
        reply = host.change("upsert", items=rows("a", "b"))
    assert (reply.status, found(host), stored(store)) == (500, [], before)
    assert "edits.db in the state cannot be written" in reply.json["message"]


def test_a_pause_passes_an_upsert_that_cannot_commit_yet_and_whose_client_has_left(host, store):
    assert host.change("upsert", items=rows("a")).status == 200
    with closing(sqlite3.connect(store / ".state" / edit_log.EDITS)) as database:
        database.execute("BEGIN IMMEDIATE")
        with closing(HTTPConnection(host.addresses["management"])) as client:
            client.request("POST", "/catalog/ads/upsert", json.dumps({"items": rows("b")}))
            time.sleep(1)  # for it to reach the commit
        assert host.change("pause", item_ids=["a"]).status == 200  # had it waited, the upsert would have given up
        assert found(host) == []
    wait_until(lambda: host.manage("GET", "/catalog/ads/items/b").json.get("status") == "serving")
    # No reply says when the other version has it too.
    wait_until(lambda: host.infer([REQUEST | {"filter": "price < 0"}], "9")[0]["ids"])
    assert found(host) == ["b"]
    assert list(stored(store)["ads"])[-2:] == ["a", "b"]


def test_an_item_is_described_and_a_feed_skips_unknown_ids(host):
    id, route = "{a/b} ü", "/catalog/ads/items/%7Ba%2Fb%7D%20%C3%BC"
    assert host.manage("GET", route).status == 404
    assert host.change("upsert", items=rows(id, brand="007", end="2999-03-07")).json["created"] == 1
    reply = host.change("upsert", items=[{"item_id": one, "price": 2.5} for one in (id, "b")], create=False).json
    assert [reply[field] for field in ("created", "updated", "skipped")] == [0, 1, 1]
    row = {"item_id": id, "title": "topic1", "targeting": None, "start": None, "end": "2999-03-08T00:00:00Z"}
    assert host.manage("GET", route).json == {
        "status": "serving",
        "item": row | {"price": 2.5, "brand": "007"},
        "edited": ["brand", "end", "price", "targeting", "title"],
    }
    for action, status in (("pause", "paused"), ("delete", "deleted"), ("resume", "deleted")):
        assert host.change(action, item_ids=[id]).status == 200
        assert host.manage("GET", route).json["status"] == status
    published = host.manage("GET", "/catalog/ads/items/sku-1").json
    assert (published["item"]["targeting"], published["item"]["price"]) == ("country = 'US'", 7.5)


def test_explain_and_preview_see_the_live_catalog_and_are_not_traffic(host, models):
    def ask(route, **body):
        return host.manage("POST", f"/{route}/ads", body={"request": REQUEST | {"filter": "price < 0"}} | body)

    assert host.change("upsert", items=rows("a", "b")).status == host.change("pause", item_ids=["b"]).status == 200
    batches = host.metric("batch_size_count")
    assert [ask("explain", item_id=id).json["reason"] for id in ("a", "b", 7)] == [
        "returned",
        "paused",
        "not_in_catalog",
    ]
    assert ask("explain", item_id="sku-0", version="10").json["reason"] == "not_in_catalog"
    preview = ask("preview", version=10).json
    assert (preview["ids"], preview["titles"]) == (["a"], ["topic1"])
    assert (preview["model_version"], type(preview["ms"])) == (models["10"].manifest["model_version"], float)
    bad = [ask("explain"), ask("preview", request={"k": 0}), ask("preview", request={"filter": "price <"})]
    assert [reply.status for reply in (*bad, ask("preview", version="3"))] == [400, 400, 400, 404]
    assert host.metric("batch_size_count") == batches


def test_traffic(host):
    before = host.manage("GET", "/traffic").json
    sources = host.predict().json["sources"]
    host.call("GET", "/ping")
    after = host.manage("GET", "/traffic").json
    assert after["responses"]["200"] - before["responses"].get("200", 0) == 1
    assert after["latency_buckets"][-1] == [10, dict(before["latency_buckets"]).get(10, 0) + 1]
    earlier, later = before["versions"][0], after["versions"][0]
    assert (later.pop("model"), later.pop("version")) == ("ads", "9")
    assert [later[field] - earlier[field] for field in later] == [1, 1, 0, 5, 5, 5, sources.count("ann")]
