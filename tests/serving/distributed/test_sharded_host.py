"""Three ranks under torchrun serve a store of sets, against the unsharded model. The tests follow one host's life."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import silvergrace
from silvergrace import InputError, Response, artifact
from silvergrace.artifact.shards import read_set, shard_of, shard_path
from silvergrace.cli.folding import with_edits
from silvergrace.publish import build
from tests.serving.console.other_hosts import check_on_shards
from tests.serving.hosts import Host, has_ended, wait_until
from tests.serving.ranks import family, rank_of, under_torchrun
from tests.worlds import MODES, NOON, TINY, World, assert_alike, assert_promises, not_partial

pytestmark = pytest.mark.slow

COUNT = 3
EXHAUSTIVE = TINY | {
    "index": {"lists": 4},
    "retrieval": {"beams": [1024], "min_candidates": 1024, "ann_share": 0, "items_per_sid": 1024},
}
ANYONE = {"user": {}, "time": NOON, "k": 400}


@pytest.fixture(scope="module")
def items(world):
    """A shard numbers the brands otherwise than the next, as each lacks some."""
    brands = [None if index % 7 == 0 else f"b{index % 5}" if index % 3 else f"own{index}" for index in range(400)]
    return world.items.append_column("brand", [brands]).append_column(
        "campaign_id", [[f"c{i % 9}" for i in range(400)]]
    )


@pytest.fixture(scope="module")
def whole_file(items, world_file, publish):
    """So little training leaves the ranker's correction at zero, which would hide what it reads of the history."""
    manifest, module = artifact.read(world_file)
    module.pipeline.ranker.down.weight.normal_(generator=torch.Generator().manual_seed(0))
    with mock.patch.object(
        artifact, "read", lambda path, read=artifact.read: (manifest, module) if path == world_file else read(path)
    ):
        return publish(items, not_partial(EXHAUSTIVE), from_model=world_file)


@pytest.fixture(scope="module")
def whole(whole_file):
    """It is given every change that the host is."""
    return silvergrace.load(whole_file, "cpu")


@pytest.fixture(scope="module")
def store(items, whole_file, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("sets") / "ads").mkdir()
    build(items, from_model=whole_file, out=folder / "1.pt", shards=COUNT, device="cpu")
    return folder.parent


@pytest.fixture(scope="module")
def host(store):
    """With a secret, for which ranks find each other through torchrun's store. The manual's example runs without."""
    with under_torchrun(store, COUNT, restarts=1, SILVERGRACE_RANK_SECRET="a secret for these tests") as host:
        yield host


def answers(host, requests, version=None):
    return [one for first in range(0, len(requests), 16) for one in host.infer(requests[first : first + 16], version)]


def assert_same(found, requests, whole, tolerance=2e-5):
    for request, answer, response in zip(requests, found, whole.retrieve(requests), strict=True):
        np.testing.assert_allclose(answer["scores"], response.scores, 0, tolerance, err_msg=str(request))
        assert answer["mode"] == response.mode
        assert (answer["ids"], answer["sources"]) == (response.ids, response.sources.tolist()), request
        assert answer.get("fields", {}).pop("relevance", 0) == pytest.approx(
            (response.fields or {}).pop("relevance", 0), abs=1e-3
        )
        assert answer.get("fields") == response.fields, request


def varied(world, seed, count, **fields):
    requests, _ = world.requests(seed, count)
    caps = [None, {"brand": 1}, None, None, {"brand": 2}]
    return [request | {"cap": caps[turn % len(caps)]} | fields for turn, request in enumerate(requests)]


def test_exhaustive_settings_give_the_unsharded_answer(host, store, world, whole):
    requests = varied(world, 1, 90)
    long = [*world.ids[:20], "unknown", *world.ids[15:20], world.ids[17], "unknown"]
    requests += [ANYONE | {"history": long, "mode": mode} for mode in MODES]
    assert_same(found := answers(host, requests), requests, whole)
    assert {shard_of(id, COUNT) for id in found[-1]["ids"]} == set(range(COUNT))
    assert {one["model_version"] for one in found} == {read_set(store / "ads/1.pt")[0]["shard"]["model_version"]}
    assert host.metric("results_total", model="ads") == sum(len(one["ids"]) for one in found)


