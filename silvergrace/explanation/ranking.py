"""Runs the pipeline, and finds an eligible item among its candidates and its results."""

import math
from typing import cast

from silvergrace.engine import Prepared
from silvergrace.explanation.item import Item
from silvergrace.explanation.losses import decoder_loss, place_of, search_loss
from silvergrace.explanation.wording import Explanation, against, counted, cut, finite, value
from silvergrace.layers.batch import source_names
from silvergrace.layers.pipeline import Trace

_FINDERS = {"ann": "The ANN search", "generative": "The decoder", "both": "Both the decoder and the ANN search"}


def explain_eligible(item: Item, prepared: Prepared) -> Explanation:
    """The caller holds the engine's lock, in the executor's `running`."""
    stand = prepared.stand
    if stand.usher is not None and prepared.fresh is not None:
        stand.usher.admit([prepared.fresh])
    trace = stand.executor.pipeline.trace(*stand.executor.stage(prepared.encoded))
    if (place := place_of(trace.candidates.rows, item.row)) is not None:
        return _ranked(item, prepared, trace, place)
    losses = {}
    if prepared.encoded.decode:
        losses["generative"] = decoder_loss(item, trace)
    if prepared.encoded.search:
        losses["ann"] = search_loss(item, stand.room, trace)
    detail = f"The item is eligible, but was not retrieved: {'; '.join(loss.words for loss in losses.values())}."
    facts = {name: loss.facts for name, loss in losses.items()}
    return {"reason": "not_retrieved", "detail": detail, "retrievers": facts}


def _ranked(item: Item, prepared: Prepared, trace: Trace, place: int) -> Explanation:
    scores, kept, results = trace.candidates.scores[0], trace.kept[0] >= 0, trace.results
    score, source = float(scores[place]), source_names()[int(trace.candidates.sources[0, place])]
    count, found = int((results.rows[0] >= 0).sum()), f"{_FINDERS[source]} found"
    facts = {"score": finite(score), "source": source}
    if (at := place_of(results.rows, item.row)) is not None:
        detail = f"The item is returned, at rank {at + 1:,} of {count:,} with a score of {score:.4g}. {found} it."
        return {"reason": "returned", "detail": detail, "rank": at + 1} | facts
    if not kept[place]:
        most, name = item.module.codec.wanted_cap(prepared.request.cap, prepared.request.k)
        (key,) = cast(list[str], item.attribute(name))
        detail = (
            f"{found} the item, and it scored {score:.4g}. The request's cap allows {counted(most, 'result')} for each "
            f"{cut(name)}, and other items of {cut(name)} {value(key)} are ahead of it."
        )
        return {"reason": "ranked_out", "detail": detail, "cap": {name: most}} | facts
    ahead = scores > score
    ahead[:place] |= scores[:place] == score  # of equal scores, the earlier candidate wins
    rank, cutoff = 1 + int((ahead & kept).sum()), float(results.scores[0, count - 1]) if count else -math.inf
    detail = (
        f"{found} the item, but it ranks {rank:,} of {counted(int(kept.sum()), 'candidate')}, and the request asks for "
        f"{prepared.request.k:,}. It scored {against(score, cutoff)}."
    )
    return {"reason": "ranked_out", "detail": detail, "rank": rank, "cutoff": finite(cutoff)} | facts
