"""One step of beam search down two tries at once: the published catalog's, and the fresh segment's.

A beam has a node in each trie that holds an eligible item under its prefix, and -1 in the other. A prefix that both
hold takes one place in the beam.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.decode.beam_step import (
    Steering,
    best_children,
    child_keys,
    holds_eligible,
    log_sum_exp,
    steering_of,
)
from silvergrace.kernels.decode.beams import Beams, Matchers, Nodes
from silvergrace.kernels.decode.lifts import Twin, child_with, lift_at, lifting_of, restore_scores
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.select.counting import Counted
from silvergrace.kernels.select.keys import APART, pack
from silvergrace.kernels.select.top_k import picked, picked_scores, top_k, top_keys


class Fresh(NamedTuple):
    """The fresh trie, its eligible items, each beam's node in it, and its lifts."""

    trie: Nodes
    bitmap: Counted
    nodes: Tensor  # int32 [B, M]
    lifts: Tensor  # [planes, nodes]

    def twin(self, lifts: Boosts) -> Twin:
        """The fresh trie as the twin of the published one, which has these `lifts`."""
        return Twin(self.trie, self.nodes, Boosts(self.lifts, lifts.planes))


def joined_step(
    logits: Tensor,
    beams: Beams,
    trie: Nodes,
    bitmap: Counted,
    fresh: Fresh,
    widest: int,
    width: int,
    matchers: Matchers | None,
    lifts: Boosts | None = None,
) -> tuple[Beams, Tensor]:
    """The next beams, as `beam_step` gives them from one trie, and their nodes in the fresh trie."""
    if use_triton():
        steering = steering_of(trie, bitmap, matchers)
        return _joined_step_triton(logits.contiguous(), beams, trie, steering, fresh, widest, width, lifts)
    vocabulary, in_fresh = logits.size(2), Beams(beams.scores, fresh.nodes, *beams[2:])
    twin = None if lifts is None else fresh.twin(lifts)
    swapped = (None, None) if lifts is None or twin is None else (twin.lifts, Twin(trie, beams.nodes, lifts))
    old, old_lifted = best_children(logits, beams, trie, bitmap, widest, width, matchers, lifts, twin)
    new, new_lifted = best_children(logits, in_fresh, fresh.trie, fresh.bitmap, vocabulary, width, None, *swapped)
    # A prefix that is among the best of both tries together is among the best of each that holds it.
    prefixes, origins = (old.parents * vocabulary + old.codes).masked_fill(old.nodes < 0, -1).sort(1)
    sought = new.parents * vocabulary + new.codes
    match = torch.searchsorted(prefixes, sought).clamp(max=width - 1)
    shared = (prefixes.gather(1, match) == sought) & (new.nodes >= 0)
    none = torch.full_like(old.nodes, -1)
    places = origins.gather(1, match).masked_fill(~shared, width)
    also_fresh = torch.cat([none, none[:, :1]], 1).scatter(1, places, new.nodes)[:, :width]
    lifted = torch.cat([old_lifted, new_lifted.masked_fill(shared, -torch.inf)], 1)
    top = top_k(lifted, none.new_full([len(lifted)], width), width)
    scores = top.scores if lifts is None else picked_scores(torch.cat([old.scores, new.scores], 1), top)

    def chosen(of_old: Tensor, of_new: Tensor, dead: int) -> Tensor:
        return picked(torch.cat([of_old, of_new], 1), top, dead)

    fields = chosen(old.nodes, none, -1), chosen(old.parents, new.parents, 0), chosen(old.codes, new.codes, 0)
    return Beams(scores, *fields), chosen(also_fresh, new.nodes, -1)


