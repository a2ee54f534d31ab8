"""Trains the ranker on what the towers retrieve for events that they did not fit."""

import copy
import functools
import logging
import math
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.ranking.event_summary import EventSummary
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.machine.progress import track
from silvergrace.publish.training import distributed
from silvergrace.publish.training.frozen_towers import FrozenTowers
from silvergrace.publish.training.gradients import Backward
from silvergrace.publish.training.histories import Validation
from silvergrace.publish.training.metrics import ndcg

log = logging.getLogger("silvergrace")

INTERACTIONS = 4
RECENT = 8
RETRIEVED = 192
RANDOM = 64  # candidates from anywhere, as a narrow filter or a large k brings the ranker far worse ones than the best
MAX_REQUESTS = 50_000
MIN_REQUESTS = 30  # on each side of the ranker's own split
HELD_OUT_SHARE = 0.3
BATCH = 64
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.1
ANCHOR = 0.1  # the weight of keeping a request's scores at the dense level, from which the value model reads chances
PRIOR_SHARE = 0.005  # of a span's events: an item's trend is corrected where it had many more than that
PRIOR_ITEMS = 30.0  # a span whose events fall on so few items counts only as much as the dense score does


class Examples(NamedTuple):
    """The ranker's training examples: requests whose target was retrieved."""

    last: Tensor
    query: Tensor
    history: Tensor  # [B, T] items
    candidates: Tensor  # [B, C] items
    wanted: Tensor  # [B]: the target's place among the candidates
    users: Tensor
    skipped: Tensor  # [B, any] items that the user was shown and did not choose, padded with -1
    periods: Tensor  # [B], of the trend

    def take(self, rows: Tensor) -> "Examples":
        return Examples(*(tensor[rows] for tensor in self))


class _Batch(NamedTuple):
    """Some of the examples, and each one's share of the loss."""

    rows: Tensor
    shares: Tensor


def fit_ranker(
    towers: FrozenTowers,
    summary: EventSummary,
    validation: Validation,
    skipped: np.ndarray,
    hidden: int,
    epochs: int,
    start: Ranker | None = None,
    one_span: bool = False,
) -> tuple[Ranker, dict[str, Any]]:
    """Trains the ranker. It stays the dense score unless a trial beats that for users whom it was not trained on.

    `summary` lacks the validation events, and `skipped` is what `skipped_items` gives for them. A refresh goes on from
    the ranker `start`, and its trial has that ranker to beat. With `one_span`, the requests share one period of trend.
    """
    ranker = Ranker(summary, towers.vectors.size(1), towers.encoder.width, INTERACTIONS, RECENT, hidden)
    if start is not None:
        ranker = copy.deepcopy(start).requires_grad_()
        ranker.summary = summary
    kept = "the dense score" if start is None else "the earlier one"
    distributed.sync_parameters(ranker.to(towers.vectors.device))
    report: dict[str, Any] = {"learned": False}
    if not epochs or not len(validation):
        return ranker, report
    examples = _retrieve(towers, validation[:MAX_REQUESTS], skipped)
    users = examples.users.unique()
    chosen = distributed.randperm(len(users))[: math.ceil(len(users) * HELD_OUT_SHARE)]
    held_out = torch.isin(examples.users, users[chosen])
    if min(int(held_out.sum()), int((~held_out).sum())) < MIN_REQUESTS:
        log.info("Too few validation events were retrieved to train the ranker, so it is %s.", kept)
        return ranker, report

    caution = 0.0
    if one_span:
        towers, examples, caution = _without_surprises(towers, examples)
    trial, validating = copy.deepcopy(ranker), examples.take(held_out)
    _train(trial, towers, examples.take(~held_out), epochs, caution, "Ranker on trial")
    dense, ranked = distributed.broadcast(lambda: [_ndcgs(one, towers, validating).cpu() for one in (ranker, trial)])
    report |= {"requests": len(held_out), "epochs": epochs}
    for name, gains in (("dense", dense), ("validation", ranked)):
        report |= dict(zip([f"{name}_ndcg", f"{name}_unseen_ndcg", f"{name}_shown_ndcg"], gains.mean(0).tolist()))
    log.info("Ranker: validation ndcg %.4f (dense %.4f)", report["validation_ndcg"], report["dense_ndcg"])
    # Learning only that users do not repeat is a gain, but not at the cost of requests that exclude their history.
    change, error = (ranked - dense).mean(0), (ranked - dense).std(0) / len(dense) ** 0.5
    better = change > 2 * error
    if not ((better[0] or better[2:].any()) and (change[:2] >= -2 * error[:2]).all()):
        log.info("The ranker did not improve on %s, so it keeps that.", kept)
        return ranker, report

    _train(ranker, towers, examples, epochs, caution, "Ranker")
    return ranker, report | {"learned": True}


def _without_surprises(towers: FrozenTowers, examples: Examples) -> tuple[FrozenTowers, Examples, float]:
    """The towers with the trend that the span turned out to have, and how closely the ranker must keep to them.

    A few items may have most of a span's events. The ranker would learn to tell which of those rose and which fell, by
    any feature that singles them out, and would then treat the next hour's items alike.
    """
    assert towers.trend is not None
    items, count = examples.candidates, len(towers.vectors)
    parts = zip(items.split(1024), examples.query.split(1024))
    tastes = torch.cat([(towers.vectors[some] @ query[:, :, None])[:, :, 0] for some, query in parts])
    observed = items.gather(1, examples.wanted[:, None])[:, 0].bincount(minlength=count)
    trend, surprise = towers.trend.table[examples.periods[0]].float(), tastes.new_zeros(count)
    prior = PRIOR_SHARE * len(items)
    for _ in range(8):
        chances = (tastes / towers.temperature + (trend + surprise)[items]).softmax(1)
        expected = torch.zeros_like(surprise).index_add_(0, items.flatten(), chances.flatten())
        surprise += ((observed + prior) / (expected + prior * surprise.exp())).log()
    towers = towers._replace(trend=towers.trend._replace(table=(trend + surprise)[None]))
    caution = (PRIOR_ITEMS * float((observed / len(items)).square().sum())) ** 2
    return towers, examples._replace(periods=torch.zeros_like(examples.periods)), caution