def test_a_bad_request_fails_alone_and_as_without_shards(host, whole):
    bad = [{"filter": "brnad = 'b1'"}, {"filter": "brand ="}, {"cap": {"brnad": 1}}, {"vector": [1]}]
    bad += [{"fields": ["brnad"]}, {"exclude_advertisers": ["a"]}]
    *errors, sound = host.infer([*bad, ANYONE])
    assert_same([sound], [ANYONE], whole)
    for request, error in zip(bad, errors):
        with pytest.raises(InputError) as refusal:
            whole.retrieve([request])
        assert f"requests[0], {error['error']}" == str(refusal.value)


def explained(host, whole, request, id):
    """Which must be as without shards."""
    found = host.manage("POST", "/explain/ads", body={"request": request, "item_id": id}).json
    expected = whole.explain(request, id)
    for key in ("score", "cutoff"):
        assert found.pop(key, 0) == pytest.approx(expected.pop(key, 0), abs=1e-5)
    assert found == expected
    return "capped" if "cap" in found else found["reason"]


@pytest.mark.slow
def test_the_console_works_on_shards(host, store, world, whole):
    assert {shard_of(id, COUNT) for id in world.ids[4::9]} == set(range(COUNT))
    shutil.copytree(store / "ads/1.pt", store / "ads/9.pt")
    check_on_shards(host, whole, world.ids[4::9])
    shutil.rmtree(store / "ads/9.pt")


def test_an_item_is_explained_by_its_place_in_the_whole_catalog(host, world, whole):
    request = ANYONE | {"history": world.ids[:9], "k": 9, "cap": {"brand": 2}}
    ranked = whole.retrieve([request | {"k": 40, "cap": None}])[0].ids
    reasons = {explained(host, whole, request, id) for id in [*ranked[::4], *world.ids[:6], "unknown"]}
    assert reasons > {"returned", "ranked_out", "capped", "not_in_catalog"}
    preview = host.manage("POST", "/preview/ads", body={"request": request}).json
    texts = dict(zip(world.ids, world.items["text"].to_pylist()))
    assert_same([preview], [request], whole)
    assert preview["titles"] == [texts[id] for id in preview["ids"]]


def test_an_experiment_enrols_users(host):
    arms = [{"name": "old", "weight": 0}, {"name": "new", "weight": 1, "mode": "ann"}]
    assert host.manage("PUT", "/experiments/ads/trial", body={"arms": arms}).status == 200
    answer = host.predict(ANYONE | {"user_id": "u1"}).json
    assert (answer["arm"], answer["mode"]) == ("new", "ann")


def test_only_loopback_is_listened_on(host):
    sockets = [one for process in family(host.process) for one in process.net_connections("tcp")]
    listening = {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}
    assert {one.ip for one in listening} == {"127.0.0.1"}
    assert len(listening) == len(host.addresses) + 1 + COUNT  # the one to join at and gloo's, but no store's


