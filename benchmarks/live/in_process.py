"""What the fresh ads add to `retrieve`, and to an upsert.

The two models take turns, and the fresh ads lie in three segments. A model's first upsert also captures graphs, and is
not timed.
"""

import time
from pathlib import Path

import numpy as np

from benchmarks.live.ads import CAMPAIGN, Upserts, after
from benchmarks.live.plan import Plan
from benchmarks.report import Rows, WrongAnswerError, require
from benchmarks.system.catalog import Catalog
from benchmarks.system.checks import Weights, check_answers, eligible_ads
from benchmarks.system.serving import batches_of, host_ms
from benchmarks.workloads.ads import Request
from silvergrace import Model
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import MODES


def check_fresh(
    plan: Plan,
    plain: LiveEngine,
    live: LiveEngine,
    seed: Path,
    published: Catalog,
    fresh: Upserts,
    requests: list[Request],
) -> Rows:
    """Upserts the fresh ads into `live`, and holds each engine to its own plain catalog."""
    model, current = Model(live), after(published, fresh)
    rows = fresh.rows()
    for part in (rows[: -plan.batch], rows[-plan.batch : -plan.campaign], rows[-plan.campaign :]):
        model.upsert(part)  # a segment of each size, which is the most work for a request
    check_answers(Model(plain), Weights(published, seed), requests)
    recall = check_answers(model, Weights(current, seed), requests)["ann_recall"]
    _check_modes(plan, model, current, fresh, requests)
    return {"fresh_ann_recall": recall}


def _check_modes(plan: Plan, model: Model, current: Catalog, fresh: Upserts, requests: list[Request]) -> None:
    allowed = [eligible_ads(current, request).cpu().numpy() for request in requests]
    probe, campaign_of = fresh.probe(plan, requests, slice(plan.batch)), current.ads.attributes[CAMPAIGN]

    def answers(mode: str) -> list[np.ndarray]:
        return [np.array(one.ids, np.int64) for one in model.retrieve([one | {"mode": mode} for one in requests])]

    for mode in MODES:
        found = answers(mode)
        require(all(mask[ads].all() for mask, ads in zip(allowed, found)), f"every ad that {mode} returns is eligible")
        returned = np.concatenate(found)
        upserted = np.isin(returned, fresh.ids)
        require(0 < upserted.sum() < len(returned), f"{upserted.sum()} of those {len(returned)} ads are fresh")
        ids = model.retrieve([probe.request | {"mode": mode}])[0].ids
        require(probe.agrees(ids), f"{mode} finds the eligible ads of fresh campaigns")

        victims = np.array([returned[upserted][0], returned[~upserted][0]])
        for field, key in (("item_ids", np.arange(len(campaign_of))), ("campaign_ids", campaign_of)):
            model.pause(**{field: key[victims].tolist()})
            left = key[np.concatenate(answers(mode))]
            require(not np.isin(left, key[victims]).any(), f"{mode} returns none of the paused {field}")
            model.resume(**{field: key[victims].tolist()})


def time_in_turns(plan: Plan, plain: LiveEngine, live: LiveEngine, requests: list[Request]) -> Rows:
    """Times the two engines on each batch in turn, so that the machine's drift falls on both alike."""
    batches = batches_of(requests, plan.size.batch, "hybrid")[: plan.size.turns]

    def whole_ms(engine: LiveEngine, batch: list[Request]) -> float:
        start = time.perf_counter()
        Model(engine).retrieve(batch)
        return 1000 * (time.perf_counter() - start)

    medians = []
    for clock in (whole_ms, host_ms):
        times = [[clock(engine, batch) for engine in (plain, live)] for batch in batches * (1 + plan.rounds)]
        medians += np.median(times[len(batches) :], axis=0).tolist()  # the first round warms up
    names = "hybrid_b16_ms", "fresh_hybrid_b16_ms", "hybrid_b16_host_ms", "fresh_hybrid_b16_host_ms"
    return dict(zip(names, medians)) | {"fresh_overhead": medians[1] / medians[0] - 1}


def time_single_upserts(plan: Plan, plain: LiveEngine, live: LiveEngine, crowd: Upserts, request: Request) -> Rows:
    """Times upserts of one new ad, in turn into a model with no upserted ad and into one with a crowd of them."""
    models, rows = (Model(plain), Model(live)), crowd.rows()
    models[1].upsert(rows)
    require(live.catalog.count_fresh() == plan.crowd, f"the model holds {plan.crowd:,} upserted ads")
    asked, times = request | {"filter": f"{CAMPAIGN} = 'single'", "exclude": []}, []
    for turn, row in enumerate(rows[: 1 + plan.singles]):
        single = row | {"item_id": f"single-{turn}", CAMPAIGN: "single", "targeting": None, "start": None, "end": None}
        for model in models:
            start = time.perf_counter()
            model.upsert([single])
            times.append(1000 * (time.perf_counter() - start))
            if single["item_id"] not in model.retrieve([asked])[0].ids:
                raise WrongAnswerError(f"the request after the upsert of {single['item_id']} did not return it")
    alone, crowded = np.reshape(times, (-1, 2))[1:].T  # the first captures graphs, which a host does as it starts
    figures = {"upsert_1_ms": np.median(alone), "upsert_1_crowded_ms": np.median(crowded)}
    figures |= {"upsert_1_crowded_worst_ms": crowded.max(), "upsert_1_crowded_x": np.median(crowded) / np.median(alone)}
    return {name: float(value) for name, value in figures.items()}
