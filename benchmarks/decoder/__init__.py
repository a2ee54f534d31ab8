"""The `decoder` suite: wide beams under exact targeting, beside stock PyTorch with no targeting at all.

The wide decoder's products beat the floor because its first layer's QKV is a table, and the small one's are too narrow
to reach the peak. Norms, self-attention and eligibility are bound by memory. The gaps include the card's slowing down
at its power limit. Targeting's kernels let the card cool, so they lengthen the graph by a third of their time, and a
second stream would hide little.
"""

import statistics

import numpy as np
import torch
from torch import Tensor

from benchmarks.batches import device_ms
from benchmarks.decoder.attention import time_cross_attention, time_self_attention
from benchmarks.decoder.baselines import time_baselines
from benchmarks.decoder.catalog import build_catalog
from benchmarks.decoder.inputs import Inputs, forced_scores, generator_of, inputs_of
from benchmarks.decoder.matchers import compare_matchers
from benchmarks.decoder.shapes import SMALL, TINY, WIDE, Shape
from benchmarks.report import Rows, require
from benchmarks.timing import captured, median_ms, profile_ms
from benchmarks.workloads.ads import Ads, Request, generate_ads, generate_requests
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.layers.generative.beam_decoder import prompt_of
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.generator import Generator
from silvergrace.machine.devices import choose_backend
from silvergrace.request.parsing import parse_request
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import RequestEncoding
from silvergrace.runtime.executor import Executor

BATCHES = 8
_KERNELS = {  # a part of the time, and what its kernels' names hold
    "products": ("nvjet", "gemm", "cutlass", "splitK", "_product_kernel"),
    "self_attention": ("_attend_to_path",),
    "cross_attention": ("_attend_to_states",),
    "norms": ("_norm", "_relu"),
    "eligibility": ("_mark_", "_targeted_", "_filtered_", "_clear_", "_count"),
    "selection": ("_children", "_group_maxima", "_bound", "_keep", "_runs", "_follow", "_plan", "_take", "_pick"),
}


def run(small: bool, device: torch.device) -> Rows:
    torch.manual_seed(0)
    wide, narrow, turns = (TINY, TINY, 2) if small else (WIDE, SMALL, 50)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with torch.no_grad(), running_on(choose_backend("auto", device)):
        rows = time_cross_attention(wide, dtype, device, turns) | time_self_attention(wide, dtype, device, turns)
    for name, shape in (("wide", wide), ("small", narrow)):
        decoder = shape.random_decoder(shape.width, device).to(dtype)
        states = torch.randn(BATCHES, shape.batch, shape.states, shape.width, dtype=dtype, device=device)
        with torch.no_grad():
            per_beam_ms, folded_ms, gap = time_baselines(decoder, states, shape, turns)
        require(gap < 0.1, "the two baselines give their beams the same scores")
        torch.cuda.empty_cache()
        measured = time_ours(shape, decoder, states.flatten(0, 1), turns, matchers=name == "wide")
        measured |= {"per_beam_ms": per_beam_ms, "compiled_ms": folded_ms, "floor_ms": shape.flops() / 798e9}
        rows |= {f"{name}_{figure}": value for figure, value in measured.items()}
    # A card at its power limit runs the products faster when light kernels come between them, which hides those.
    kernels = rows.get("wide_eligibility_ms", 0) + rows.get("wide_selection_ms", 0)
    return rows | {
        "targeting_ms": max(rows["wide_ms"] - rows["wide_alone_ms"], kernels),
        "beam_yield": rows["wide_exact_beam_yield"],
    }