def test_changes_reach_their_shards(host, world, whole):
    texts, new = world.items["text"].to_pylist(), [f"new-{index}" for index in range(9)] + ["long" * 20]
    rows = [{"item_id": id, "text": text, "brand": "b1", "campaign_id": "c1"} for id, text in zip(new, texts[20:])]
    rows += [{"item_id": id, "text": texts[7], "brand": "fresh"} for id in world.ids[30:31]]
    lone = next(row for row in rows if shard_of(row["item_id"], COUNT) == 2)
    lone |= {"offer": True, "campaign_id": "c0", "sizes": [1, 2], "targeting": "mood IS NULL"}
    assert {shard_of(row["item_id"], COUNT) for row in rows} == set(range(COUNT))

    refused = host.change("upsert", items=[*rows, {"item_id": "bad", "targeting": "age >"}])
    assert (refused.status, refused.json["message"][:10]) == (400, f"items[{len(rows)}],")
    assert_same(host.infer([ANYONE]), [ANYONE], whole)
    assert "no column" in host.infer([{"filter": "offer = true"}])[0]["error"]

    gone = whole.retrieve([ANYONE])[0].ids[:6]
    assert host.change("upsert", items=rows).status == 200
    assert host.change("delete", item_ids=[*gone[:3], new[3]]).status == 200
    assert host.change("pause", item_ids=gone[3:], campaign_ids=["c2"]).status == 200
    whole.upsert(rows)
    whole.delete([*gone[:3], new[3]])
    whole.pause(gone[3:], campaign_ids=["c2"])
    assert host.manage("GET", "/catalog/ads").json["versions"]["1"]["fresh_items"] == len(rows) - 1

    requests = varied(world, 2, 15, history=[*gone, *new[2:5], world.ids[30]], rank=True)
    requests += [ANYONE | {"filter": text} for text in ("offer = true", "offer IS NULL", "NOT sizes = 3")]
    requests += [ANYONE | {"cap": {name: 1}} for name in ("brand", "offer", "sizes")]
    requests += [ANYONE | {"history": new, "mode": "ann", "rank": False, "cap": {"campaign_id": 9}}]
    auction = {"candidates": [*new, *world.ids[:99]], "exclude_campaigns": ["c1", "c3"], "k": 30}
    requests += [ANYONE | auction | {"mode": mode, "fields": ["brand", "sizes", "relevance"]} for mode in MODES]
    assert_same(found := answers(host, requests), requests, whole)
    assert found[15]["ids"] == [lone["item_id"]]
    assert explained(host, whole, requests[15] | {"cap": {"sizes": 1}}, lone["item_id"]) == "capped"
    reasons = {explained(host, whole, requests[turn], id) for turn in (15, 19) for id in [*new, *gone[2:4]]}
    assert reasons == {"returned", "filtered", "paused", "not_in_catalog"}
    reasons = {explained(host, whole, requests[-1], id) for id in [*new[:2], *found[16]["ids"][:9]]}
    assert reasons >= {"excluded", "not_a_candidate"}
    known = host.metric("user_attributes_total", known="true")
    host.infer([{"user": {"mood": 1}}])
    assert host.metric("user_attributes_total", known="true") == known + 1


def test_a_sets_edits_are_folded_into_another_set(host, store, items, whole, publish):
    served = store / "ads/1.pt"
    folded = publish(with_edits(items, store / ".state", served), None, from_model=served, shards=2)
    shards = [silvergrace.load(shard_path(folded, index), "cpu") for index in range(2)]
    paused = host.manage("GET", "/catalog/ads").json["paused"]
    for shard in shards:
        shard.pause(**paused)
    for request in (ANYONE, ANYONE | {"filter": "offer = true"}):
        found = [dict(zip(one.ids, one.scores)) for model in (*shards, whole) for one in model.retrieve([request])]
        assert found[0] | found[1] == pytest.approx(found[2], abs=5e-4)  # a publish rounds vectors to float16


def test_no_request_sees_a_change_on_only_some_ranks(host, whole):
    ids = whole.retrieve([request := ANYONE | {"mode": "ann"}])[0].ids[:12]
    assert {shard_of(id, COUNT) for id in ids} == set(range(COUNT))
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        changes = pool.submit(lambda: [host.change(one, item_ids=ids).status for one in ["pause", "resume"] * 10])
        while not changes.done():
            seen.add(len(set(ids) & set(host.predict(request).json["ids"])))
    assert set(changes.result()) == {200}
    assert set() < seen <= {0, len(ids)}


def test_torchrun_brings_a_killed_rank_back_with_the_changes(host, whole):
    before = family(host.process)
    rank_of(host, 1).kill()
    host.addresses = Host(host.process, host.log).addresses
    assert all(map(has_ended, before))
    requests = [ANYONE, ANYONE | {"filter": "brand = 'b1'", "history": ["new-1"]}]
    assert_same(host.infer(requests), requests, whole)


