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
from silvergrace.live import builder, rule_cache
from silvergrace.live.engine import LiveEngine
from silvergrace.live.fresh_segment import FreshSegment
from silvergrace.live.mask import LiveMask
from tests.editing import upsert_leniently
from tests.plain_catalog import PlainCatalog, random_ad, random_feed, random_names, random_patch, rows_of
from tests.worlds import (
    NOON,
    ODD_IDS,
    WIDTH,
    assert_all_alike,
    assert_promises,
    catalog,
    in_modes,
    names,
    not_partial,
    vector_catalog,
)

IDS = ODD_IDS + names(110)
OPEN = dict.fromkeys(["targeting", "start", "end"])
WHOLE = not_partial(
    {
        "index": {"lists": 4},
        "retrieval": {"items_per_sid": 256},
        "value": {"formula": "relevance * coalesce(bid, 2)"},
    }
)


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


@pytest.fixture(scope="module")
def axes_path(publish):
    return publish(vector_catalog(np.eye(WIDTH)))


@pytest.fixture(scope="module")
def pair_path(publish):
    return publish(vector_catalog(np.eye(2)))


def found(model, **request):
    """The ids of every mode, which must agree."""
    first, *others = (set(one.ids) for one in model.retrieve(in_modes(time=NOON, **request)))
    assert others == [first, first]
    return first


def run_sequence(model, ads, steps, requests_each):
    rng, plain = random.Random(2), PlainCatalog(ads, IDS)
    for step in range(steps):
        actions = ["pause", "resume", "resume", "upsert", "upsert", "patch", "feed", "feed", "delete"]
        action = ["upsert", "feed", "pause", "patch"][step] if step < 4 else rng.choice(actions)
        if action == "upsert":
            new = {id: random_ad(rng) for id in rng.sample(IDS, rng.choice([1, 2, 5, 30]) if step else 30)}
            created = len(new.keys() - plain.ads.keys())
            for id, ad in new.items():
                plain.patch(id, ad.cells())
            assert model.upsert(rows_of(new, rng)) == {"created": created, "updated": len(new) - created, "skipped": 0}
        elif action in ("patch", "feed"):
            patches = {id: random_patch(rng) for id in rng.sample(IDS, 6)}
            if action == "feed":
                patches = {id: (cells, cells) for id, cells in random_feed(rng, rng.sample(IDS, 30)).items()}
            known = patches.keys() & plain.ads.keys()
            for id in known:
                plain.patch(id, patches[id][1])
            reply = model.upsert([{"item_id": id} | row for id, (row, _) in patches.items()], create=False)
            assert reply == {"created": 0, "updated": len(known), "skipped": len(patches) - len(known)}
        else:
            named = {"item_ids": rng.sample(IDS, 8)} if action == "delete" else random_names(rng, IDS)
            for one in (plain, model):
                getattr(one, action)(**named)
        requests, eligible = plain.requests(step, requests_each if step else 0)
        if action == "feed":
            requests[:2], eligible[:2] = (part[:requests_each] for part in plain.number_requests(rng))
        for one in zip(requests, model.retrieve(requests), eligible):
            assert_promises(*one)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow), "numba"], indirect=True)
def test_a_random_sequence_agrees_with_a_plain_catalog(path, ads, load, interpreted, monkeypatch):
    monkeypatch.setattr(rule_cache, "PAGE", 8)
    monkeypatch.setattr(rule_cache, "THIN_PAGE", 3)
    monkeypatch.setattr(builder, "TIERS", (3, 12))
    run_sequence(load(path), ads, *((3, 1) if interpreted else (50, 9)))


