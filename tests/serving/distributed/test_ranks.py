"""Two ranks with a secret, which nothing restarts, as on two machines. The tests follow one host's life."""

import shutil

import numpy as np
import psutil
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.artifact.shards import shard_of, shard_path
from silvergrace.publish import build
from silvergrace.serving.distributed.shard_worker import device_of
from silvergrace.serving.distributed.world import World
from tests.custom_modules import Moody, Plain
from tests.serving.hosts import Host, has_ended, running, wait_until
from tests.serving.ranks import ByHand, family, free_port, serve_command, variables
from tests.worlds import NOON, WIDTH, names, vector_catalog

VECTORS = np.random.default_rng(0).normal(size=(100_000, WIDTH))  # more than a search reads by default, in a shard too
FEW = {"history": ["unknown", *names(40), "unknown"], "filter": "n < 200", "k": 200, "time": NOON}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A set, and the unsharded model."""
    folder, parts = tmp_path_factory.mktemp("ranks"), {"encoder": Plain(ranks=False), "ranker": Moody(ranks=True)}
    for name, count in (("ads.pt", 2), ("whole.pt", 1)):
        build(vector_catalog(VECTORS), out=folder / name, shards=count, device="cpu", **parts)
    return folder / "ads.pt", silvergrace.load(folder / "whole.pt", "cpu")


@pytest.fixture(scope="module")
def ranks(published):
    with ByHand(published[0], 2, SILVERGRACE_RANK_SECRET="a secret for these tests") as ranks:
        ranks.second, _ = ranks.start(1)
        ranks.host = Host(*ranks.start(0))
        yield ranks


def assert_unready(host):
    assert [host.call("GET", route).status for route in ("/v2/health/ready", "/v2/health/live")] == [503, 200]
    assert host.predict(FEW).status == 503


def assert_whole(host, whole):
    host.await_ping(200)
    answer, (expected,) = host.predict(FEW).json, whole.retrieve([FEW])
    assert answer["ids"] == expected.ids
    assert answer["scores"] == pytest.approx(expected.scores.tolist(), abs=1e-3)


@pytest.mark.slow
def test_your_own_parts_read_the_whole_history(ranks, published):
    assert_whole(ranks.host, published[1])
    bad, sound = ranks.host.infer([FEW | {"user": {"mood": 9}}, FEW])
    assert "tokenizer" in bad["error"]
    assert len(sound["ids"]) == FEW["k"]


@pytest.mark.slow
def test_a_rank_with_another_secret_is_told_so(ranks, published):
    environment = ranks.environment(1) | {"SILVERGRACE_RANK_SECRET": "the secret of another host"}
    assert "does not have this rank's SILVERGRACE_RANK_SECRET" in refusal(published[0], **environment)
    assert_whole(ranks.host, published[1])


@pytest.mark.slow
def test_a_partial_search_loses_no_recall(ranks, published):
    queries = np.random.default_rng(1).normal(size=(32, WIDTH))
    requests = [{"vector": query.tolist(), "mode": "ann", "rank": False, "k": 200} for query in queries]
    best = [{f"item-{row}" for row in np.argsort(-VECTORS @ query)[:200]} for query in queries]
    found = [one.ids for one in published[1].retrieve(requests)], [one["ids"] for one in ranks.host.infer(requests)]
    unsharded, sharded = (np.mean([len(truth & set(ids)) / 200 for truth, ids in zip(best, lists)]) for lists in found)
    print("Recall@200, unsharded and sharded:", unsharded, sharded)  # for docs/benchmarks.md
    assert 1 > unsharded <= sharded


@pytest.mark.slow
def test_a_killed_rank_makes_an_idle_host_unready_until_it_is_started_again(ranks, published):
    host, whole, peers = ranks.host, published[1], family(ranks.second)
    row = {"item_id": "new", "embedding": [1.0] * WIDTH, "n": 3}
    paused = [next(id for id in names(9) if shard_of(id, 2) == index) for index in range(2)]
    assert host.change("upsert", items=[row]).status == 200
    ranks.second.kill()
    host.await_ping(503)
    assert_unready(host)
    wait_until(lambda: all(map(has_ended, peers)))
    assert host.change("upsert", items=[row | {"item_id": "refused"}]).status == 503
    assert host.change("pause", item_ids=paused).status == 200

    ranks.second, _ = ranks.start(1)
    whole.upsert([row])
    whole.pause(paused)
    assert_whole(host, whole)


@pytest.mark.slow
def test_a_request_that_waits_for_a_stopped_worker_fails_and_the_worker_is_ended(ranks):
    (peer,) = family(ranks.second)
    peer.suspend()
    reply = ranks.host.predict(FEW)
    assert (reply.status, "restarting" in reply.json["message"]) == (503, True)  # and so not by the call's own timeout
    assert_unready(ranks.host)
    wait_until(lambda: has_ended(peer))


@pytest.mark.slow
def test_a_stopped_rank_is_missed_and_joins_again_and_ends_with_the_host(ranks):
    host, second = ranks.host, psutil.Process(ranks.second.pid)
    losses, joins = (host.log().count(event) for event in ('"rank lost"', '"rank joined"'))
    second.suspend()
    wait_until(lambda: host.log().count('"rank lost"') > losses)
    host.await_ping(503)
    second.resume()
    wait_until(lambda: host.log().count('"rank joined"') > joins)
    everyone = family(host.process) + family(second)
    host.process.terminate()
    assert (host.process.wait(120), ranks.second.wait(120)) == (0, 0)
    assert all(map(has_ended, everyone))


@pytest.mark.slow
def test_a_rank_exits_with_an_error_unless_the_host_has_stopped(tmp_path):
    """Or torchrun would not restart it. The third rank never comes, so nothing loads."""
    build(vector_catalog(VECTORS[:20]), out=tmp_path / "ads.pt", shards=3, device="cpu")
    with ByHand(tmp_path / "ads.pt", 3) as ranks:
        first, log = ranks.start(0)
        for joins, end in enumerate([lambda rank: rank.terminate(), lambda _: first.kill()], 1):
            second, _ = ranks.start(1)
            wait_until(lambda joins=joins: log().count('"rank joined"') == joins)
            end(second)
            assert second.wait(120) == 1


def test_each_rank_takes_its_own_gpu(monkeypatch):
    for name, stand_in in {"is_available": lambda: True, "device_count": lambda: 2}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    second, third = (World(rank, 3, rank, "127.0.0.1", 1, False) for rank in (1, 2))
    assert [str(device_of(name, second)) for name in (None, "cuda", "cuda:0")] == ["cuda:1", "cuda:1", "cuda:0"]
    with pytest.raises(InputError, match="--device cuda:0"):
        device_of(None, third)


def refusal(path, **environment):
    with running(*serve_command(path), **environment) as (process, log):
        assert process.wait(120) == 2, log()
        return log().splitlines()[-1]


@pytest.mark.slow
def test_a_host_with_the_wrong_ranks_says_what_to_run(published, tmp_path):
    folder, command = published[0], "Run: torchrun --nproc-per-node 2 --master-port 29500 -m silvergrace serve"
    shutil.copytree(folder, tmp_path / "ads/1.pt")
    assert f"this host has 1. {command} {tmp_path}" in refusal(tmp_path)
    assert f"this host has 3. {command} {tmp_path}" in refusal(tmp_path, **variables(0, 3, free_port()))
    assert f"serve it alone. {command} {tmp_path / 'ads/1.pt'}" in refusal(tmp_path / "ads")  # and not its last shard
    assert "--shards 2" in refusal(shard_path(folder, 0), **variables(0, 2, free_port()))
    assert "RANK is '2'" in refusal(folder, **variables(2, 2, free_port()))
