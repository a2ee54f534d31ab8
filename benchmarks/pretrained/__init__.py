"""The `pretrained` suite: a Qwen and a T5 of random weights under exact targeting, from Python dicts to ids.

`generate` is the baseline. It follows the catalog's trie, and applies no targeting. The files go under TMPDIR.
"""

import gc
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import silvergrace
from benchmarks.pretrained.catalog import ads_table, with_sids
from benchmarks.pretrained.peer import generate_ms, log_probs
from benchmarks.pretrained.shapes import FULL, SMALL, Shape, Size
from benchmarks.report import Rows, gathered, require
from benchmarks.system.catalog import Catalog
from benchmarks.system.checks import eligible_ads
from benchmarks.timing import median_ms, profile_ms
from benchmarks.workloads.ads import ATTRIBUTES, Ads, Request, generate_ads, generate_requests
from silvergrace.publish import build

CHECKED = 8  # results of a request
TOLERANCE = {"plain": 0.25, "fp8": 1.5}  # of a score

log = logging.getLogger("silvergrace")


def run(small: bool, device: torch.device) -> Rows:
    return measure(SMALL if small else FULL, device)


def measure(size: Size, device: torch.device) -> Rows:
    torch.manual_seed(0)
    ads = generate_ads(size.ads, "".join(ATTRIBUTES), device)
    table = ads_table(ads)
    return gathered(rows for shape in size.shapes for rows in _measure(shape, size, ads, table, device))


def _measure(shape: Shape, size: Size, ads: Ads, table: pa.Table, device: torch.device) -> Iterator[Rows]:
    sids, peer = shape.random_sids(size.ads, device), shape.random_model(device)
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        peer.save_pretrained(Path(folder, "decoder"))
        for weights in dict.fromkeys(case.weights for case in shape.cases):
            config = {"retrieval": {"beams": [size.beam]}, "compression": {"weights": weights}}
            out, began = Path(folder, "model.pt"), time.perf_counter()
            build(with_sids(table, sids), decoder=Path(folder, "decoder"), config=config, out=out, device=device)
            yield {f"{shape.name}_{weights}_publish_s": time.perf_counter() - began}
            model = silvergrace.load(out, device)
            for case in (case for case in shape.cases if case.weights == weights):
                requests = _requests(shape, ads, 4 * case.batch, case.tokens, size.beam)
                error = _check(model, peer, ads, sids, requests[: max(case.batch, 4)])
                require(error < TOLERANCE[weights], f"{case.name} has the scores of transformers, within {error:.3f}")
                yield {f"{case.name}_ms": _time(model, requests, case.batch, size.turns), f"{case.name}_error": error}
            del model
            gc.collect()
            torch.cuda.empty_cache()
    first = shape.cases[0]
    prompts = [_prompt(request, sids) for request in _requests(shape, ads, first.batch, first.tokens, size.beam)]
    yield {f"{first.name}_generate_ms": generate_ms(peer, prompts, sids, size.beam)}


def _requests(shape: Shape, ads: Ads, count: int, tokens: int, k: int) -> list[Request]:
    """Requests whose prompts are histories for T5, and otherwise random tokens, of which they share none."""
    if shape.kind == "t5":
        return generate_requests(ads, count, tokens // shape.levels, k)
    draw = random.Random(0)
    return [
        request | {"prompt_ids": draw.choices(range(shape.first_token), k=tokens)}
        for request in generate_requests(ads, count, 0, k)
    ]


def _prompt(request: Request, sids: np.ndarray) -> list[int]:
    return request.get("prompt_ids") or sids[np.array(request["history"], int)].ravel().tolist()


def _check(model: silvergrace.Model, peer: Any, ads: Ads, sids: np.ndarray, requests: list[Request]) -> float:
    """Checks eligibility and the counts, and returns the greatest error among a sample of the scores."""
    errors, sound = [], True
    for request, response in zip(requests, model.retrieve(requests)):
        found, eligible = np.array(response.ids, int), eligible_ads(Catalog(ads, ads.sids[:0]), request)
        sound &= len(set(found)) == min(request["k"], int(eligible.sum())) and bool(eligible[found].all())
        if len(found):
            sample = np.linspace(0, len(found) - 1, CHECKED).astype(int)
            errors.append(abs(log_probs(peer, _prompt(request, sids), sids[found[sample]]) - response.scores[sample]))
    require(sound and errors, "each request gets k eligible ads, or all that there are")
    return float(np.max(errors))


def _time(model: silvergrace.Model, requests: list[Request], batch: int, turns: int) -> float:
    def call(turn: int) -> object:
        first = turn * batch % len(requests)
        return model.retrieve(requests[first : first + batch])

    elapsed = median_ms(call, turns)
    for name, ms in list(profile_ms(call, 2).items())[:16]:
        log.info("%8.3f ms  %s", ms, name[:100])
    return elapsed