@pytest.mark.parametrize("matcher", ["exact", pytest.param("prefix", marks=pytest.mark.slow)])
def test_upserted_items_are_answered_as_if_they_were_published(republish, device, matcher, monkeypatch):
    monkeypatch.setattr(builder, "TIERS", (3, 12))
    rng = random.Random(3)
    ads = {id: random_ad(rng) for id in IDS}
    rows = [row | {"bid": rng.choice([None, 1, 3])} for row in rows_of(ads, rng)]
    rows[60:] = [row | {"tier": rng.choice([None, "a", "b"])} for row in rows[60:]]
    whole = silvergrace.load(republish(rows, WHOLE, matcher=matcher), device)
    earlier = [row | {"text": "other", "targeting": None} for row in rows[:10]]
    earlier += [row | {"bid": 5 + at % 2} for at, row in enumerate(rows[10:50])]
    model = silvergrace.load(republish(earlier, WHOLE, matcher=matcher), device)
    for part in (rows[50:-2], rows[:10], rows[-2:]):
        model.upsert(part)
    model.upsert(rows[10:20])  # whose bids alone differ
    model.upsert([{"item_id": row["item_id"], "bid": row["bid"]} for row in rows[20:50]])
    assert (len(model._engine.snapshot.fresh), model._engine.catalog.count_fresh()) == (3, len(rows) - 40)
    requests = PlainCatalog(ads, IDS).requests(0, 45)[0]
    requests += in_modes(cap={"advertiser_id": 2}, time=NOON) + in_modes(cap={"tier": 1}, time=NOON)
    requests += in_modes(cap={"bid": 2}, time=NOON) + in_modes(filter="bid NOT BETWEEN 2 AND 2.5", time=NOON)
    requests += in_modes(filter="tier = 'a' OR (tier IS NULL AND bid = 3)", time=NOON)
    assert_all_alike(model.retrieve(requests), whole.retrieve(requests))


def test_a_pause_steers_the_beam_and_names_one_id(path, ads, load, interpreted):
    model = load(path)
    model.upsert([{"item_id": id, "text": "golf"} | OPEN for id in ("9007199254740992", "9007199254740993")])
    model.pause([9007199254740993, *(set(ads) - {"9007199254740992"})])
    modes = ["generative"] if interpreted else ["generative", "ann", "hybrid"]
    assert [one.ids for one in model.retrieve(in_modes(modes, k=1))] == [["9007199254740992"]] * len(modes)


def test_a_resume_lifts_only_the_pause_that_it_names_and_a_pause_waits_for_its_item(path, device):
    model = silvergrace.load(path, device)
    model.pause(["new"], campaign_ids=["cafe\u0301"], advertiser_ids=[77])
    model.upsert([{"item_id": "new", "text": "golf", "campaign_id": "café", "advertiser_id": "77", "colour": "red"}])
    for named in ({"item_ids": ["new"]}, {"advertiser_ids": ["77"]}, {"campaign_ids": ["café"]}):
        assert found(model, filter="colour = 'red'") == set()
        model.resume(**named)
    assert found(model, filter="colour = 'red'") == {"new"}


def test_a_new_item_under_an_unseen_prefix_is_decoded(sid_path, load):
    model = load(sid_path)
    model.upsert([{"item_id": "new", "text": "golf", "sid": [0, 3, 4], "n": -1}])
    assert model.retrieve([{"mode": "generative", "filter": "n < 0"}])[0].ids == ["new"]


def test_the_best_item_is_not_returned_from_the_fresh_segment_if_it_is_ineligible(axes_path, load):
    model, vector = load(axes_path), [1.0] * WIDTH
    model.upsert([{"item_id": "é" * 40, "embedding": np.full(WIDTH, 9), "targeting": "country = 'NZ'"}])
    first, second = model.retrieve([{"vector": vector, "user": {"country": one}, "k": 20} for one in ("NZ", "US")])
    assert (first.ids[0], round(float(first.scores[0]))) == ("é" * 40, 9 * WIDTH)
    assert sorted(second.ids) == sorted(names(WIDTH))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"targeting": "age >"}, "field targeting"),
        ({"text": "golf", "sid": [0, 0, 5]}, "field sid: this model needs 3 codes"),
        ({"text": "no sid"}, "field sid"),
        ({"sid": [0, 0, 0], "embedding": [1.0]}, "field embedding: this model was not trained on embeddings"),
    ],
)
def test_a_batch_with_a_row_that_cannot_be_served_changes_nothing_or_withholds_it(sid_path, row, message):
    engine = LiveEngine(sid_path, "cpu")
    model = silvergrace.Model(engine)
    rows = [{"item_id": "new", "text": "golf", "sid": [1, 1, 1], "n": 0}, {"item_id": "item-0"} | row]
    with pytest.raises(InputError, match=rf"items\[1\], {message}"):
        model.upsert(rows)
    assert found(model, filter="n = 0") == {"item-0"}
    upsert_leniently(engine, rows)
    assert found(model, filter="n = 0 OR n IS NULL") == {"new"}
    assert engine.catalog.withheld["item-0"].startswith(message)
    assert model.item("item-0")["status"] == "withheld"
    model.delete(["item-0"])
    assert not engine.catalog.withheld


