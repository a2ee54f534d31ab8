"""One step of beam search down the trie: log-softmax, children, eligibility and selection.

Items are sorted by Semantic ID, so a node is a range of them, and a child is a candidate only if its range holds an
eligible item. The Triton kernel writes a sort key for each such child, and nothing for the rest of the vocabulary.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.decode import beam_step_numba
from silvergrace.kernels.decode.beams import Beams, Matchers, Nodes
from silvergrace.kernels.decode.lifts import (
    Lifting,
    Twin,
    child_with,
    lift_at,
    lifting_of,
    lifts_by_code,
    restore_scores,
)
from silvergrace.kernels.quant.int8 import Boosts, boosts_at
from silvergrace.kernels.runtime.backend import blocks, launch, power_of_two, surely, tl, triton, use_numba, use_triton
from silvergrace.kernels.select.counting import Counted, count_before, count_between
from silvergrace.kernels.select.keys import APART, new_counts, pack
from silvergrace.kernels.select.top_k import picked, picked_scores, top_k, top_keys


class Steering(NamedTuple):
    """The Triton function `admits(arguments, request, children, mask)` that picks a step's candidates."""

    admits: Any
    arguments: tuple[object, ...]


def beam_step(
    logits: Tensor,
    beams: Beams,
    trie: Nodes,
    bitmap: Counted,
    widest: int,
    width: int,
    matchers: Matchers | None = None,
    lifts: Boosts | None = None,
) -> Beams:
    """The best `width` children of the beams, from `logits` [B, M, V]. No node has more than `widest` children.

    With `matchers`, those pick the candidates in place of the `bitmap`. With `lifts`, the children are chosen and
    ordered with those added, and their scores stay log-probabilities.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            steering = steering_of(trie, bitmap, matchers)
            return _beam_step_triton(logits.contiguous(), beams, trie, widest, width, steering, lifts)
    return best_children(logits, beams, trie, bitmap, widest, width, matchers, lifts, None)[0]


def best_children(
    logits: Tensor,
    beams: Beams,
    trie: Nodes,
    bitmap: Counted,
    widest: int,
    width: int,
    matchers: Matchers | None,
    lifts: Boosts | None,
    twin: Twin | None,
) -> tuple[Beams, Tensor]:
    """`beam_step` without Triton, and the lifted scores [B, width] that ordered the children."""
    if not torch.jit.is_scripting():
        if use_numba() and matchers is None:
            return beam_step_numba.best_children(logits, beams, trie, bitmap.words, width, lifts, twin)
    batch, count, nodes = logits.size(0), logits.size(1), beams.nodes.clamp(min=0).long()
    children = trie.children[nodes][:, :, None] + torch.arange(widest, device=nodes.device)
    real = (children < trie.children[nodes + 1][:, :, None]) & (beams.nodes >= 0)[:, :, None]
    children = children.masked_fill(~real, 0).flatten(1)  # the root, which is nobody's child, fills the spare places
    children = children.masked_fill(~_admitted(children, trie, bitmap, matchers), 0)
    codes = trie.codes[children].long()
    scores = logits.float().log_softmax(2).gather(2, codes.view(batch, count, -1)) + beams.scores[:, :, None]
    scores = scores.flatten(1).masked_fill(children == 0, -float("inf"))
    lifted = scores
    if lifts is not None:
        added = boosts_at(lifts, children)
        if twin is not None:
            others = lifts_by_code(twin.trie, twin.nodes, twin.lifts, logits.size(2))
            added = torch.maximum(added, others.gather(2, codes.view(batch, count, -1)).flatten(1))
        lifted = scores + added
    top = top_k(lifted, torch.full([batch], width, device=logits.device), width)
    parents = torch.div(top.indices.clamp(min=0), widest, rounding_mode="floor")
    plain = top.scores if lifts is None else picked_scores(scores, top)
    return Beams(plain, picked(children, top, -1).int(), parents, picked(codes, top, 0)), top.scores


def _admitted(children: Tensor, trie: Nodes, bitmap: Counted, matchers: Matchers | None) -> Tensor:
    if matchers is None:
        return count_between(bitmap, trie.items[children], trie.items[children + 1]) > 0
    held = matchers.of_node[children]
    met = torch.zeros_like(held)
    for word in range(matchers.fields.size(0)):
        met |= ((matchers.distinct[:, word][held] & matchers.users[:, word, None]) != 0) * matchers.fields[word]
    return met == matchers.every_field


def steering_of(trie: Nodes, bitmap: Counted, matchers: Matchers | None) -> Steering:
    if matchers is None:
        return Steering(holds_eligible, (*bitmap, trie.items, bitmap.words.size(1)))
    words = matchers.fields.size(0)
    return Steering(_matches, (*matchers, tl.constexpr(words), tl.constexpr(power_of_two(words))))


def child_keys(
    logits: Tensor, beams: Beams, trie: Nodes, widest: int, steering: Steering, lifting: Lifting, size: int
) -> tuple[Tensor, Tensor]:
    """The candidates' keys [B, size], and their counts. Child c of beam m has the index m * widest + c."""
    batch, count, vocabulary = logits.shape
    keys = logits.new_empty((batch, size), dtype=torch.int64)
    key_counts = new_counts(keys, batch).zero_()
    # A warp for each beam fills the card, unless the beams are few.
    block = min(power_of_two(widest, 32), 512 if surely(batch * count <= 1024) else 128)
    launch(_children_kernel, count, batch)(
        logits, beams.scores, beams.nodes, trie.children, trie.codes, steering.arguments, *lifting, keys, key_counts,
        vocabulary, widest, size, ADMITS=steering.admits, CODES=min(power_of_two(vocabulary, 32), 1024),
        BLOCK=block, num_warps=blocks(block, 128),
    )  # fmt: skip
    return keys, key_counts


