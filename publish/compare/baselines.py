"""The baselines: exact search, popularity and recent popularity, over the model's eligible items and with no index."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.layers.codec.batch import Batch
from silvergrace.layers.pipeline import constraints_of
from silvergrace.live.engine import LiveEngine
from silvergrace.machine.progress import track
from silvergrace.publish.compare.arms import K, Results, arms_of, prepare
from silvergrace.publish.compare.cases import Cases
from silvergrace.publish.compare.report import TOP
from silvergrace.publish.tables.columns import Events
from silvergrace.publish.training.metrics import find_ranks
from silvergrace.runtime.staging import Staging, Widths

HALF_LIVES = [60 * 2**step for step in range(21)]  # seconds: from a minute to two years
_MOST_SCORES = 2**26  # of a batch
_HEAD = 1024  # the first items of an order, among which most requests find all that they need


class Baselines(NamedTuple):
    """The baselines' results, and what they found out about eligibility."""

    arms: dict[str, Results]
    eligible: np.ndarray  # [requests]: how many items are
    reachable: np.ndarray  # bool [targets]: whether it is eligible for its request


@torch.inference_mode()
def run_baselines(engine: LiveEngine, cases: Cases, trend: np.ndarray | None = None) -> Baselines:
    """Runs the baselines with the reference operations. `trend` orders the catalog's rows for the arm `trending`."""
    pipeline, device, count = engine.module.pipeline, engine.device, len(cases.popularity)
    every = torch.arange(count, device=device)
    vectors, trends = pipeline.cache(every), 0.0 if pipeline.boost is None else pipeline.boost.trend_of(every)
    orders = {"popularity": np.argsort(cases.popularity, kind="stable")[::-1].copy()}
    orders |= {} if trend is None else {"trending": trend}
    exact = ["exact"] * ("ann" in arms_of(engine))
    on_device = {arm: torch.from_numpy(order).to(device) for arm, order in orders.items()}
    rows = {arm: np.full((len(cases), K), -1, np.int32) for arm in [*exact, *orders]}
    counts, reachable = np.zeros(len(cases), np.int64), cases.targets < count
    owners, targets = (torch.from_numpy(one).to(device) for one in (cases.owners, cases.targets.clip(max=count - 1)))

    for part, batch, eligible in _eligibility(engine, cases, "Scoring every item"):
        counts[part] = eligible.sum(1).cpu().numpy()
        held = slice(*np.searchsorted(cases.owners, [part.start, part.stop]).tolist())
        reachable[held] &= eligible[owners[held] - part.start, targets[held]].cpu().numpy()

        if exact:
            scores = pipeline._encode(batch).encoding.query @ vectors.T
            scores += trends
            best, found = scores.masked_fill_(~eligible, -torch.inf).topk(min(K, count))
            rows["exact"][part, : found.size(1)] = found.masked_fill(best == -torch.inf, -1).cpu().numpy()
        for arm, order in on_device.items():
            rows[arm][part] = first_eligible(eligible, order, K)
    return Baselines({arm: Results(found) for arm, found in rows.items()}, counts, reachable)


@torch.inference_mode()
def best_trend(engine: LiveEngine, cases: Cases, events: Events, split: float) -> tuple[int, np.ndarray]:
    """The half-life whose counts before `split` predict these very cases best, and the catalog's rows in their order.

    That flatters the baseline, so a model that beats it beats every choice of half-life.
    """
    earlier = (events.times < split) & (events.items < len(cases.popularity))
    items, ages = events.items[earlier], split - events.times[earlier]

    def order_for(half_life: int) -> np.ndarray:
        counts = np.bincount(items, np.exp2(-ages / half_life), len(cases.popularity))
        return np.lexsort((-cases.popularity, -counts))

    orders = [torch.from_numpy(order_for(half_life)).to(engine.device, torch.int32) for half_life in HALF_LIVES]
    rows = np.empty((len(orders), len(cases), TOP), np.int32)
    for part, _, eligible in _eligibility(engine, cases, "Choosing a half-life"):
        rows[:, part] = [first_eligible(eligible, order, TOP) for order in orders]
    places = np.stack([find_ranks(found, cases.owners, cases.targets).places for found in rows])
    best = HALF_LIVES[(1 / np.log2(places + 2)).sum(1).argmax()]
    return best, order_for(best)


def first_eligible(eligible: Tensor, order: Tensor, k: int) -> np.ndarray:
    """Each request's first `k` rows of `order` that are `eligible` [B, N], and then -1."""
    counts = eligible[:, order[:_HEAD]].cumsum(1, dtype=torch.int32)
    if (counts[:, -1] < k).any():
        counts = eligible[:, order].cumsum(1, dtype=torch.int32)
    wanted = torch.arange(1, k + 1, dtype=torch.int32, device=order.device).repeat(len(counts), 1)
    places = torch.searchsorted(counts, wanted)
    return order[places.clamp(max=len(order) - 1)].masked_fill(places == counts.size(1), -1).cpu().numpy()


def _eligibility(engine: LiveEngine, cases: Cases, title: str) -> Iterator[tuple[slice, Batch, Tensor]]:
    """Each batch of the cases, with its eligible items as bool [B, N]."""
    pipeline, device, count = engine.module.pipeline, engine.device, len(cases.popularity)
    arm = "ann_unranked" if "ann" in arms_of(engine) else "generative_unranked"
    for part in track(list(cases.parts(min(256, max(1, _MOST_SCORES // count)))), title):
        requests = [prepare(engine, request, arm).encoded for request in cases.requests[part]]
        batch = Staging(len(requests), engine.module.codec.width, Widths.of(requests), device).upload(requests)
        constraints = constraints_of(batch)
        words = pipeline.eligibility(pipeline.targeting(constraints), constraints, batch.exclude)
        yield part, batch, ((words[:, :, None] & bit_values(device)) != 0).flatten(1)[:, :count]
