"""What an ad server adds to a request: candidates, spent campaigns and advertisers, and fields."""

import random
from datetime import date, datetime

import numpy as np
import pytest
import torch

import silvergrace
from silvergrace import InputError
from silvergrace.artifact import load_script
from silvergrace.limits import MAX_FIELDS, MAX_IDS
from silvergrace.runtime import column_values
from silvergrace.runtime.executor import WIDE, widened
from silvergrace.runtime.warmup import _long_lists
from tests.plain_catalog import PlainCatalog, random_ad, random_feed, random_names, rows_of
from tests.random_rules import as_keys
from tests.released import models
from tests.worlds import MODES, NOON, PARTIAL, assert_alike, assert_promises, names, vector_catalog

IDS, PUBLISHED = names(150), 120
COLUMNS = ["age", "Score", "country", "interests", "campaign_id", "advertiser_id"]
RESERVED = ["item_id", "title", "targeting", "start", "end"]


@pytest.fixture(scope="module")
def ads():
    rng = random.Random(0)
    return {id: random_ad(rng) for id in IDS[:PUBLISHED]}


@pytest.fixture(scope="module")
def path(republish, ads):
    return republish(rows_of(ads, random.Random(0)))


def edit(model, plain, seed):
    """Pauses, upserts, deletes and a feed."""
    rng = random.Random(seed)
    changed = {id: random_ad(rng) for id in rng.sample(IDS, 40)}
    model.upsert(rows_of(changed, rng))
    for id, ad in changed.items():
        plain.patch(id, ad.cells())
    feed = random_feed(rng, rng.sample(sorted(plain.ads), 50))
    model.upsert([{"item_id": id} | cells for id, cells in feed.items()])
    for id, cells in feed.items():
        plain.patch(id, cells)
    paused, deleted = random_names(rng, IDS), rng.sample(IDS, 5)
    for catalog in (model, plain):
        catalog.pause(**paused)
        catalog.delete(deleted)


def typed(value):
    """A value with its types, as 1 == 1.0 == True."""
    return list(map(typed, value)) if isinstance(value, list) else (type(value), value)


def assert_fields(model, ids, fields, wanted):
    assert list(fields) == wanted
    items = [model.item(id)["item"] for id in ids]
    for name in wanted:
        assert typed(fields[name]) == typed([item.get(name.lower()) for item in items]), name


def assert_answered(request, response, eligible):
    budget = max(2 * request["k"], PARTIAL["retrieval"]["min_candidates"])
    whole = "candidates" in request and len(eligible) <= budget
    assert_promises(request, response, eligible, *[len(IDS)] * whole)


def test_random_requests_under_pauses_and_edits(load, path, ads, interpreted):
    model, plain = load(path), PlainCatalog(ads, IDS)
    for turn in range(2 if interpreted else 3):
        if turn:
            edit(model, plain, turn)
        requests, eligible = plain.auction_requests(turn, 45)
        if interpreted:  # one pass
            chosen = [at for at, one in enumerate(requests) if one["mode"] != "generative" and one["k"] < 128]
            chosen = sorted(chosen, key=lambda at: (not eligible[at], -len(requests[at])))[:2]
            requests, eligible = [requests[at] for at in chosen], [eligible[at] for at in chosen]
        assert any("candidates" in one and "exclude_campaigns" in one and ids for one, ids in zip(requests, eligible))
        fields = [[], COLUMNS[:1], COLUMNS + RESERVED]
        requests = [request | {"fields": fields[at % 3]} for at, request in enumerate(requests, 2)]
        for request, response, ids in zip(requests, model.retrieve(requests), eligible):
            assert_answered(request, response, ids)
            first = {name: values[:4] for name, values in response.fields.items()}
            assert_fields(model, response.ids[:4], first, request["fields"])