def _beam_step_triton(
    logits: Tensor, beams: Beams, trie: Nodes, widest: int, width: int, steering: Steering, lifts: Boosts | None
) -> Beams:
    (batch, count, vocabulary), lifting = logits.shape, lifting_of(beams.scores, lifts)
    top = top_keys(*child_keys(logits, beams, trie, widest, steering, lifting, count * widest), None, width)
    before = None if lifts is None else (logits, lifting.norms, beams.scores, vocabulary)
    nodes = torch.empty_like(top.indices, dtype=torch.int32)
    parents, codes = torch.empty_like(top.indices), torch.empty_like(top.indices)
    launch(_follow_kernel, blocks(width, 256), batch)(
        top.indices, beams.nodes, trie.children, trie.codes, before, top.scores, nodes, parents, codes, count, widest,
        width, BLOCK=256,
    )  # fmt: skip
    return Beams(top.scores, nodes, parents, codes)


@triton.jit
def holds_eligible(steering: tl.tuple, b: tl.tensor, child: tl.tensor, real: tl.tensor) -> tl.tensor:
    bitmap, items, size = steering[:3], steering[3], steering[4]
    before = count_before(bitmap, size, b, tl.load(items + child, real, 0), real)
    return count_before(bitmap, size, b, tl.load(items + child + 1, real, 0), real) > before


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def _matches(steering: tl.tuple, b: tl.tensor, child: tl.tensor, real: tl.tensor) -> tl.tensor:
    distinct, of_node, fields, users, every_field = steering[:5]
    word = tl.arange(0, steering[6])[None, :]
    user = tl.load(users + b * steering[5] + word, word < steering[5], 0)
    row = distinct + tl.load(of_node + child, real, 0).to(tl.int64)[:, None] * steering[5]
    held = tl.load(row + word, real[:, None] & (user != 0), 0)
    met = tl.where((held & user) != 0, tl.load(fields + word, word < steering[5], 0), 0)
    return tl.reduce(met, 1, _either) == every_field


@triton.jit
def log_sum_exp(logits: tl.tensor, vocabulary: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    peak = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for first in range(0, vocabulary, CODES):
        at = first + tl.arange(0, CODES)
        part = tl.load(logits + at, at < vocabulary, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(part))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(part - higher))
        peak = higher
    return peak + tl.log(total)


@triton.jit(do_not_specialize=["widest", "size"])
def _children_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    nodes: tl.tensor,
    children: tl.tensor,
    codes: tl.tensor,
    steering: tl.tuple,
    lifts: tl.tuple,
    twin: tl.tuple,
    norms: tl.tensor,
    keys: tl.tensor,
    key_counts: tl.tensor,
    vocabulary: tl.tensor,
    widest: tl.tensor,
    size: tl.tensor,
    ADMITS: tl.constexpr,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    m, b = tl.program_id(0), tl.program_id(1).to(tl.int64)
    beam = b * tl.num_programs(0) + m
    node = tl.load(nodes + beam)
    if node >= 0:
        eldest, end = tl.load(children + node), tl.load(children + node + 1)
        logits += beam * vocabulary
        keys += b * size
        norm, score = log_sum_exp(logits, vocabulary, CODES), tl.load(scores + beam)
        if lifts is not None:
            tl.store(norms + beam, norm)
        for first in range(eldest, end, BLOCK):
            child = first + tl.arange(0, BLOCK)
            real = child < end
            code = tl.load(codes + child, real, 0)
            lifted = tl.load(logits + code, real, 0).to(tl.float32) - norm + score
            if lifts is not None:
                lift = lift_at(lifts, b, child, real)
                if twin is not None:
                    same = child_with(twin[1], twin[2], tl.where(real, tl.load(twin[0] + beam), -1), code)
                    lift = tl.maximum(lift, lift_at(twin[3:], b, same, same >= 0))
                lifted += lift
            keep = (real & ADMITS(steering, b, child, real)).to(tl.int32)
            base = tl.atomic_add(key_counts + b * APART, tl.sum(keep), sem="relaxed")
            key = pack(lifted, m * widest + child - eldest)
            tl.store(keys + base + tl.cumsum(keep) - 1, key, keep != 0)


@triton.jit(do_not_specialize=["count", "widest", "width"])
def _follow_kernel(
    chosen: tl.tensor,
    old_nodes: tl.tensor,
    children: tl.tensor,
    node_codes: tl.tensor,
    before: tl.tuple,
    scores: tl.tensor,
    nodes: tl.tensor,
    parents: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    widest: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(chosen + b * width + at, at < width, -1).to(tl.int32)
    alive = index >= 0
    parent = tl.where(alive, index // widest, 0)
    node = tl.load(children + tl.load(old_nodes + b * count + parent, alive, 0), alive, 0) + index % widest
    tl.store(nodes + b * width + at, tl.where(alive, node, -1), at < width)
    tl.store(parents + b * width + at, parent, at < width)
    code = tl.load(node_codes + node, alive, 0)
    tl.store(codes + b * width + at, code, at < width)
    if before is not None:
        restore_scores(before, scores + b * width + at, b * count + parent, code, alive)
