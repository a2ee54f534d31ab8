"""A shard's engine and its collectives in this process, in a world of one, and the merging of parts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import silvergrace
from silvergrace.request.parsing import parse_request
from silvergrace.sharding.group import Group, _prove, card_of, suits_nccl
from silvergrace.sharding.merging import ShardHits, merge
from silvergrace.sharding.shard import Shard
from tests.worlds import NOON, assert_alike


@pytest.fixture
def shard_on(world_file, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def load(device):
        shard = Shard(world_file, device, 64)
        shard.group = Group(dist.HashStore(), 0, 1, device if suits_nccl([card_of(device)]) else None, 120)
        return shard

    yield load
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu, id="nccl")])
def test_histories_pass_through_the_collectives_unchanged(shard_on, name, world, world_file, monkeypatch):
    shard, model, reduced = shard_on(device := torch.device(name)), silvergrace.load(world_file, name), set()
    all_reduce = dist.all_reduce
    monkeypatch.setattr(
        dist,
        "all_reduce",
        lambda sent, group=None: reduced.add(dist.get_backend(group)) or all_reduce(sent, group=group),
    )
    batches = [world.requests(seed, 12)[0] for seed in range(3)]
    launched = [shard.search(list(map(parse_request, batch))) for batch in batches]  # all before any is read
    for batch, outcomes in zip(batches, launched):
        for request, outcome, expected in zip(batch, outcomes, model.retrieve(batch), strict=True):
            found = merge([outcome()], request["k"], 0)
            assert_alike({"ids": found.names(), "scores": found.scores}, expected.to_dict())
    assert reduced == {"nccl" if device.type == "cuda" else "gloo"}
    assert bool(shard.snapshot.executor._replays) == (device.type == "cuda")


def test_a_request_that_breaks_a_shard_fails_alone(shard_on, monkeypatch):
    shard = shard_on(torch.device("cpu"))
    submit = shard.submit
    monkeypatch.setattr(shard, "submit", lambda batch: 1 / all(one.request.k != 2 for one in batch) and submit(batch))
    first, second, third = shard.search([parse_request({"k": k, "time": NOON}) for k in (1, 2, 3)])
    assert (len(first().sources), type(second), len(third().sources)) == (1, ZeroDivisionError, 3)


def test_a_group_is_refused_if_a_member_lacks_the_key():
    def join(store, rank, key):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return _prove(dist.ProcessGroupGloo(store, rank, 2, options), key)

    for keys, refused in (([b"ours", b"ours"], []), ([b"ours", b"guess"], ["rank 1 is no", "rank 0 is no"])):
        with ThreadPoolExecutor(2) as pool:
            store = dist.HashStore()
            errors = [one.exception() for one in [pool.submit(join, store, *pair) for pair in enumerate(keys)]]
        assert all(text in str(error) for text, error in zip(refused, filter(None, errors), strict=True))


def part(scores, ids, matches=None, groups=None):
    packed = None if matches is None else np.float32(matches).tobytes()
    return ShardHits(np.float32(scores).tobytes(), bytes(len(scores)), ids, packed, groups)


def test_a_semantic_id_that_shards_round_differently_still_ties():
    parts = [part([-1, -1, -2], ["a", "c", "d"], [3, 1, 9]), part([-1.000001], ["b"], [2]), part([], [], [])]
    merged = merge(parts, 4, 0)
    assert merged.names() == list("abcd")
    assert (np.diff(merged.scores) <= 0).all()


def test_slots_of_different_widths_merge_under_a_cap():
    narrow, wide = b"a".ljust(7, b"\0") + b"\1" + b"b".ljust(7, b"\0") + b"\1", b"longer-id".ljust(15, b"\0") + b"\x09"
    parts = [part([3, 1], narrow, groups=["x", "x"]), part([2], wide)]
    assert merge(parts, 3, 1).names() == ["a", "longer-id"]


def test_nccl_needs_a_card_for_each_rank():
    assert [suits_nccl(cards) for cards in (["a", "b"], ["a", "a"], ["a", None])] == [True, False, False]