def _joined_step_triton(
    logits: Tensor,
    beams: Beams,
    trie: Nodes,
    steering: Steering,
    fresh: Fresh,
    widest: int,
    width: int,
    lifts: Boosts | None,
) -> tuple[Beams, Tensor]:
    """The fresh trie adds its keys to those of the published one, so that one selection serves both."""
    batch, count, vocabulary = logits.shape
    lifting = lifting_of(beams.scores, lifts, lifts and fresh.twin(lifts))
    keys, key_counts = child_keys(logits, beams, trie, widest, steering, lifting, count * vocabulary)
    old = beams.nodes, trie.children, trie.codes
    new = fresh.nodes, fresh.trie.children, fresh.trie.codes, *steering_of(fresh.trie, fresh.bitmap, None).arguments
    block = 32 if batch * count > 1024 else 128
    launch(_fresh_children_kernel, count, batch)(
        logits, beams.scores, old, steering.arguments, new, *lifting, keys, key_counts, vocabulary, widest,
        ADMITS=steering.admits, CODES=min(power_of_two(vocabulary, 32), 1024), BLOCK=block, num_warps=block // 32,
    )  # fmt: skip
    top = top_keys(keys, key_counts, None, width)
    nodes, new_nodes = (torch.empty_like(top.indices, dtype=torch.int32) for _ in range(2))
    parents, codes = torch.empty_like(top.indices), torch.empty_like(top.indices)
    before = None if lifts is None else (logits, lifting.norms, beams.scores, vocabulary)
    launch(_follow_both_kernel, blocks(width, 128), batch)(
        top.indices, old, new, before, top.scores, nodes, new_nodes, parents, codes, count, widest, vocabulary, width,
        BLOCK=128,
    )  # fmt: skip
    return Beams(top.scores, nodes, parents, codes), new_nodes


@triton.jit(do_not_specialize=["widest"])
def _fresh_children_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    published: tl.tuple,
    steering: tl.tuple,
    fresh: tl.tuple,
    lifts: tl.tuple,
    twin: tl.tuple,
    norms: tl.tensor,
    keys: tl.tensor,
    key_counts: tl.tensor,
    vocabulary: tl.tensor,
    widest: tl.tensor,
    ADMITS: tl.constexpr,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a key for each eligible child that the published trie has not offered, with indices after its own."""
    nodes, children, codes = published
    fresh_nodes, fresh_children, fresh_codes = fresh[:3]
    m, b, count = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    beam = b * count + m
    node = tl.load(fresh_nodes + beam)
    if node >= 0:
        end = tl.load(fresh_children + node + 1)
        logits += beam * vocabulary
        norm, score = log_sum_exp(logits, vocabulary, CODES), tl.load(scores + beam)
        if lifts is not None:
            tl.store(norms + beam, norm)
        for first in range(tl.load(fresh_children + node), end, BLOCK):
            child = first + tl.arange(0, BLOCK)
            real = (child < end) & holds_eligible(fresh[3:], b, child, child < end)
            code = tl.load(fresh_codes + child, real, 0).to(tl.int32)
            same = child_with(children, codes, tl.where(real, tl.load(nodes + beam), -1), code)
            keep = (real & ~((same >= 0) & ADMITS(steering, b, same, same >= 0))).to(tl.int32)
            base = tl.atomic_add(key_counts + b * APART, tl.sum(keep), sem="relaxed")
            lifted = tl.load(logits + code, real, 0).to(tl.float32) - norm + score
            if lifts is not None:
                lifted += tl.maximum(lift_at(twin[3:], b, child, real), lift_at(lifts, b, same, same >= 0))
            key = pack(lifted, count * widest + m * vocabulary + code)
            tl.store(keys + b * count * vocabulary + base + tl.cumsum(keep) - 1, key, keep != 0)


@triton.jit(do_not_specialize=["count", "widest", "width"])
def _follow_both_kernel(
    chosen: tl.tensor,
    old: tl.tuple,
    old_fresh: tl.tuple,
    before: tl.tuple,
    scores: tl.tensor,
    nodes: tl.tensor,
    fresh_nodes: tl.tensor,
    parents: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    widest: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    old_nodes, children, node_codes = old
    old_fresh_nodes, fresh_children, fresh_codes = old_fresh[:3]
    b = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(chosen + b * width + at, at < width, -1).to(tl.int32)
    beyond = tl.maximum(index - count * widest, 0)
    published = (index >= 0) & (index < count * widest)
    parent = tl.where(published, index // widest, beyond // vocabulary)
    node = tl.load(children + tl.load(old_nodes + b * count + parent, published, 0), published, 0) + index % widest
    code = tl.where(published, tl.load(node_codes + node, published, 0).to(tl.int32), beyond % vocabulary)
    same = child_with(fresh_children, fresh_codes, tl.load(old_fresh_nodes + b * count + parent, index >= 0, -1), code)
    eligible = (same >= 0) & holds_eligible(old_fresh[3:], b, same, same >= 0)
    tl.store(nodes + b * width + at, tl.where(published, node, -1), at < width)
    tl.store(fresh_nodes + b * width + at, tl.where(eligible, same, -1), at < width)
    tl.store(parents + b * width + at, parent, at < width)
    tl.store(codes + b * width + at, code, at < width)
    if before is not None:
        restore_scores(before, scores + b * width + at, b * count + parent, code, index >= 0)