def test_a_damaged_shard_is_refused_while_the_old_version_serves(host, store, whole):
    shutil.copytree(store / "ads/1.pt", store / "ads/2.pt")
    data = bytearray((path := shard_path(store / "ads/2.pt", 2)).read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    before, refused = len(family(host.process)), host.promote(2)
    assert refused.status == 400
    assert f"On rank 2: {path} is damaged" in refused.json["message"]
    path.unlink()
    assert "has no file ads/2.pt/shard-2.pt" in host.promote(2).json["message"]
    assert_same(host.infer([ANYONE]), [ANYONE], whole)
    wait_until(lambda: len(family(host.process)) == before)


def test_default_settings_lose_no_recall(host, store, whole_file, publish):
    large, defaults = World(seed=1, count=6000), dict.fromkeys(EXHAUSTIVE, "")
    items = large.items.append_column("campaign_id", [[None] * 6000])  # which the host's pauses name
    whole = silvergrace.load(publish(items, defaults, from_model=whole_file), "cpu")
    options = {"shards": COUNT, "device": "cpu", "catalog_as_of": datetime.now(UTC)}  # which overrides the edits
    build(items, config=defaults, from_model=whole_file, out=store / "ads/3.pt", **options)
    before = len(family(host.process))
    assert host.promote(3).status == 200
    assert host.manage("DELETE", "/models/ads/1").status == 200
    wait_until(lambda: len(family(host.process)) == before)
    paused = host.manage("GET", "/catalog/ads").json["paused"]["item_ids"]

    recalls = {}
    for mode in MODES:
        requests, eligible = large.requests(3, 16, [mode])
        requests = [one | {"k": 50, "rank": True, "exclude": one["exclude"] + paused} for one in requests]
        best = whole.retrieve([request | {"k": 6000, "mode": "ann"} for request in requests])
        found = answers(host, requests)
        for request, answer, ids in zip(requests, found, eligible):
            assert_promises(request, Response(**answer), ids - set(paused), 50)
        # Items that tie for the last place are all as good.
        good = [{item for item, score in zip(one.ids, one.scores) if score >= one.scores[:50][-1]} for one in best]
        recalls[mode] = [
            sum(len(set(ids) & truth) for ids, truth in zip(lists, good)) / sum(len(truth.ids[:50]) for truth in best)
            for lists in ([one.ids for one in whole.retrieve(requests)], [one["ids"] for one in found])
        ]
    print("Recall@50, unsharded and sharded:", recalls)  # for docs/benchmarks.md
    assert all(sharded >= unsharded for unsharded, sharded in recalls.values()), recalls
    assert recalls["generative"][0] < 1  # the beam prunes here. A search needs more items, as in test_ranks.py.


def test_a_signal_to_torchrun_drains_and_leaves_no_process(host):
    everyone, peer = family(host.process), rank_of(host, 2).children()[0]
    with ThreadPoolExecutor(1) as pool:
        peer.suspend()
        reply = pool.submit(host.predict, ANYONE)
        wait_until(lambda: host.metric("queue_depth") == 1)
        stops = host.log().count('"stopping"')
        host.process.send_signal(signal.SIGTERM)
        wait_until(lambda: host.log().count('"stopping"') > stops)
        peer.resume()
        assert reply.result().status == 200
    host.process.wait(120)
    assert all(map(has_ended, everyone))


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(items, world, whole_file, tmp_path):
    build(items, from_model=whole_file, out=tmp_path / "ads.pt", shards=2, device="cpu")
    whole = silvergrace.load(whole_file, "cuda", "triton")
    rows = [
        {"item_id": f"new-{index}", "text": world.items["text"][index].as_py(), "offer": True} for index in range(9)
    ]
    later = [*varied(world, 2, 30, history=[*world.ids[:3], "new-1", "new-4"]), ANYONE | {"filter": "offer = true"}]

    def compare(requests):
        for answer, response in zip(answers(host, requests), whole.retrieve(requests), strict=True):
            assert_alike(answer, response.to_dict())

    with under_torchrun(tmp_path / "ads.pt", 2, device="cuda:0") as host:
        assert host.manage("GET", "/models/ads").json[0]["device"] == "cuda:0"
        compare(varied(world, 1, 90))
        assert host.change("upsert", items=rows).status == host.change("pause", campaign_ids=["c2"]).status == 200
        whole.upsert(rows)
        whole.pause(campaign_ids=["c2"])
        compare(later)
        question = {"request": later[-1], "item_id": "new-4"}
        assert host.manage("POST", "/explain/ads", body=question).json["rank"] == whole.explain(**question)["rank"]
