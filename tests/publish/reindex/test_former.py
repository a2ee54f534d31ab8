"""Items that have left the catalog count in a history, and are never returned."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

import silvergrace
from silvergrace.artifact.shards import shard_of, shard_path
from silvergrace.indexing.strings import strings_of
from silvergrace.publish.compare.flow import compare
from silvergrace.publish.training import cleaning
from silvergrace.request.parsing import parse_request
from silvergrace.sharding.group import Group
from silvergrace.sharding.merging import merge
from silvergrace.sharding.shard import Shard
from tests.bare import loaded_bare
from tests.worlds import NOON, TINY, assert_alike, in_modes

SHELVES, ADS, ENDED = 6, 12, 8  # of each shelf's ads, the first have ended before training
CONFIG = TINY | {
    "training": {"epochs": 4, "learning_rate": 0.01, "input_dropout": 0.1, "dropout": 0.1},
    "compression": {"weights": "int4", "max_recall_loss": 1},
    "value": {"formula": "score + bid"},
}
REQUEST = {"history": ["2-0", "unknown", "2-8", "2-10", "4-1"], "k": 30, "time": NOON}


def table(first):
    ads = [(shelf, ad) for shelf in range(SHELVES) for ad in range(first, ADS)]
    return pa.Table.from_pylist(
        [{"item_id": f"{shelf}-{ad}", "title": f"shelf{shelf} ad{ad}", "bid": 0} for shelf, ad in ads]
    )


def former_ids(path):
    return strings_of(silvergrace.artifact.read(path)[1].codec.former_ids).to_pylist()


def scores(response):
    return dict(zip(response.ids, response.scores))


@pytest.fixture(scope="module")
def events():
    random = np.random.default_rng(0)
    rows = [
        {"user_id": user, "item_id": f"{user % SHELVES}-{ad}", "position": position}
        for user in range(500)
        for position, ad in enumerate(random.choice(ADS, 6, replace=False))
    ]
    return pa.Table.from_pylist(rows)


@pytest.fixture(scope="module")
def path(publish, events):
    return publish(table(ENDED), CONFIG, events=events, holdout=True)


@pytest.fixture(scope="module")
def later(publish, path):
    """Two more ads of each shelf have ended."""
    return publish(table(ENDED + 2), None, from_model=path)


def test_training_learns_ads_that_only_the_log_has(path):
    model = silvergrace.load(path, "cpu")
    assert model.manifest["sizes"]["former_items"] == SHELVES * ENDED
    for shelf in range(SHELVES):
        for response in model.retrieve(in_modes(history=[f"{shelf}-0", f"{shelf}-5"], k=100)):
            assert sorted(response.ids) == sorted(table(ENDED)["item_id"].to_pylist())
            assert {id[0] for id in response.ids[: ADS - ENDED]} == {str(shelf)}


@pytest.mark.slow
def test_a_history_means_the_same_once_its_ads_have_left(path, later, load):
    request = REQUEST | {"mode": "ann"}
    before, after = silvergrace.load(path, "cpu").retrieve([request])[0], load(later).retrieve([request])[0]
    assert scores(after) == pytest.approx(
        {id: scores(before)[id] for id in table(ENDED + 2)["item_id"].to_pylist()}, abs=1e-3
    )
    ids, found = loaded_bare(later, "cpu").recommend(request["history"], {}, 30, "ann", float(NOON))
    assert_alike({"ids": ids, "scores": found.tolist()}, after.to_dict())


def test_an_upsert_of_a_former_id_makes_a_new_item(later):
    model, request = silvergrace.load(later, "cpu"), REQUEST | {"mode": "ann"}
    before = scores(model.retrieve([request])[0])
    assert model.explain(request, "2-0")["reason"] == "not_in_catalog"
    with pytest.raises(silvergrace.InputError):
        model.upsert([{"item_id": "3-0", "bid": 1}])
    model.upsert([{"item_id": "3-0", "title": "shelf3 ad0", "bid": 9}])
    assert [response.ids[0] for response in model.retrieve(in_modes(**REQUEST))] == ["3-0"] * 3
    after = scores(model.retrieve([request])[0])
    assert after.keys() == {*before, "3-0"}
    assert {id: after[id] for id in before} == pytest.approx(before, abs=1e-4)


def test_those_that_left_last_are_kept_and_one_that_returns_is_served(publish, later, monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_FORMER", 2 * SHELVES)
    items = pa.concat_tables([table(ENDED + 3), table(ENDED).slice(0, 1)])
    kept = former_ids(publish(items, None, from_model=later))
    assert {id.split("-")[1] for id in kept[:SHELVES]} == {"10"}
    assert kept[SHELVES:] == [id for id in former_ids(later) if id != "0-8"][:SHELVES]


@pytest.mark.slow
def test_each_shard_holds_its_own_former_items(publish, later, monkeypatch):
    folder = publish(table(ENDED + 2), None, from_model=later, shards=2)
    held = [former_ids(shard_path(folder, index)) for index in range(2)]
    assert held == [[id for id in former_ids(later) if shard_of(id, 2) == index] for index in range(2)]
    assert sorted(former_ids(publish(table(ENDED + 2), None, from_model=folder))) == sorted(former_ids(later))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shard, request = Shard(shard_path(folder, 1), torch.device("cpu"), 4), REQUEST | {"history": held[1][:3]}
    shard.group = Group(dist.HashStore(), 0, 1, None, 120)
    try:
        found = merge([shard.search([parse_request(request)])[0]()], 30, 0)
    finally:
        dist.destroy_process_group()
    whole = scores(silvergrace.load(later, "cpu").retrieve([request])[0])
    assert found.scores.tolist() == pytest.approx([whole[id] for id in found.names()], abs=1e-4)


@pytest.mark.slow
def test_compare_scores_the_users_whose_last_ad_is_still_there(later, events, tmp_path):
    last = events["item_id"].to_pylist()[5::6]
    report = compare(later, events, out=tmp_path, device="cpu")
    assert report["protocol"]["users"] == sum(int(id.split("-")[1]) >= ENDED + 2 for id in last)
    assert report["arms"]["hybrid"]["ndcg@10"] > 0.7
