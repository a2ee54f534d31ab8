"""What each stage of the pipeline costs on the device, in time and in bytes."""

import functools
from collections.abc import Callable

from benchmarks.batches import device_ms, on_device
from benchmarks.report import Rows
from benchmarks.system.serving import batches_of
from benchmarks.timing import replayed_ms
from benchmarks.workloads.ads import Request
from silvergrace.kernels.select.results import pick_results
from silvergrace.layers.codec.batch import Batch, Stages
from silvergrace.layers.pipeline import Pipeline, constraints_of
from silvergrace.live.engine import LiveEngine

BATCH, _BATCHES = 64, 4  # the host's batch when it is busy


def time_stages(engine: LiveEngine, requests: list[Request], turns: int) -> Rows:
    """Times each stage as a graph of its own, over the inputs that the stages before it gave."""
    executor, rows = engine.snapshot.executor, {}
    for mode in ("ann", "hybrid"):
        batches = [
            [engine.prepare(one).encoded for one in part] for part in batches_of(requests, BATCH, mode)[:_BATCHES]
        ]
        rows[f"stage_whole_{mode}_ms"] = device_ms(executor, batches, turns)
    stages = Stages(batches[0][0].k, True, True, True, False)
    with executor.running():
        calls = [_calls(executor.pipeline, on_device(executor, batch), stages) for batch in batches]
        for name in calls[0]:
            rows[f"stage_{name}_ms"] = replayed_ms([one[name] for one in calls], turns, executor.device)
    sizes = engine.manifest["sizes"]
    return rows | {f"bytes_{layer}": count / sizes["items"] for layer, count in sizes["bytes"].items()}


def _calls(pipeline: Pipeline, batch: Batch, stages: Stages) -> dict[str, Callable[[], object]]:
    assert pipeline.generator is not None
    generator, trace, constraints = pipeline.generator, pipeline.trace(batch, stages), constraints_of(batch)
    facts, items, user, budgets = pipeline.targeting(constraints), pipeline.cache.int8(), trace.user, trace.budgets
    admission = pipeline.eligibility.admission(facts, constraints, batch.exclude)
    codes = pipeline.cache.quantize(user.encoding.query)
    eligible, found = generator.eligible(facts, constraints, batch.exclude), trace.candidates

    def decode() -> object:
        beams = generator.decode(user.encoding, user.lengths, eligible, constraints)
        return generator.expand(beams, eligible, items, codes, budgets.decoded, budgets.most)

    def rank() -> object:
        scores, _ = pipeline._score(batch, stages, user, found)
        return pick_results(found.rows, scores, found.sources, batch.k, stages.k, False)

    return {
        "encoder": functools.partial(pipeline._encode, batch),
        "rules": functools.partial(pipeline.targeting, constraints),
        "search": lambda: pipeline.lists(items, user.encoding.query, codes, admission, budgets.searched, budgets.most),
        "bitmap": functools.partial(generator.eligible, facts, constraints, batch.exclude),
        "decoder": decode,
        "ranker": rank,
    }