def test_the_fresh_segment_has_limits_and_grows_up_to_them(path, device, monkeypatch):
    monkeypatch.setattr(builder, "MOST_FRESH", 2100)
    model = silvergrace.load(path, device)
    for part in np.split(np.arange(2100), [10]):
        model.upsert(
            pd.DataFrame({"n": part, "text": "golf"}, pd.Index([f"a-longer-id-{n}" for n in part], name="item_id"))
        )
        assert found(model, filter=f"n = {part[-1]}") == {f"a-longer-id-{part[-1]}"}
    for row in ({"item_id": "more", "text": "golf"}, {"item_id": "a-longer-id-0"} | {f"c{n}": 1 for n in range(257)}):
        with pytest.raises(InputError, match="at most 2,100 upserted items"):
            model.upsert(pa.Table.from_pylist([row]))


def test_replaced_rows_are_freed_by_the_next_edit(path):
    model = silvergrace.load(path, "cpu")
    references = []
    for turn in range(3):
        model.upsert([{"item_id": "new", "text": "golf", "turn": turn}])
        if turn == 0:
            (row,) = model._engine.snapshot.fresh[0].items.rows
        references.append(sys.getrefcount(row) - 2)  # but for `row` and the argument
    assert references == [1, 1, 0]


def test_a_request_that_was_prepared_before_an_edit_is_answered_after_it(path, device):
    engine = LiveEngine(path, device)
    model, request = silvergrace.Model(engine), {"filter": "colour = 'red'", "cap": {"colour": 5}}
    red = {"text": "golf", "colour": "red"}
    model.upsert([red | {"item_id": "b"}])
    prepared = [engine.prepare(request)]
    earlier = engine.submit(prepared)
    model.upsert([red | {"item_id": "a", "colour": "blue"}, red | {"item_id": "c" * 70}])
    assert earlier.result()[0].ids == ["b"]
    assert sorted(engine.answer(prepared)[0].ids) == ["b", "c" * 70]
    model.delete(["a", "b", "c" * 70])
    assert engine.answer(prepared)[0].ids == []
    with pytest.raises(InputError, match="no column colour"):
        model.retrieve([request])


def test_a_filter_that_was_compiled_before_a_change_of_bid_reads_the_new_bids(adult_path, device):
    engine = LiveEngine(adult_path, device)
    model, request = silvergrace.Model(engine), {"filter": "bid > 1", "user": {"age": 30}}
    prepared = [engine.prepare(request)]
    model.upsert(pa.table({"item_id": ["wine", "toy"], "bid": [0.5, 1.25]}))
    assert (engine.answer(prepared)[0].ids, engine.catalog.count_fresh()) == (["toy"], 0)
    model.upsert([{"item_id": "new", "text": "golf"}])
    model.delete(["new"])
    assert engine.answer(prepared)[0].ids == ["toy"]
    assert model.explain(request, "wine")["clauses"][0]["values"] == {"bid": ["0.5"]}
    with pytest.raises(InputError, match=r"items\[1\], field title"):
        model.upsert([{"item_id": id, "bid": 9} for id in ("wine", "misspelt")])
    model.upsert([{"item_id": "wine", "targeting": None}])
    assert (found(model, filter="bid = 0.5"), model.item("wine")["edited"]) == ({"wine"}, ["bid", "targeting"])


