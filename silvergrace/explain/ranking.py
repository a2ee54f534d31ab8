"""Runs the pipeline, and finds an eligible item among its candidates and its results."""

import math
from typing import NamedTuple, cast

from silvergrace.explain.item import IndexedItem
from silvergrace.explain.misses import decoder_miss, place_of, search_miss
from silvergrace.explain.wording import Explanation, against, counted, cut, finite, value
from silvergrace.kernels.quant.int8 import boosts_at
from silvergrace.layers.codec.plan import wanted_cap
from silvergrace.layers.trace import Trace
from silvergrace.request.response import source_names
from silvergrace.runtime.index import SEVERAL, Prepared

_FINDERS = {"ann": "The ANN search", "generative": "The decoder", "both": "Both the decoder and the ANN search"}


class Place(NamedTuple):
    """An item's rank among the candidates that no cap removed."""

    rank: int
    candidates: int
    cutoff: float  # the last result's score


def explain_eligible(item: IndexedItem, prepared: Prepared) -> Explanation:
    """Explains an eligible item. The caller holds the engine's lock, in the executor's `running`."""
    trace, _ = item.snapshot.trace(prepared)
    return _placed_or_lost(item, prepared, trace) | _parts(item, trace)


def _parts(item: IndexedItem, trace: Trace) -> Explanation:
    """The three terms of the score by which the search weighs the item, in a model that has boosts."""
    pipeline = item.snapshot.executor.pipeline
    if trace.boosts is None or pipeline.boost is None:
        return {}
    row = trace.boosts.planes.new_full([1, 1], item.row)
    taste = float(pipeline.cache(row)[0, 0] @ trace.steering[0])
    trend, whole = float(pipeline.boost.trend_of(row)), float(boosts_at(trace.boosts, row))
    return {"parts": {"taste": finite(taste), "trend": trend, "value": whole - trend}}


def _placed_or_lost(item: IndexedItem, prepared: Prepared, trace: Trace) -> Explanation:
    if (place := place_of(trace.candidates.rows, item.row)) is not None:
        return _ranked(item, prepared, trace, place)
    misses = {}
    if prepared.encoded.decode:
        misses["generative"] = decoder_miss(item, trace)
    if prepared.encoded.search:
        misses["ann"] = search_miss(item, trace)
    detail = f"The item is eligible, but was not retrieved: {'; '.join(miss.words for miss in misses.values())}."
    facts = {name: miss.facts for name, miss in misses.items()}
    return {"reason": "not_retrieved", "detail": detail, "retrievers": facts}


def placed(place: Place, score: float, source: str, k: int) -> Explanation:
    found, facts = f"{_FINDERS[source]} found", {"score": finite(score), "source": source}
    if place.rank <= k:
        count = min(place.candidates, k)
        detail = f"The item is returned, at rank {place.rank:,} of {count:,} with a score of {score:.4g}. {found} it."
        return {"reason": "returned", "detail": detail, "rank": place.rank} | facts
    detail = (
        f"{found} the item, but it ranks {place.rank:,} of {counted(place.candidates, 'candidate')}, and the request "
        f"asks for {k:,}. It scored {against(score, place.cutoff)}."
    )
    return {"reason": "ranked_out", "detail": detail, "rank": place.rank, "cutoff": finite(place.cutoff)} | facts


def capped(most: int, name: str, key: str, score: float, source: str) -> Explanation:
    cause = "the item has several" if key == SEVERAL else f"other items of {cut(name)} {value(key)} are ahead of it"
    detail = (
        f"{_FINDERS[source]} found the item, and it scored {score:.4g}. The request's cap allows "
        f"{counted(most, 'result')} for each {cut(name)}, and {cause}."
    )
    return {"reason": "ranked_out", "detail": detail, "cap": {name: most}, "score": finite(score), "source": source}


def _ranked(item: IndexedItem, prepared: Prepared, trace: Trace, place: int) -> Explanation:
    scores, kept, results, request = trace.candidates.scores[0], trace.kept[0] >= 0, trace.results, prepared.request
    score, source = float(scores[place]), source_names()[int(trace.candidates.sources[0, place])]
    if not kept[place]:
        most, name = wanted_cap(request.cap, request.k)
        key, *others = cast(list[str], item.attributes()[name])
        return capped(most, name, SEVERAL if others else key, score, source)
    if (at := place_of(results.rows, item.row)) is None:
        ahead = scores > score
        ahead[:place] |= scores[:place] == score  # of equal scores, the earlier candidate wins
        at = int((ahead & kept).sum())
    count = int((results.rows[0] >= 0).sum())
    cutoff = float(results.scores[0, count - 1]) if count else -math.inf
    return placed(Place(at + 1, int(kept.sum()), cutoff), score, source, request.k)