def assert_every_candidate_is_scored(model, reference, ads, interpreted=False):
    """The best half of a list has the scores that the reference gives each item alone."""
    request = {"user": {"age": 30, "country": "US"}, "time": NOON, "history": IDS[:2]}
    listed = sorted(PlainCatalog(ads, IDS).eligible(request))[: 12 if interpreted else 40]
    kinds = [{"mode": "generative", "rank": False}]
    kinds += [] if interpreted else [{"mode": "ann", "rank": False}, *({"mode": mode} for mode in MODES)]
    for kind in kinds:
        asked = request | kind | {"candidates": listed}
        (half,) = model.retrieve([asked | {"k": len(listed) // 2}])
        alone = reference.retrieve([asked | {"candidates": [id], "k": 1} for id in listed])
        best = sorted(alone, key=lambda one: -one.scores[0])[: len(listed) // 2]
        assert_alike(half.to_dict(), {"ids": [one.ids[0] for one in best], "scores": [one.scores[0] for one in best]})


def test_up_to_the_budget_every_candidate_is_scored(load, path, ads, interpreted):
    model = load(path)
    assert_every_candidate_is_scored(model, silvergrace.load(path, "cpu") if interpreted else model, ads, interpreted)


def test_a_matcher_loses_no_candidate(republish, ads):
    model = silvergrace.load(republish(rows_of(ads, random.Random(0)), matcher="prefix"))
    assert_every_candidate_is_scored(model, model, ads)


def test_a_gpu_is_warmed_for_both_long_lists(path):
    engine = silvergrace.load(path)._engine
    usual, requests = engine.snapshot.executor.widths, [engine.prepare(one).encoded for one in _long_lists(engine)]
    assert [widened(usual, [one]) for one in requests] == [usual._replace(candidates=WIDE), usual._replace(filter=WIDE)]


def test_explanations(path, ads):
    model, plain, seen = silvergrace.load(path), PlainCatalog(ads, IDS), set()
    edit(model, plain, 1)
    for request in plain.auction_requests(5, 18)[0]:
        request.pop("filter", None)
        open_to_all = {name: request[name] for name in ("user", "time")}
        passing, eligible = plain.eligible(open_to_all), plain.eligible(request)
        kept = plain.eligible(request | {"candidates": None})
        for ids, reason in [(passing - kept, "excluded"), (kept - eligible, "not_a_candidate")]:
            for id in sorted(ids)[:1] + sorted(ids)[-1:]:
                why = model.explain(request, id)
                assert why["reason"] == reason, request
                seen |= {reason, *why.get("by", ())}
        for id in model.retrieve([request])[0].ids[-1:]:
            assert model.explain(request, id)["reason"] == "returned"
    assert seen >= {"excluded", "not_a_candidate", "exclude_campaigns", "exclude_advertisers"}
    request = {"time": NOON, "candidates": [], "exclude_campaigns": ["c0"], "filter": "FALSE"}
    assert model.explain(request, min(plain.eligible({"time": NOON})))["reason"] == "filtered"


def test_bare_torch(path, ads, device):
    model, module = silvergrace.load(path, "cpu"), load_script(path, device)
    requests, eligible = PlainCatalog(ads, IDS).auction_requests(7, 12)
    fields = [*COLUMNS, "item_id"]
    with torch.no_grad(), torch.jit.optimized_execution(False):
        for request, ids in zip(requests, eligible):
            request = request | {"rank": True, "fields": ["relevance", *fields]}
            lists = {name: list(map(str, request[name])) for name in request if name.startswith(("exclude", "cand"))}
            first = request["history"], as_keys(request["user"]), request["k"], request["mode"], float(request["time"])
            rest = {name: request.get(name) for name in ("filter", "vector", "fields")}
            found, scores, values = module.recommend(*first, **rest, **lists)
            (expected,) = model.retrieve([request])
            assert set(found) <= ids
            assert_alike({"ids": found, "scores": scores.tolist()}, expected.to_dict())
            np.testing.assert_allclose(values.pop("relevance"), expected.fields["relevance"], atol=1e-3)
            assert_fields(model, found, values, fields)
        assert module.recommend([], {}, 5, "generative", float(NOON), candidates=[])[0] == []
        with pytest.raises(torch.jit.Error, match="torch alone cannot read 'title'"):
            module.recommend([], {}, 5, "ann", float(NOON), fields=["title"])


KINDS = {
    "bid": [2.5, 2.0, None, 0.1 + 0.2, -1e-7, 1e20, 1e-45, 0.0],
    "long": [2**63 - 1, 10**15, 10**15 - 1, -(2**53) - 1, None, 0, 7, -7],
    "text": ["007", "7", "1.50", "-0", 'caf\u00e9 "="', "true", None, "1e5"],
    "flag": [True, False, None, True] * 2,
    "tags": [["a", "b"], [], None, ["a"], ["b", "a"], ["1", "x"], ["c", "d", "e"], ["a", "b"]],
    "sizes": [[1, 2], [], [3], [], [2, 1], [5, 5], [1], []],
    "seen": [datetime(2026, 3, 1, 12, 0, 0, 500), None] * 4,
    "day": [date(2026, 3, 1), None] * 4,
    "campaign_id": ["1", "2", None, "caf\u00e9"] * 2,
}
KINDS["words"] = KINDS.pop("text")


@pytest.fixture(scope="module")
def kinds(publish):
    return publish(vector_catalog(np.eye(8), **KINDS))


@pytest.mark.parametrize("most_tabled", [0, column_values.MOST_TABLED])
def test_a_field_of_any_type_is_what_item_gives(kinds, most_tabled, monkeypatch):
    monkeypatch.setattr(column_values, "MOST_TABLED", most_tabled)
    model, wanted = silvergrace.load(kinds), [*KINDS, "n", *RESERVED]

    def check():
        (response,) = model.retrieve([{"vector": list(range(8)), "fields": wanted}])
        assert len(response.ids) >= 8
        assert_fields(model, response.ids, response.to_dict()["fields"], wanted)
        assert {type(cell) for cell in response.fields["sizes"]} == {list}  # one size too
        return dict(zip(response.ids, response.fields["bid"]))

    assert check() == dict(zip(names(8), [2.5, 2, None, 0.1 + 0.2, -1e-7, f"1{'0' * 20}", f"0.{'0' * 44}1", 0]))
    model.upsert([{"item_id": id, "bid": bid} for id, bid in zip(names(4), [None, 3.0, 1e16, 0.75])])
    assert check()["item-3"] == 0.75
    assert len(model._engine.snapshot.segments) == 1  # in place
    model.upsert(
        [{"item_id": "item-0", "tags": [], "new": 1}, {"item_id": "a", "embedding": [1] * 8, "bid": 9, "sizes": 4}]
    )
    wanted.append("new")
    assert check()["a"] == 9


def test_torch_alone_gives_the_same_types(kinds):
    vector = [1.0] * 8
    ids, _, fields = torch.jit.load(kinds).recommend([], {}, 8, "ann", float(NOON), vector=vector, fields=list(KINDS))
    assert len(ids) == 8
    assert_fields(silvergrace.load(kinds), ids, fields, list(KINDS))


def test_fields_are_of_the_moment_of_their_results(kinds):
    model = silvergrace.load(kinds)
    engine, request = model._engine, {"vector": [1] * 8, "filter": "n = 1", "fields": ["bid", "words"]}
    pending = []
    for change in [{"bid": 0.5}, {"bid": -9}, {"words": "x"}, {"words": "y", "bid": 4}]:
        pending.append(engine.submit([engine.prepare(request)]))
        model.upsert([{"item_id": "item-1"} | change])
    found = [[values[0] for values in one.result()[0].fields.values()] for one in pending]
    assert found == [[2, "7"], [0.5, "7"], [-9, "7"], [-9, "x"]]


def test_ids_mean_what_they_mean_in_a_pause(kinds):
    model, request = silvergrace.load(kinds), {"vector": [1] * 8}
    for ids in ([1], [" 1 ", 2.0], ["cafe\u0301"], ["01"], np.array([2]), {"1"}):
        (excluding,) = model.retrieve([request | {"exclude_campaigns": ids}])
        matched = model.pause(campaign_ids=ids)["matched"]
        assert excluding.ids == model.retrieve([request])[0].ids
        assert len(excluding.ids) == 8 - matched
        model.resume(campaign_ids=ids)
    assert len(model.retrieve([request | {"exclude_advertisers": []}])[0].ids) == 8
    with pytest.raises(InputError, match="field exclude_advertisers: the catalog has no column advertiser_id"):
        model.retrieve([request | {"exclude_advertisers": ["a"]}])
    model.upsert([{"item_id": "item-0", "advertiser_id": "a"}])
    assert set(model.retrieve([request | {"exclude_advertisers": ["a"]}])[0].ids) == set(names(8)[1:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"fields": "bid"}, "expected a list of names"),
        ({"fields": [1]}, "a name must be text"),
        ({"fields": ["bids"]}, "'bids' is no column of the catalog.* bid, "),
        ({"fields": ["relevance"]}, "no estimate of the model's"),
        ({"fields": ["bid"] * (MAX_FIELDS + 1)}, "257 names are too many"),
        ({"candidates": "item-1"}, "field candidates: expected a list of ids"),
        ({"exclude_campaigns": [True]}, "field exclude_campaigns: .* is not an id"),
        *(
            ({field: [None] * (MAX_IDS + 1)}, f"field {field}: 1,000,001 ids are too many")
            for field in ("candidates", "exclude_campaigns", "exclude_advertisers")
        ),
    ],
    ids=lambda given: given[:30] if isinstance(given, str) else "",
)
def test_mistakes(kinds, mistake, message):
    with pytest.raises(InputError, match=message):
        silvergrace.load(kinds).retrieve([{"vector": [1] * 8} | mistake])


@pytest.mark.parametrize("kind", ["", "int4"])
def test_a_released_file_gives_its_columns_and_estimates(kind):
    """The second has the task `click`, and the formula `score + click * log(price)`."""
    model, wanted = silvergrace.load(models.artifact_path(1, kind)), ["price", "brand", *RESERVED]
    model.upsert([models.UPSERT if kind else {"item_id": "new", "title": "topic1", "price": 1.25}])
    listed, tasks = ["new", *(f"sku-{i}" for i in range(0, 48, 5))], model._engine.module.pipeline.tasks
    request = {"time": NOON, "candidates": listed, "fields": [*wanted, "relevance", *["Click"] * bool(kind)]}
    for found in model.retrieve([request | {"mode": mode} for mode in MODES]):
        assert sorted(found.ids) == sorted(listed)
        relevance, click = np.array(found.fields.pop("relevance")), np.array(found.fields.pop("Click", 0))
        scores = found.scores - click * np.log(found.fields["price"])
        np.testing.assert_allclose(relevance, 1 / (1 + np.exp((tasks.level - scores) / tasks.temperature)), atol=1e-3)
        assert ((click > 0) & (click < relevance)).all() == bool(kind)
        assert_fields(model, found.ids, found.fields, wanted)
    with pytest.raises(InputError, match="'relevance' comes from the ranker"):
        model.retrieve([request | {"mode": "ann", "rank": False}])
    model.upsert([{"item_id": "new", "relevance": 1}])
    with pytest.raises(InputError, match="both an estimate of the ranker's and a column"):
        model.retrieve([request])
