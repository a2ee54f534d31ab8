"""Pauses, deletes and upserts on the Python model."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import silvergrace
from silvergrace import InputError
from silvergrace.engine import Engine
from silvergrace.live import catalog as live
from silvergrace.live import rule_book
from silvergrace.live.edits import parse_rows
from tests.end_to_end.plain_catalog import PlainCatalog, random_ad, random_names, rows_of
from tests.end_to_end.worlds import (
    NOON,
    ODD_IDS,
    WIDTH,
    assert_all_alike,
    assert_promises,
    catalog,
    in_modes,
    names,
    vector_catalog,
)

IDS = ODD_IDS + names(110)
WHOLE = {
    "index": {"lists": 4},
    "retrieval": {"items_per_sid": 256},
    "value": {"formula": "relevance * coalesce(bid, 2)"},
}


@pytest.fixture(scope="module")
def ads():
    rng = random.Random(1)
    return {id: random_ad(rng) for id in IDS[:60]}


@pytest.fixture(scope="module")
def path(republish, ads):
    return republish(rows_of(ads, random.Random(0)))


@pytest.fixture(scope="module")
def sid_path(train):
    return train(catalog(40, sid=[[item % 4, item % 4, item % 5] for item in range(40)]))


def found(model, **request):
    """The ids of every mode, which must agree."""
    first, *others = (set(one.ids) for one in model.retrieve(in_modes(time=NOON, **request)))
    assert others == [first, first]
    return first


def run_sequence(model, ads, steps, requests_each):
    rng, plain = random.Random(2), PlainCatalog(ads, IDS)
    for step in range(steps):
        action = (
            ["upsert", "pause"][step] if step < 2 else rng.choice(["pause", "resume", "resume", "upsert", "delete"])
        )
        if action == "upsert":
            new = {id: random_ad(rng) for id in rng.sample(IDS, rng.choice([1, 5, 30]) if step else 30)}
            plain.ads |= new
            model.upsert(rows_of(new, rng))
        else:
            named = {"item_ids": rng.sample(IDS, 8)} if action == "delete" else random_names(rng, IDS)
            for one in (plain, model):
                getattr(one, action)(**named)
        requests, eligible = plain.requests(step, requests_each if step else 0)
        for one in zip(requests, model.retrieve(requests), eligible):
            assert_promises(*one)


def test_a_random_sequence_agrees_with_a_plain_catalog(path, ads, load, interpreted, monkeypatch):
    monkeypatch.setattr(rule_book, "PAGE", 8)
    monkeypatch.setattr(rule_book, "THIN_PAGE", 3)
    run_sequence(load(path), ads, *((2, 1) if interpreted else (40, 9)))


@pytest.mark.parametrize("matcher", ["exact", "prefix"])
def test_upserted_items_are_answered_as_if_they_were_published(republish, device, matcher):
    rng = random.Random(3)
    ads = {id: random_ad(rng) for id in IDS}
    rows = [row | {"bid": rng.choice([None, 1, 3])} for row in rows_of(ads, rng)]
    rows[60:] = [row | {"tier": rng.choice([None, "a", "b"])} for row in rows[60:]]
    whole = silvergrace.load(republish(rows, WHOLE, matcher=matcher), device)
    earlier = [row | {"text": "other", "targeting": None} for row in rows[:10]] + rows[10:50]
    model = silvergrace.load(republish(earlier, WHOLE, matcher=matcher), device)
    model.upsert(rows[50:])
    model.upsert(rows[:10])
    requests = PlainCatalog(ads, IDS).requests(0, 45)[0]
    requests += in_modes(cap={"advertiser_id": 2}, time=NOON) + in_modes(cap={"tier": 1}, time=NOON)
    requests += in_modes(filter="tier = 'a' OR (tier IS NULL AND bid = 3)", time=NOON)
    assert_all_alike(model.retrieve(requests), whole.retrieve(requests))


def test_a_pause_steers_the_beam_and_names_one_id(path, ads, load, interpreted):
    model = load(path)
    model.upsert([{"item_id": id} for id in ("9007199254740992", "9007199254740993")])
    model.pause([9007199254740993, *(set(ads) - {"9007199254740992"})])
    modes = ["generative"] if interpreted else ["generative", "ann", "hybrid"]
    assert [one.ids for one in model.retrieve(in_modes(modes, k=1))] == [["9007199254740992"]] * len(modes)


def test_a_resume_lifts_only_the_pause_that_it_names_and_a_pause_waits_for_its_item(path, device):
    model = silvergrace.load(path, device)
    model.pause(["new"], campaign_ids=["cafe\u0301"], advertiser_ids=[77])
    model.upsert([{"item_id": "new", "campaign_id": "café", "advertiser_id": "77", "colour": "red"}])
    for named in ({"item_ids": ["new"]}, {"advertiser_ids": ["77"]}, {"campaign_ids": ["café"]}):
        assert found(model, filter="colour = 'red'") == set()
        model.resume(**named)
    assert found(model, filter="colour = 'red'") == {"new"}


def test_a_new_item_under_an_unseen_prefix_is_decoded(sid_path, load):
    model = load(sid_path)
    model.upsert([{"item_id": "new", "sid": [0, 3, 4], "n": -1}])
    assert model.retrieve([{"mode": "generative", "filter": "n < 0"}])[0].ids == ["new"]


def test_the_best_item_is_not_returned_from_the_fresh_segment_if_it_is_ineligible(publish, load):
    model, vector = load(publish(vector_catalog(np.eye(WIDTH)))), [1.0] * WIDTH
    model.upsert([{"item_id": "é" * 40, "embedding": np.full(WIDTH, 9), "targeting": "country = 'NZ'"}])
    first, second = model.retrieve([{"vector": vector, "user": {"country": one}, "k": 20} for one in ("NZ", "US")])
    assert (first.ids[0], round(float(first.scores[0]))) == ("é" * 40, 9 * WIDTH)
    assert sorted(second.ids) == sorted(names(WIDTH))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"sid": [0, 0, 0], "targeting": "age >"}, "field targeting"),
        ({"sid": [0, 0, 5]}, "field sid: this model needs 3 codes"),
        ({"text": "no sid"}, "field sid"),
        ({"sid": [0, 0, 0], "embedding": [1.0]}, "field embedding: this model was not trained on embeddings"),
    ],
)
def test_a_batch_with_a_row_that_cannot_be_served_changes_nothing_or_withholds_it(sid_path, row, message):
    engine = Engine(sid_path, "cpu")
    model, rows = silvergrace.Model(engine), [{"item_id": "new", "sid": [1, 1, 1], "n": 0}, {"item_id": "item-0"} | row]
    with pytest.raises(InputError, match=rf"items\[1\], {message}"):
        model.upsert(rows)
    assert found(model, filter="n = 0") == {"item-0"}
    engine.catalog.install(engine.catalog.draft(parse_rows(rows, {}), [], strict=False))
    assert found(model, filter="n = 0 OR n IS NULL") == {"new"}
    assert engine.catalog.withheld["item-0"].startswith(message)
    model.delete(["item-0"])
    assert not engine.catalog.withheld


def test_the_fresh_segment_has_limits_and_grows_up_to_them(path, device, monkeypatch):
    monkeypatch.setattr(live, "MOST_FRESH", 2100)
    model = silvergrace.load(path, device)
    for part in np.split(np.arange(2100), [10]):
        model.upsert(pd.DataFrame({"item_id": [f"a-longer-id-{n}" for n in part], "n": part}).set_index("item_id"))
        assert found(model, filter=f"n = {part[-1]}") == {f"a-longer-id-{part[-1]}"}
    for row in ({"item_id": "more"}, {"item_id": "a-longer-id-0"} | {f"c{n}": 1 for n in range(257)}):
        with pytest.raises(InputError, match="at most 2,100 upserted items"):
            model.upsert(pa.Table.from_pylist([row]))


def test_replaced_rows_are_freed_by_the_next_edit(path):
    model = silvergrace.load(path, "cpu")
    holders = []
    for turn in range(3):
        model.upsert([{"item_id": "new", "text": "golf"}])
        if turn == 0:
            (row,) = model._engine.catalog.stock.rows
        holders.append(sys.getrefcount(row) - 2)  # but for `row` and the argument
    assert holders == [1, 1, 0]


def test_a_request_that_was_prepared_before_an_edit_is_answered_after_it(path, device):
    engine = Engine(path, device)
    model, request = silvergrace.Model(engine), {"filter": "colour = 'red'", "cap": {"colour": 5}}
    model.upsert([{"item_id": "b", "colour": "red"}])
    prepared = [engine.prepare(request)]
    earlier = engine.submit(prepared)
    model.upsert([{"item_id": "a", "colour": "blue"}, {"item_id": "c" * 70, "colour": "red"}])
    assert earlier.result()[0].ids == ["b"]
    assert sorted(engine.answer(prepared)[0].ids) == ["b", "c" * 70]
    model.delete(["a", "b", "c" * 70])
    assert engine.answer(prepared)[0].ids == []
    with pytest.raises(InputError, match="no column colour"):
        model.retrieve([request])


def test_no_request_sees_half_of_a_batch(path, device):
    model = silvergrace.load(path, device)

    def swap(turn):
        """Exactly one of the two passes the filter."""
        model.upsert([{"item_id": id, "on": turn % 2 == place} for place, id in enumerate(["007", "new"])])

    swap(0)
    with ThreadPoolExecutor(1) as pool:
        editing = [pool.submit(swap, turn) for turn in range(1, 12)]
        while not editing[-1].done():
            assert [len(one.ids) for one in model.retrieve(in_modes(filter="on = true"))] == [1, 1, 1]
    assert [one.exception() for one in editing] == [None] * 11