def test_no_request_sees_half_of_a_batch(path, device):
    model = silvergrace.load(path, device)

    def swap(turn):
        """Exactly one of the two passes the filter."""
        rows = [{"item_id": id, "text": "golf", "on": turn % 2 == place} for place, id in enumerate(["007", "new"])]
        model.upsert([row | OPEN for row in rows])

    swap(0)
    with ThreadPoolExecutor(1) as pool:
        editing = [pool.submit(swap, turn) for turn in range(1, 12)]
        while not editing[-1].done():
            assert [len(one.ids) for one in model.retrieve(in_modes(filter="on = true"))] == [1, 1, 1]
    assert [one.exception() for one in editing] == [None] * 11


def test_an_item_is_explained_as_it_is_served_until_its_delete_is_committed(path, monkeypatch):
    model, request, seen = silvergrace.load(path, "cpu"), {"filter": "colour = 'red'"}, []
    model.upsert([{"item_id": id, "text": "golf", "colour": "red"} for id in "abc"])
    planes = LiveMask.planes  # which a commit makes before it takes the engine's lock

    def explaining(mask):
        seen.append(("a" in model.retrieve([request])[0].ids, model.explain(request, "a")["reason"]))
        return planes(mask)

    monkeypatch.setattr(LiveMask, "planes", explaining)
    model.delete(["a"])
    assert (seen, model.explain(request, "a")["reason"]) == ([(True, "returned")], "not_in_catalog")


ADULT = {
    "item_id": "wine",
    "text": "topic1 golf",
    "targeting": "age >= 21",
    "start": "2026-01-01T00:00:00Z",
    "end": "2999-01-01T00:00:00Z",
    "campaign_id": "7",
    "tags": ["red", "dry"],
    "bid": 1.5,
}


@pytest.fixture(scope="module")
def adult_path(republish):
    return republish([ADULT, {"item_id": "toy", "text": "topic2", "campaign_id": "8", "advertiser_id": "acme"}])


@pytest.mark.parametrize("content", [{}, {"text": ADULT["text"]}])
def test_changing_a_bid_changes_nothing_else(adult_path, device, content):
    model = silvergrace.load(adult_path, device)
    requests = [*in_modes(user={"age": 30}), {"mode": "generative", "rank": False, "user": {"age": 30}}]
    before, published = model.retrieve(requests), model.item("wine")
    row = {name: value for name, value in ADULT.items() if name != "text"} | {"title": ADULT["text"]}
    assert published == {"status": "serving", "item": row | {"advertiser_id": None}, "edited": []}

    assert model.upsert([{"item_id": "wine", "bid": 2} | content]) == {"created": 0, "updated": 1, "skipped": 0}
    edited = ["bid", "title"][: 1 + len(content)]
    assert model.item("wine") == {"status": "serving", "item": published["item"] | {"bid": 2}, "edited": edited}
    assert_all_alike(model.retrieve(requests), before)
    assert (found(model, user={"age": 13}), found(model, user={"age": 21}, filter="bid = 2")) == ({"toy"}, {"wine"})
    assert model._engine.snapshot.titles(["wine"]) == [ADULT["text"]]
    model.pause(campaign_ids=[7])
    assert (found(model, user={"age": 30}), model.item("wine")["status"]) == ({"toy"}, "paused")


def test_a_history_reads_the_published_vector_once_an_items_content_is_put_back(adult_path):
    model, request = silvergrace.load(adult_path, "cpu"), {"history": ["wine"], "filter": "campaign_id = 8"}
    before = model.retrieve([request])
    model.upsert([{"item_id": id, "text": "topic3"} for id in ("wine", "a", "b")])
    assert model.retrieve([request])[0].scores != pytest.approx(before[0].scores, abs=0.01)
    model.upsert([{"item_id": "wine", "text": ADULT["text"]}])
    assert_all_alike(model.retrieve([request]), before)


