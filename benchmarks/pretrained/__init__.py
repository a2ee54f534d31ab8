"""The `pretrained` suite: a Qwen and a T5 of random weights under exact targeting, from Python dicts to ids.

`generate` is the baseline. It follows the catalog's trie, and applies no targeting. Each model is published once.
"""

import functools
import gc
import itertools
import logging
import random
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import silvergrace
from benchmarks.pretrained.catalog import ads_table, with_sids
from benchmarks.pretrained.peer import generate_ms, with_fp8_weights
from benchmarks.pretrained.shapes import FULL, SMALL, Shape, Size
from benchmarks.report import Rows, gathered, require
from benchmarks.system.catalog import Catalog
from benchmarks.system.checks import eligible_ads
from benchmarks.timing import median_ms, profile_ms
from benchmarks.workloads.ads import ATTRIBUTES, Ads, Request, generate_ads, generate_requests
from silvergrace.errors import InputError
from silvergrace.publish import build
from silvergrace.publish.pretrained.causal import read_causal
from silvergrace.publish.pretrained.reference import log_probs
from silvergrace.publish.pretrained.saved_model import SavedModel
from silvergrace.publish.pretrained.weights import Weights

CHECKED = 8  # results of a request
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.5}  # of a score, by the type of the weights

log = logging.getLogger("silvergrace")


def run(small: bool, rows: list[str] | None, ads: int | None, keep: Path | None, device: torch.device) -> Rows:
    """Measures the `rows`, or all. The published files stay in `keep`, where a later run finds them."""
    size = SMALL if small else FULL
    offered = [name for shape in size.shapes for name in (*(case.name for case in shape.cases), shape.baseline())]
    wanted = [name.removesuffix("_ms") for name in rows or offered]
    if unknown := set(wanted) - set(offered):
        raise InputError(f"--rows: there is no row {min(unknown)}. Choose from: {' '.join(offered)}.")
    with tempfile.TemporaryDirectory(prefix="silvergrace-") as folder:
        return measure(size._replace(ads=ads or size.ads), wanted, keep or Path(folder), device)


def measure(size: Size, wanted: Collection[str], folder: Path, device: torch.device) -> Rows:
    torch.manual_seed(0)
    ads = generate_ads(size.ads, "".join(ATTRIBUTES), device)
    table = functools.cache(lambda: ads_table(ads))
    shapes = [shape for shape in size.shapes if any(name.startswith(shape.name) for name in wanted)]
    parts = (_measure(one, size, wanted, ads, table, folder / f"{one.name}-{size.ads}", device) for one in shapes)
    return {"ads": size.ads} | gathered(rows for part in parts for rows in part)


def _measure(
    shape: Shape,
    size: Size,
    wanted: Collection[str],
    ads: Ads,
    table: Callable[[], pa.Table],
    folder: Path,
    device: torch.device,
) -> Iterator[Rows]:
    torch.manual_seed(1)  # so that a kept file is of the same model, whichever rows were chosen
    sids, peer, out = shape.random_sids(size.ads, device), shape.random_model(device), folder / "model.pt"
    cases = [case for case in shape.cases if case.name in wanted]
    if cases and not out.exists():
        peer.save_pretrained(folder / "decoder")
        items, config, began = with_sids(table(), sids), {"retrieval": {"beams": [size.beam]}}, time.perf_counter()
        build(items, decoder=folder / "decoder", config=config, out=out, device=device)
        yield {f"{shape.name}_publish_s": time.perf_counter() - began}
    for weights in dict.fromkeys(case.weights for case in cases):
        model = silvergrace.load(out, device)
        if weights == "fp8":
            _read_in_fp8(model, folder / "decoder")
        for case in (case for case in cases if case.weights == weights):
            requests = _requests(shape, ads, 4 * case.batch, case.tokens, size.beam)
            checked = ads, sids, requests[: max(case.batch, 4)], case.batch
            error = _check(model, with_fp8_weights(peer) if weights == "fp8" else peer, *checked)
            require(error < TOLERANCE[weights], f"{case.name} has the scores of transformers, within {error:.3f}")
            elapsed = _time(model, requests, case.batch, size.turns, size.ads < FULL.ads)
            yield {f"{case.name}_ms": elapsed, f"{case.name}_error": error}
            if weights == "fp8":
                yield {f"{case.name}_unrounded_error": _check(model, peer, *checked)}
        del model
        gc.collect()
        torch.cuda.empty_cache()
    if shape.baseline() in wanted:
        first = shape.cases[0]
        prompts = [_prompt(request, sids) for request in _requests(shape, ads, first.batch, first.tokens, size.beam)]
        yield {f"{shape.baseline()}_ms": generate_ms(peer, prompts, sids, size.beam)}


def _read_in_fp8(model: silvergrace.Model, checkpoint: Path) -> None:
    """Gives a model that has not run yet the blocks that a publish in FP8 reads. Nothing else in that file differs."""
    saved, generator = SavedModel(checkpoint), model._engine.module.pipeline.generator
    assert generator is not None
    blocks: Any = read_causal(saved, Weights(saved, None, fp8=True)).blocks
    generator.decoder.blocks = blocks.to(model.device)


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


def _check(
    model: silvergrace.Model, peer: Any, ads: Ads, sids: np.ndarray, requests: list[Request], batch: int
) -> float:
    """Checks eligibility and the counts, in the batches that are timed. Returns the sampled scores' worst error."""
    errors, sound = [], True
    batches = [model.retrieve(requests[first : first + batch]) for first in range(0, len(requests), batch)]
    for request, response in zip(requests, itertools.chain(*batches)):
        found, eligible = np.array(response.ids, int), eligible_ads(Catalog(ads, ads.sids[:0]), request)
        sound &= len(set(found)) == min(request["k"], int(eligible.sum())) and bool(eligible[found].all())
        if len(found):
            sample = np.linspace(0, len(found) - 1, CHECKED).astype(int)
            expected = log_probs(peer, _prompt(request, sids), sids[found[sample]]).sum(1).cpu().numpy()
            errors.append(abs(expected - response.scores[sample]))
    require(sound and errors, "each request gets k eligible ads, or all that there are")
    return float(np.max(errors))


def _time(model: silvergrace.Model, requests: list[Request], batch: int, turns: int, profiled: bool) -> float:
    """The time of a batch. Only a run for tuning is `profiled`, as graphs may launch more slowly afterwards."""

    def call(turn: int) -> object:
        first = turn * batch % len(requests)
        return model.retrieve(requests[first : first + batch])

    elapsed = median_ms(call, turns)
    for name, ms in list(profile_ms(call, 2).items())[:16] if profiled else []:
        log.info("%8.3f ms  %s", ms, name[:100])
    return elapsed
