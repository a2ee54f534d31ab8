"""Explains an item for a request, by the first reason that holds."""

from collections.abc import Sequence
from dataclasses import replace

from silvergrace.catalog.column_names import OWNERS
from silvergrace.explain.failures import filter_failure, targeting_failure
from silvergrace.explain.item import IndexedItem, Verdicts
from silvergrace.explain.ranking import explain_eligible
from silvergrace.explain.wording import Explanation, listed
from silvergrace.layers.codec.owners import owner_fields
from silvergrace.live.engine import LiveEngine
from silvergrace.request.parsing import Request
from silvergrace.runtime.index import Prepared
from silvergrace.text.messages import shown
from silvergrace.text.times import moment


def explain(engine: LiveEngine, request: Request, item_id: str) -> Explanation:
    """Why the request alone returns the item or does not. It waits for the device, and so do submissions meanwhile."""
    return explain_prepared(engine, engine.prepare_parsed(request), item_id)


def explain_prepared(engine: LiveEngine, prepared: Prepared, item_id: str) -> Explanation:
    request = prepared.request
    with engine.lock, engine.snapshot.executor.running():
        prepared = engine.refresh(prepared)
        if (fault := engine.withheld.get(item_id)) is not None:
            return _absent(item_id, "withheld", f"was upserted, but this model cannot serve it: {fault.rstrip('.')}")
        if (row := int(engine.snapshot.find([item_id])[0])) < 0:
            if len(engine.encoding.ids.known([item_id])):
                return _absent(item_id, "deleted", "was published with this model, and has been deleted since")
            return _absent(item_id, "unknown", "was not published with this model, and is not among its upserted items")
        item = IndexedItem(engine.snapshot, item_id, row)
        if not item.is_live():
            return _paused(item, engine.catalog.paused)
        verdicts = Verdicts(item, prepared)
        if (flight := item.flight()) is not None and not verdicts.holds(flight[0]):
            return _out_of_flight(*flight[1:], request.time)
        targeted = all(map(verdicts.holds, item.literals()))
        if targeted and verdicts.admits():
            return explain_eligible(item, prepared)
        if targeted and (left_out := _left_out(item, request)) is not None:
            return left_out
        attributes = item.attributes() if targeted else {}  # which a feed may change once the lock is free
    # Serving need not wait while a long rule is read.
    kinds = item.segment.constraints.compiler.kinds
    return filter_failure(attributes, request.filter, kinds) if targeted else targeting_failure(item, request.user)


def _left_out(item: IndexedItem, request: Request) -> Explanation | None:
    """Which of the request's lists keep out a targeted item, unless its filter does."""

    def admits(changed: Request) -> bool:
        return Verdicts(item, item.snapshot.encode(changed, lenient=True)).admits()

    if request.candidates is not None and admits(request := replace(request, candidates=None)):
        return {"reason": "not_a_candidate", "detail": "The request's candidates do not include the item."}
    if not admits(replace(request, exclude=[], exclude_campaigns=None, exclude_advertisers=None)):
        return None
    attributes, by = item.attributes(), {"exclude": [item.id]} if item.id in request.exclude else {}
    for field, column in owner_fields():
        if keys := sorted({*(attributes.get(column) or ())}.intersection(getattr(request, field) or ())):
            by[field] = keys
    if by.keys() == {"exclude"}:
        return {"reason": "excluded", "detail": "The request's exclude list names the item."}
    words = [f"{shown(key)} in {field}" for field, keys in by.items() for key in keys]
    return {"reason": "excluded", "detail": f"The request names {listed(words)}.", "by": by}


def _absent(item_id: str, cause: str, words: str) -> Explanation:
    return {"reason": "not_in_catalog", "detail": f"Item {shown(item_id)} {words}.", "cause": cause}


def _paused(item: IndexedItem, pauses: Sequence[set[str]]) -> Explanation:
    attributes = item.attributes()
    names = {"item_id": [item.id]} | {column: attributes.get(column) or [] for column in OWNERS}
    held = {
        f"{column}s": paused
        for (column, keys), named in zip(names.items(), pauses)
        if (paused := [key for key in dict.fromkeys(keys) if key in named])
    }
    words = [f"{field.removesuffix('_ids')} {shown(key)}" for field, keys in held.items() for key in keys]
    if not words:  # a resume has changed the names, and waits for the lock to change the plane
        detail = "The item was paused, and is being resumed."
    elif len(words) == 1:
        detail = f"A pause holds on {words[0]}. Resume it to serve the item."
    else:
        detail = f"Pauses hold on {listed(words)}. Resume each of them to serve the item."
    return {"reason": "paused", "detail": detail, "pauses": held}


def _out_of_flight(starts: float, ends: float, time: float) -> Explanation:
    start, end, now = moment(starts), moment(ends), moment(time)
    bounds = " ".join(f"{word} {bound}" for word, bound in (("from", start), ("until", end)) if bound)
    state = "has not begun" if time < starts else "has ended"
    detail = f"The item's flight {state}: it runs {bounds}, and the request's time is {now}."
    return {"reason": "out_of_flight", "detail": detail, "start": start, "end": end, "time": now}