def test_null_clears_a_column_and_a_deleted_item_comes_back_with_its_last_row(adult_path):
    model = silvergrace.load(adult_path, "cpu")
    model.upsert([{"item_id": "wine", "targeting": "age >= 25", "tags": None}, ADULT | {"item_id": "beer"}])
    model.delete(["wine", "beer"])
    assert [model.item(id)["status"] for id in ("wine", "beer")] == ["deleted"] * 2
    for id in ("wine", "misspelt"):
        with pytest.raises(InputError, match=r"items\[0\], field title: .* needs a title or a text"):
            model.upsert([{"item_id": id, "bid": 3}])
        assert model.upsert([{"item_id": id, "text": "x"}], create=False) == {"created": 0, "updated": 0, "skipped": 1}
    assert found(model, user={"age": 30}) == {"toy"}
    assert model.upsert([{"item_id": id, "title": "Back", "bid": 3} for id in ("wine", "beer")])["created"] == 2
    assert [found(model, user={"age": age}, filter="bid = 3") for age in (20, 21)] == [set(), {"beer"}]
    assert found(model, user={"age": 25}, filter="tags IS NULL AND campaign_id = 7") == {"wine"}
    assert model.item("wine")["edited"] == ["bid", "tags", "targeting", "title"]
    with pytest.raises(InputError, match="no item 'misspelt'"):
        model.item("misspelt")


def test_a_flight_is_checked_against_the_bound_that_stays(adult_path):
    model = silvergrace.load(adult_path, "cpu")
    with pytest.raises(InputError, match=r"items\[1\], field end: .* from 2026-01-01T00:00:00Z until 2026-01-01"):
        model.upsert([{"item_id": "toy", "bid": 1}, {"item_id": "wine", "end": "2025-12-31"}])
    model.upsert([{"item_id": "wine", "end": "2026-01-01"}])
    times = ("2026-01-01T23:59:59Z", "2026-01-02T00:00:00Z")
    assert [len(model.retrieve([{"user": {"age": 30}, "time": time}])[0].ids) for time in times] == [2, 1]
    assert (model.item("wine")["status"], model.item("toy")["edited"]) == ("out_of_flight", [])


def test_a_pause_and_a_resume_say_what_they_did(adult_path, device, pair_path):
    model, none = silvergrace.load(adult_path, device), {"item_ids": [], "campaign_ids": [], "advertiser_ids": []}
    model.upsert([ADULT | {"item_id": id} for id in ("beer", "gin")] + [{"item_id": "toy", "campaign_id": 9}])
    model.delete(["gin"])
    reply = model.pause(["wine", "gin"], campaign_ids=[7, 8, "sprign"])
    assert reply == {"matched": 2, "unmatched": none | {"item_ids": ["gin"], "campaign_ids": ["8", "sprign"]}}
    reply = model.resume(campaign_ids=[7, "other"], advertiser_ids=["acme"])
    unmatched = none | {"campaign_ids": ["other"], "advertiser_ids": ["acme"]}
    assert reply == {"lifted": 1, "unmatched": unmatched, "still_paused": 1}
    assert found(model, user={"age": 30}) == {"beer", "toy"}

    bare = silvergrace.load(pair_path, "cpu")
    with pytest.raises(InputError, match="field campaign_ids: the catalog has no column campaign_id"):
        bare.pause(["item-0"], campaign_ids=["spring"])
    assert bare.item("item-0")["status"] == "serving"


def test_a_small_upsert_indexes_few_items_however_many_came_before(pair_path, monkeypatch):
    model, built = silvergrace.load(pair_path, "cpu"), []
    monkeypatch.setattr(builder, "TIERS", (4, 32))
    model.upsert([{"item_id": f"n{n}", "embedding": [1, n], "n": n} for n in range(200)])
    monkeypatch.setattr(builder, "FreshSegment", lambda *args: built.append(len(args[0].rows)) or FreshSegment(*args))
    for n in range(12):
        model.upsert([{"item_id": f"n{n}", "n": -1}])
    model.delete(["n100"])
    assert built == [1, 2, 3, 4, 5, 1, 2, 3, 4, 10, 1, 2]
    asked = [{"vector": [1, 1], "k": 500, "filter": filter} for filter in ("n < 0", "n >= 0")]
    assert [len(one.ids) for one in model.retrieve(asked)] == [12, 187 + 2]  # and the published ones