def _train(ranker: Ranker, towers: FrozenTowers, examples: Examples, epochs: int, caution: float, name: str) -> None:
    batches = [rows for _ in range(epochs) for rows in distributed.randperm(len(examples.wanted)).split(BATCH)]
    optimizer = torch.optim.AdamW(ranker.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    backward = Backward(functools.partial(_loss, ranker, towers, examples, caution), ranker.parameters(), mixed=False)
    for step, rows in enumerate(track(batches, name)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / len(batches))
        local = rows[distributed.local_rows()]
        backward([_Batch(local, torch.full([len(local)], 1 / len(rows)))] if len(local) else [])
        distributed.step(optimizer)


def _loss(ranker: Ranker, towers: FrozenTowers, examples: Examples, caution: float, chosen: _Batch) -> Tensor:
    """The cross-entropy against each target, and with the weight `caution` against the dense score's chances."""
    batch = examples.take(chosen.rows)
    candidates, trend = towers.lookup(batch.candidates), towers.trend_of(batch.periods, batch.candidates)
    logits = (ranker(batch.last, batch.query, towers.lookup(batch.history), candidates) + trend) / towers.temperature
    dense = ((candidates.vectors @ batch.query.unsqueeze(2)).squeeze(2) + trend) / towers.temperature
    drift = (logits.logsumexp(1) - dense.logsumexp(1)).square()
    losses = F.cross_entropy(logits, batch.wanted, reduction="none") + ANCHOR * drift
    if caution:
        losses = losses + caution * F.cross_entropy(logits, dense.softmax(1), reduction="none")
    if batch.skipped.size(1):
        logits = _among_shown(ranker, towers, batch) / towers.temperature
        losses = losses + F.cross_entropy(logits, torch.zeros_like(batch.wanted), reduction="none")
    return losses @ chosen.shares


def _among_shown(ranker: Ranker, towers: FrozenTowers, batch: Examples) -> Tensor:
    """The scores [B, 1 + any] of the target, and then of what its user skipped."""
    shown = torch.cat([batch.candidates.gather(1, batch.wanted.unsqueeze(1)), batch.skipped], 1)
    scores = ranker(batch.last, batch.query, towers.lookup(batch.history), towers.lookup(shown))
    return (scores + towers.trend_of(batch.periods, shown)).masked_fill(shown < 0, -math.inf)


@torch.no_grad()
def _retrieve(towers: FrozenTowers, requests: Validation, skipped: np.ndarray) -> Examples:
    parts, count, device = [], towers.catalog_size, towers.vectors.device
    for rows in requests.batches(len(towers.vectors))[distributed.local_rows()]:
        batch = requests[rows]
        encoding, history = towers.encode(batch.histories)
        history = F.pad(history, [0, towers.encoder.max_history - history.size(1)], value=-1)
        periods = towers.periods(batch.histories)
        scores = towers.scores(encoding.query) + towers.trend_of(periods)
        candidates = scores.topk(min(RETRIEVED, count)).indices
        hits = candidates == towers.tensor(batch.targets).unsqueeze(1)
        if count >= RETRIEVED + RANDOM:
            pool = torch.randperm(count, device=device)[: RETRIEVED + RANDOM]
            taken = scores.scatter_(1, candidates, math.inf)[:, pool].isinf()
            candidates = torch.cat([candidates, pool[taken.byte().argsort(dim=1, stable=True)[:, :RANDOM]]], 1)
        users, shown = towers.tensor(batch.histories.users), towers.tensor(skipped[rows])
        examples = Examples(
            encoding.last, encoding.query, history, candidates, hits.byte().argmax(1), users, shown, periods
        )
        parts.append([tensor.cpu() for tensor in examples.take(hits.any(1))])
    every = [part for turn in zip_longest(*distributed.all_gather(parts)) for part in turn if part is not None]
    return Examples(*(torch.cat(tensors).to(device) for tensors in zip(*every)))


@torch.no_grad()
def _ndcgs(ranker: Ranker, towers: FrozenTowers, examples: Examples) -> Tensor:
    """Each request's NDCG among all candidates, those not in the history, and any that were shown."""
    gains = []
    for rows in torch.arange(len(examples.wanted)).split(BATCH):
        batch = examples.take(rows)
        scores = ranker(batch.last, batch.query, towers.lookup(batch.history), towers.lookup(batch.candidates))
        scores, wanted = scores + towers.trend_of(batch.periods, batch.candidates), batch.wanted.unsqueeze(1)
        ahead = scores > scores.gather(1, wanted)
        unseen = (batch.candidates.unsqueeze(2) != batch.history.unsqueeze(1)).all(2)
        among_unseen = ndcg((ahead & unseen).sum(1)) * unseen.gather(1, wanted).squeeze(1)
        columns = [ndcg(ahead.sum(1)), among_unseen]
        if batch.skipped.size(1):
            shown = _among_shown(ranker, towers, batch)
            columns.append(ndcg((shown > shown[:, :1]).sum(1)))
        gains.append(torch.stack(columns, 1))
    return torch.cat(gains)
