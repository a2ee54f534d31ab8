"""Each arm's results for the cases: the model's modes as they are served, and the replay that gives them."""

import time
from typing import Any, NamedTuple

import numpy as np

from silvergrace.errors import InputError
from silvergrace.live.engine import LiveEngine
from silvergrace.machine.progress import track
from silvergrace.publish.compare.cases import Cases
from silvergrace.runtime.index import Prepared

K = 100
SERVED: dict[str, dict[str, Any]] = {
    "hybrid": {"mode": "hybrid"},
    "ann": {"mode": "ann"},
    "generative": {"mode": "generative"},
    "ann_unranked": {"mode": "ann", "rank": False},
    "generative_unranked": {"mode": "generative", "rank": False},
}

_SUBMITTED = 1024  # requests at once
_WARM_UP, _TIMED = 5, 100


class Results(NamedTuple):
    """What one arm returned for every request."""

    rows: np.ndarray  # int32 [requests, K], best first, then -1
    sources: np.ndarray | None = None  # int8, likewise, where the arm has more than one
    latency_ms: np.ndarray | None = None


def arms_of(engine: LiveEngine) -> list[str]:
    """The served arms that the model has. The first is what a request with no mode gets."""
    codec = engine.module.codec
    if codec.features is None and codec.own_encoder is None:  # a pretrained decoder alone reads a history
        unranked = ["generative_unranked"] * (codec.valued or codec.own_ranker is not None)
        needs_vector = codec.valued and codec.searchable and codec.own_ranker is None
        return unranked if needs_vector else ["generative", *unranked]
    return [arm for arm, fields in SERVED.items() if fields["mode"] in engine.manifest["modes"]]


def replay(engine: LiveEngine, cases: Cases, arm: str) -> Results:
    rows, sources = np.full((len(cases), K), -1, np.int32), np.zeros((len(cases), K), np.int8)
    for part in track(list(cases.parts(_SUBMITTED)), f"Replaying {arm}"):
        pending = engine.submit([prepare(engine, request, arm) for request in cases.requests[part]])
        for index, hits in enumerate(pending.running.wait(), part.start):
            rows[index, : len(hits.rows)], sources[index, : len(hits.rows)] = hits.rows, hits.sources
    return Results(rows, sources if arm == "hybrid" else None, _latencies(engine, cases, arm))


def prepare(engine: LiveEngine, request: dict[str, Any], arm: str) -> Prepared:
    try:
        return engine.prepare({**request, **SERVED[arm], "k": K})
    except InputError as error:
        raise InputError(f"A user's request cannot be replayed: {error}") from None


def _latencies(engine: LiveEngine, cases: Cases, arm: str) -> np.ndarray:
    """The milliseconds of one request at a time, from its fields to its ids."""
    seconds = []
    for index in np.linspace(0, len(cases) - 1, _WARM_UP + min(_TIMED, len(cases))).astype(int):
        began = time.perf_counter()
        engine.answer([prepare(engine, cases.requests[index], arm)])
        seconds.append(time.perf_counter() - began)
    return 1000 * np.array(seconds[_WARM_UP:])
