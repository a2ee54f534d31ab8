"""What steers the beam: the trie alone, GRACE's prefix matchers, or exact eligibility."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.batches import device_ms
from benchmarks.decoder.inputs import generator_of, inputs_of
from benchmarks.report import Rows
from benchmarks.timing import captured, median_ms
from silvergrace.indexing.circuit import Circuit
from silvergrace.indexing.trie import BuiltTrie
from silvergrace.kernels.select.counting import count_between
from silvergrace.layers.retriever import Retriever
from silvergrace.machine.devices import choose_backend
from silvergrace.publish.index.matcher import build_matcher
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.executor import Executor

Batches = Sequence[Sequence[PackedRequest]]


def compare_matchers(
    module: Retriever,
    device: torch.device,
    circuit: Circuit,
    rule_of: Tensor,
    trie: BuiltTrie,
    batches: Batches,
    turns: int,
) -> Rows:
    """Measures each way to steer, on batches that are generative and unranked. `rule_of` is by trie position."""
    generator = module.pipeline.generator
    assert generator is not None
    blind = dataclasses.replace(
        circuit,
        attributes=torch.full_like(circuit.attributes, -1),
        range_slots=torch.full_like(circuit.range_slots, -1),
    )
    rows: Rows = {}
    for name, source in {"trie": blind, "prefix": circuit, "exact": None}.items():
        generator.matcher = None if source is None else build_matcher(source, rule_of, trie)
        exact = [module.pipeline.targeting, generator.eligibility]
        steering = exact if name == "exact" else [generator.matcher] if name == "prefix" else []
        measured = _measure(Executor(module, device, choose_backend("auto", device)), trie, batches, turns)
        measured["mb"] = _megabytes(generator.trie, *steering)
        rows |= {f"{name}_{figure}": value for figure, value in measured.items()}
    return rows


def _measure(executor: Executor, trie: BuiltTrie, batches: Batches, turns: int) -> Rows:
    generator = generator_of(executor)
    starts = generator.trie.starts
    leaves = starts[-trie.nodes[-1] - 1 :]
    totals = torch.zeros(4, dtype=torch.int64)
    with executor.running():
        for requests in batches:
            inputs = inputs_of(executor, requests)
            beams = generator.decode(*inputs)
            first, end = starts[beams.nodes.clamp(min=0)], starts[beams.nodes + 1]
            eligible = count_between(inputs.bitmap, first, end)
            holding = (count_between(inputs.bitmap, leaves[None, :-1], leaves[None, 1:]) > 0).sum(1)
            counts = eligible, end - first, eligible > 0, holding.clamp(max=generator.widths[-1])
            totals += torch.stack([count.sum() for count in counts]).cpu()
        decode = captured(lambda: generator.decode(*inputs), executor.device)
        decode_ms = median_ms(lambda _: decode(), turns)
    delivered = [len(hits.rows) for requests in batches for hits in executor.run(requests)]
    return {
        "ms": device_ms(executor, batches[:8], turns),
        "decode_ms": decode_ms,
        "pass_rate": float(totals[0] / totals[1]),
        "beam_yield": float(totals[2] / totals[3]),
        "delivered": sum(delivered) / len(delivered),
    }


def _megabytes(*layers: nn.Module | None) -> float:
    return sum(tensor.nbytes for layer in layers if layer is not None for tensor in layer.buffers()) / 1e6
