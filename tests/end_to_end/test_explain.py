"""`explain` against a plain catalog and against `retrieve`, over random requests and items."""

import json
import math
import random
from collections import Counter

import pytest

from tests.end_to_end.plain_catalog import PlainCatalog, random_ad, rows_of
from tests.end_to_end.worlds import MODES, NOON, ODD_IDS, PARTIAL, WIDTH, names
from tests.random_rules import as_keys, random_rule, random_user, verdict

IDS = ODD_IDS + names(190)
ELIGIBLE = {"not_retrieved", "ranked_out", "returned"}
REASONS = ELIGIBLE | {"not_in_catalog", "paused", "out_of_flight", "filtered", "excluded"}
REASONS |= {"targeting_false", "targeting_unknown"}


@pytest.fixture(scope="module")
def ads():
    rng = random.Random(2)
    return {id: random_ad(rng) for id in IDS[:150]}


@pytest.fixture(scope="module")
def path(publish, world_file, ads, tmp_path_factory):
    items = tmp_path_factory.mktemp("items") / "items.jsonl"
    items.write_text("\n".join(map(json.dumps, rows_of(ads, random.Random(0)))))
    config = PARTIAL | {"retrieval": PARTIAL["retrieval"] | {"items_per_sid": 2}}
    return publish(items, config, from_model=world_file)


def refusal(plain, request, filter, id):
    """The reason why the item is not eligible, or None."""
    if id not in plain.ads:
        return "not_in_catalog"
    rule, start, end, attributes = plain.ads[id]
    targeted = rule is None or verdict(rule, request["user"])
    reasons = {
        "paused": plain.is_paused(id),
        "out_of_flight": not (start or -math.inf) <= request["time"] < (end or math.inf),
        "targeting_false": targeted is False,
        "targeting_unknown": targeted is None,
        "filtered": filter is not None and not verdict(filter, attributes),
        "excluded": id in request["exclude"],
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def random_request(rng, mode):
    filter = random_rule(rng, rng.randint(0, 2)) if rng.random() < 0.4 else None
    request = {
        "history": rng.choices(IDS, k=rng.choice([0, 3])),
        "user": random_user(rng),
        "exclude": rng.sample(IDS, rng.choice([0, 40])),
        "filter": filter and filter.text,
        "k": rng.choice([1, 3, 5, 20]),
        "mode": mode,
        "rank": mode == "hybrid" or rng.random() < 0.5,
        "cap": rng.choice([None, None, {"advertiser_id": 1}]),
        "time": NOON + rng.choice([-61, -60, -1, 0, 0, 0, 1, 60]),
        "vector": rng.choice([None, [rng.gauss() for _ in range(WIDTH)]]),
    }
    return request, filter


def nodes(rule):
    return [rule, *(node for part in rule.parts if rule.kind in ("and", "or", "not") for node in nodes(part))]


def assert_clauses(found, rule, attributes):
    """Each is a clause of the rule as it was written, with the plain evaluator's verdict and the true values."""
    assert found["clauses"]
    for clause in found["clauses"]:
        written = [node for node in nodes(rule) if node.text == clause["clause"]]
        if len(clause["clause"]) < 150:  # longer ones may be cut
            assert {"false": False, "unknown": None}[clause["verdict"]] is verdict(written[0], attributes)
        assert clause["values"] == {name: as_keys(attributes).get(name) for name in clause["values"]}
        assert f"{clause['clause']} is {clause['verdict']}" in found["detail"]


def assert_retrieval(found, request, response, id):
    """What an eligible item's explanation must share with the response."""
    assert found["reason"] in ELIGIBLE
    assert (found["reason"] == "returned") == (id in response.ids)
    if found["reason"] == "returned":
        at = response.ids.index(id)
        assert (found["rank"], found["score"], found["source"]) == (at + 1, response.scores[at], response.sources[at])
    elif found["reason"] == "not_retrieved":
        assert set(found["retrievers"]) == ({"ann", "generative"} if response.mode == "hybrid" else {response.mode})
        for loss in found["retrievers"].values():
            assert "score" not in loss or loss["score"] <= loss["cutoff"] + 0.02 * abs(loss["cutoff"]) + 1e-5
    elif "cap" in found:
        assert found["cap"] == request["cap"]
    else:
        assert found["score"] <= found["cutoff"] == response.scores[-1]
        assert found["rank"] > len(response.ids) == request["k"]


def check(model, plain, request, filter, ids):
    (response,) = model.retrieve([request])
    seen = Counter()
    for id in ids(response):
        found, expected = model.explain(request, id), refusal(plain, request, filter, id)
        assert json.loads(json.dumps(found, allow_nan=False)) == found
        if expected is None:
            assert_retrieval(found, request, response, id)
        else:
            assert found["reason"] == expected, (request, id)
        if expected == "filtered":
            assert_clauses(found, filter, plain.ads[id].attributes)
        elif expected in ("targeting_false", "targeting_unknown"):
            assert_clauses(found, plain.ads[id].rule, request["user"])
        seen.update([found["reason"], *(f"{n} {loss['cause']}" for n, loss in found.get("retrievers", {}).items())])
    return seen


def edit(model, plain, rng, upsert):
    if upsert:
        fresh = {id: random_ad(rng) for id in IDS[120:190]}
        model.upsert(rows_of(fresh, rng))
        plain.ads |= fresh
    paused, deleted = rng.sample(IDS, 10), rng.sample(IDS, 10)
    for catalog in (model, plain):
        catalog.pause(item_ids=paused, campaign_ids=["c4"])
        catalog.delete(deleted)


@pytest.mark.parametrize("upsert", [False, True])
def test_every_reason_agrees_with_a_plain_catalog(load, interpreted, path, ads, upsert):
    rng, model, plain, seen = random.Random(0), load(path), PlainCatalog(ads, IDS), Counter()
    edit(model, plain, rng, upsert)
    if interpreted:
        request, filter = random_request(rng, "ann")[0] | {"filter": None, "exclude": IDS[::2], "time": NOON}, None
        excluded = next(id for id in IDS if refusal(plain, request, None, id) == "excluded")
        seen = check(model, plain, request, filter, lambda response: [response.ids[0], excluded])
        assert set(seen) == {"returned", "excluded"}
        return
    for mode in MODES * 6:
        request, filter = random_request(rng, mode)
        eligible = sorted(plain.eligible(request, filter))
        ids = rng.sample(IDS, 12) + rng.sample(eligible, min(len(eligible), 4))
        seen += check(model, plain, request, filter, lambda response, ids=ids: ids + response.ids[-1:])
    assert set(seen) >= REASONS | {"generative beam", "ann list", "ann score"}