def time_ours(shape: Shape, decoder: Decoder, states: Tensor, turns: int, matchers: bool) -> Rows:
    device = states.device
    ads = generate_ads(shape.ads, "abc", device)
    module, rules, trie = build_catalog(ads, decoder, states, shape)
    requests = generate_requests(ads, BATCHES * shape.batch, shape.states - 1, shape.beams[-1])
    encoding = RequestEncoding(module.codec)
    encoded = [encoding.encode(parse_request(one | {"mode": "generative", "rank": False})) for one in requests]
    batches = [encoded[first : first + shape.batch] for first in range(0, len(encoded), shape.batch)]
    executor = Executor(module, device, choose_backend("auto", device))
    with executor.running():
        inputs = [inputs_of(executor, batch) for batch in batches]
        eligible = [count for one in inputs for count in one.bitmap.totals[:, -1].tolist()]
    _check(ads, executor, requests, batches[0], inputs[0])

    def call(turn: int) -> object:
        return executor.run(batches[turn % BATCHES])

    rows = {"ms": device_ms(executor, batches, turns), "with_host_ms": median_ms(call, turns)}
    with executor.running():
        alone = captured(lambda: _decode_alone(generator_of(executor), inputs[0]), device)
        rows["alone_ms"] = median_ms(lambda _: alone(), turns)
    rows |= parts_ms(executor, batches)
    rows["eligible_share"] = statistics.median(eligible[::2]) / shape.ads  # of the requests without a filter
    if matchers:
        rule_of = torch.from_numpy(ads.rule_of).to(device)[trie.trie.rows]
        rows |= compare_matchers(module, device, rules.circuit, rule_of, trie, batches, turns)
    return rows


def parts_ms(executor: Executor, batches: list[list[PackedRequest]]) -> Rows:
    """The GPU's time for a batch, by the kind of kernel."""
    rows: Rows = {}
    for kernel, time in profile_ms(lambda turn: executor.run(batches[turn]), BATCHES).items():
        part = next((part for part, marks in _KERNELS.items() if any(mark in kernel for mark in marks)), "other")
        rows[f"{part}_ms"] = rows.get(f"{part}_ms", 0) + time
    return rows


def _decode_alone(generator: Generator, inputs: Inputs) -> Tensor:
    """The model's work and no more: no trie, no targeting, and no selection either, as the beams are given."""
    decoder, lengths = generator.decoder, inputs.lengths
    state, before = decoder.prefill(prompt_of(inputs.encoding, lengths), sum(generator.widths[:-1])), 1
    for width in [1, *generator.widths[:-1]]:
        order = torch.arange(width, device=lengths.device).expand(len(lengths), -1)
        logits, state = decoder.step(state, order % 64 % before, order % 512)
        before = width
    return logits


def _check(ads: Ads, executor: Executor, requests: list[Request], batch: list[PackedRequest], inputs: Inputs) -> None:
    generator = generator_of(executor)
    sample = np.random.default_rng(0).integers(len(ads.rule_of), size=2000)
    positions = generator.trie.positions[torch.from_numpy(sample)]
    flags = (inputs.bitmap.words[:, positions >> 5] >> (positions & 31) & 1).bool().cpu().numpy()
    agree = [(flags[b] == ads.eligible(requests[b], sample)).all() for b in range(4)]
    require(all(agree), "the compiled rules agree with their text")

    hits, eligible = executor.run(batch), inputs.bitmap.totals[:, -1].tolist()
    require(all(ads.eligible(requests[b], hits[b].rows).all() for b in range(4)), "every ad returned is eligible")
    full = [len(set(one.rows)) == min(request.k, count) for one, request, count in zip(hits, batch, eligible)]
    require(all(full), "every request gets min(k, eligible) ads")

    b = int(np.argmax(eligible))
    with executor.running():
        forced = forced_scores(executor, inputs, b, ads.sids[torch.from_numpy(hits[b].rows)])
        ours = generator.decode(*inputs).scores
        with running_on("torch"):
            reference = generator.decode(*inputs).scores
    require(np.abs(forced - hits[b].scores).max() < 0.1, "the scores are those of the whole SIDs in float32")
    require(torch.isclose(ours, reference, rtol=0, atol=0.1).float().mean() > 0.99, "the beams are the reference's")
