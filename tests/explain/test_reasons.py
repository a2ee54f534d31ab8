"""`explain` against a plain catalog and against `retrieve`, over random requests and items."""

import json
import math
import random
from collections import Counter

import pytest

import silvergrace
from silvergrace.runtime import graphs
from tests.end_to_end.decoders import every_log_prob
from tests.plain_catalog import PlainCatalog, random_ad, rows_of
from tests.random_rules import as_keys, random_rule, random_user, verdict
from tests.worlds import MODES, NOON, ODD_IDS, WIDTH, names

IDS = ODD_IDS + names(190)
SIDS = {id: [i % 7, i % 3, i % 2] if i % 4 else [0, 0, 0] for i, id in enumerate(IDS)}
ELIGIBLE = {"not_retrieved", "ranked_out", "returned"}
REASONS = ELIGIBLE | {"not_in_catalog", "paused", "out_of_flight", "filtered", "excluded"}
REASONS |= {"targeting_false", "targeting_unknown"}


@pytest.fixture(scope="module")
def ads():
    rng = random.Random(2)
    return {id: random_ad(rng) for id in IDS[:150]}


@pytest.fixture(scope="module")
def path(republish, ads):
    """Some requests are verified in parallel, and some take every step."""
    return republish(rows_of(ads, random.Random(0)), tree=[20, 20])


@pytest.fixture(scope="module")
def crowded_path(republish, ads):
    """Several items to a SID, under the prefix matcher, and three vectors."""
    rows = [row | {"sid": SIDS[row["item_id"]]} for row in rows_of(ads, random.Random(0))]
    return republish(rows, matcher="prefix", vectors=3, items_per_sid=2)


def why_ineligible(plain, request, filter, id):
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
    for id in ids + response.ids[-1:]:
        found, expected = model.explain(request, id), why_ineligible(plain, request, filter, id)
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
        for id, ad in fresh.items():
            plain.patch(id, ad.cells())
    paused, deleted = rng.sample(IDS, 10), rng.sample(IDS, 10)
    for catalog in (model, plain):
        catalog.pause(item_ids=paused, campaign_ids=["c4"])
        catalog.delete(deleted)


def check_at_random(model, plain, rng, modes, others, eligible):
    """For each request, some `others` of any kind, some `eligible` items, and its last result."""
    seen = Counter()
    for mode in modes:
        request, filter = random_request(rng, mode)
        passing = sorted(plain.eligible(request, filter))
        ids = rng.sample(IDS, others) + rng.sample(passing, min(len(passing), eligible))
        seen += check(model, plain, request, filter, ids)
    return seen


def check_until(wanted, check_some):
    """Which cases a seed meets depends on the trained weights, and so on the machine."""
    for _ in range(30):
        if not (wanted := wanted - set(check_some())):
            break
    assert not wanted


@pytest.mark.parametrize("upsert", [False, True])
def test_every_reason_agrees_with_a_plain_catalog(path, ads, device, upsert):
    rng, model, plain = random.Random(0), silvergrace.load(path, device), PlainCatalog(ads, IDS)
    edit(model, plain, rng, upsert)
    wanted = REASONS | {"generative beam", "ann list", "ann score"}
    check_until(wanted, lambda: check_at_random(model, plain, rng, MODES * 2, others=12, eligible=4))


def test_the_references_with_the_widths_of_a_graph(path, ads, device, monkeypatch):
    rng, model, plain = random.Random(1), silvergrace.load(path, device, "torch"), PlainCatalog(ads, IDS)
    edit(model, plain, rng, upsert=True)
    model._engine.snapshot.executor.captures = True
    monkeypatch.setattr(graphs, "capture", lambda work, pool, small=False: work)
    check_until(ELIGIBLE, lambda: check_at_random(model, plain, rng, MODES, others=4, eligible=2))


def test_triton_launches_no_kernel_that_serving_does_not(path, device, monkeypatch):
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    launched, with_grid = set(), interface.__getitem__

    def counting(kernel, grid):
        def launch(*arguments, **constants):
            launched.add((kernel.__name__, repr(constants)))
            return with_grid(kernel, grid)(*arguments, **constants)

        return launch

    monkeypatch.setattr(interface, "__getitem__", counting)
    model = silvergrace.load(path, device, "triton")
    for mode in ["ann"] if device.type == "cpu" else ["ann", "generative", "hybrid"]:
        request = {"user": {}, "exclude": IDS[::2], "k": 2, "mode": mode, "rank": mode != "ann", "time": NOON}
        (response,) = model.retrieve([request])
        served = set(launched)
        assert_retrieval(model.explain(request, response.ids[1]), request, response, response.ids[1])
        assert launched == served != set()


def test_a_decoder_without_a_budget(path, ads, device):
    model, request = silvergrace.load(path, device), {"k": 1, "time": NOON}
    model._engine.module.pipeline.ann_share = 1.0
    found = [model.explain(request, id) for id in sorted(PlainCatalog(ads, IDS).eligible(request))[:4]]
    losses = [one["retrievers"]["generative"] for one in found if one["reason"] == "not_retrieved"]
    assert losses == [{"cause": "budget", "rank": None}] * len(losses) != []


def test_shares_budgets_and_several_vectors(crowded_path, ads, device):
    rng, model, plain = random.Random(0), silvergrace.load(crowded_path, device), PlainCatalog(ads, IDS)
    wanted = {"generative beam", "generative share", "generative budget", "ann budget"}
    check_until(wanted, lambda: check_at_random(model, plain, rng, MODES * 2, others=0, eligible=8))


def test_a_lost_prefix_has_the_score_of_teacher_forcing(crowded_path, ads, device):
    model, history = silvergrace.load(crowded_path, device), IDS[20:23]
    fresh = {f"new-{i}": [11 - i, i, 3] for i in range(8)}
    model.upsert([{"item_id": id, "text": "topic1", "sid": sid} for id, sid in fresh.items()])
    request = {"history": history, "mode": "generative", "k": 2, "time": NOON}
    log_probs, levels = every_log_prob(crowded_path, history, [12, 12, 12]), Counter()
    for id in [*fresh, *sorted(PlainCatalog(ads, IDS).eligible(request))[:25]]:
        found, sid = model.explain(request, id), (SIDS | fresh)[id]
        if (loss := found.get("retrievers", {}).get("generative", {})).get("cause") == "beam":
            prefix = tuple(sid[: loss["level"]])
            assert loss["score"] == pytest.approx(float(log_probs[prefix].flatten().logsumexp(0)), abs=0.02)
            assert f"lost its Semantic ID {sid} at level {loss['level']} of 3" in found["detail"]
            levels.update([loss["level"], id in fresh and "fresh"])
    assert set(levels) >= {1, 2, "fresh"}
