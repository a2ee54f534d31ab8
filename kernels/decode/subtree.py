"""Lists every eligible node under the beams, level by level, so that parallel verification scores all at once."""

import torch
from torch import Tensor

from silvergrace.kernels.decode.beam_step import log_sum_exp
from silvergrace.kernels.decode.beams import Beams, Nodes
from silvergrace.kernels.decode.lifts import lift_at
from silvergrace.kernels.quant.int8 import Boosts, boost_arguments, boosts_at
from silvergrace.kernels.runtime.backend import launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.select.counting import Counted, count_before, count_between, list_bits

_KINDS = (torch.int32, torch.int64, torch.int64)  # of the nodes, parents and codes


def count_under(nodes: Tensor, trie: Nodes, bitmap: Counted) -> Tensor:
    """The running count of the eligible items under `nodes` [B, M], as int32."""
    if not torch.jit.is_scripting():
        if use_triton():
            through, block = torch.empty_like(nodes), power_of_two(nodes.size(1), 32)
            launch(_count_under_kernel, len(nodes))(
                nodes, trie.items, tuple(bitmap), through, bitmap.words.size(1), nodes.size(1),
                BLOCK=block, num_warps=min(block // 32, 32),
            )  # fmt: skip
            return through
    return count_between(bitmap, trie.items[nodes.clamp(min=0)], trie.items[nodes + 1]).cumsum(1, dtype=torch.int32)


def subtree(nodes: Tensor, through: Tensor, trie: Nodes, bitmap: Counted, sizes: list[int], items: int) -> list[Beams]:
    """The nodes above the first `items` eligible items under `nodes` [B, M], for each level below those.

    `through` is from `count_under`, and a level has `sizes` places, which must be enough. The nodes are in the order
    of their parents and then of their codes. They have no scores yet.
    """
    batch = nodes.size(0)
    if not torch.jit.is_scripting():
        if use_triton():
            found = [[nodes.new_empty((batch, size), dtype=kind) for size in sizes] for kind in _KINDS]
            block = power_of_two(items, 32)
            launch(_descend_kernel, batch)(
                nodes, through, *map(tuple, [trie, bitmap, *found, sizes]), bitmap.words.size(1), nodes.size(1),
                items, DEPTHS=len(sizes), BLOCK=block, num_warps=min(block // 32, 32),
            )  # fmt: skip
            return [Beams(fields[0], *fields) for fields in zip(*found)]
    counts = through.diff(prepend=through.new_zeros([batch, 1]))
    positions, parents = list_bits(bitmap, trie.items[nodes.clamp(min=0)], counts, items)
    real = parents < nodes.size(1)
    held = nodes.gather(1, parents.masked_fill(~real, 0)).clamp(min=0)
    levels: list[Beams] = []
    for size in sizes:
        held, end = trie.children[held], trie.children[held + 1]
        while bool((end - held > 1).any()):
            middle = (held + end) >> 1
            within = trie.items[middle] <= positions
            held, end = torch.where(within, middle, held), torch.where(within, end, middle)
        first = real & (held.diff(prepend=held.new_zeros([batch, 1])) != 0)
        slots = first.cumsum(1) - 1
        places, blank = slots.masked_fill(~first, size), slots.new_zeros([batch, size + 1])
        fields = [blank.scatter(1, places, field.long())[:, :size] for field in [held + 1, parents, trie.codes[held]]]
        levels.append(Beams(fields[0], fields[0].int() - 1, fields[1], fields[2]))
        parents = slots
    return levels


def score_children(logits: Tensor, scores: Tensor, children: Beams, lifts: Boosts | None) -> tuple[Beams, Tensor]:
    """`children` with their scores, from their parents' `logits` [B, M, V] and `scores` [B, at least M].

    Also returns those scores with any `lifts` added.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            (batch, parents, vocabulary), summed = logits.shape, torch.empty_like(children.nodes, dtype=torch.float32)
            lifted = None if lifts is None else torch.empty_like(summed)
            launch(_score_children_kernel, summed.size(1), batch)(
                logits.contiguous(), scores, *children[1:], lifts and boost_arguments(lifts), summed, lifted, parents,
                scores.stride(0), vocabulary, CODES=min(power_of_two(vocabulary, 32), 1024), num_warps=1,
            )  # fmt: skip
            return children._replace(scores=summed), summed if lifted is None else lifted
    log_probs = logits.float().log_softmax(2).flatten(1).gather(1, children.parents * logits.size(2) + children.codes)
    summed = (log_probs + scores.gather(1, children.parents)).masked_fill(children.nodes < 0, -float("inf"))
    scored = Beams(summed, children.nodes, children.parents, children.codes)
    return scored, summed if lifts is None else summed + boosts_at(lifts, children.nodes)


@triton.jit(do_not_specialize=["beams"])
def _count_under_kernel(
    nodes: tl.tensor,
    starts: tl.tensor,
    bitmap: tl.tuple,
    through: tl.tensor,
    words: tl.tensor,
    beams: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    node = tl.load(nodes + b * beams + at, at < beams, -1)
    count = count_before(bitmap, words, b, tl.load(starts + node + 1, node >= 0, 0), node >= 0)
    count -= count_before(bitmap, words, b, tl.load(starts + node, node >= 0, 0), node >= 0)
    tl.store(through + b * beams + at, tl.cumsum(count), at < beams)


@triton.jit(do_not_specialize=["beams", "items"])
def _descend_kernel(
    beam_nodes: tl.tensor,
    through: tl.tensor,
    trie: tl.tuple,
    bitmap: tl.tuple,
    nodes: tl.tuple,
    parents: tl.tuple,
    codes: tl.tuple,
    sizes: tl.tuple,
    words: tl.tensor,
    beams: tl.tensor,
    items: tl.tensor,
    DEPTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Follows one eligible item down in each thread, from its rank alone. A node's first item writes it."""
    b, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    children, starts, node_codes = trie
    through += b * beams
    real = at < tl.minimum(tl.load(through + beams - 1), items)
    parent, end = tl.zeros((BLOCK,), tl.int32), tl.where(real, beams, 1)
    while tl.max(end - parent) > 1:
        middle, open = (parent + end) >> 1, end - parent > 1
        within = tl.load(through + middle - 1, open, 0) <= at
        parent, end = tl.where(within, middle, parent), tl.where(within, end, middle)
    node = tl.load(beam_nodes + b * beams + parent, real, 0)
    before = count_before(bitmap, words, b, tl.load(starts + node, real, 0), real)
    rank = before + at - tl.load(through + parent - 1, real & (parent > 0), 0)
    for depth in tl.static_range(DEPTHS):
        node, end = tl.load(children + node, real, 0), tl.load(children + node + 1, real, 1)
        while tl.max(end - node) > 1:
            middle, open = (node + end) >> 1, end - node > 1
            count = count_before(bitmap, words, b, tl.load(starts + middle, open, 0), open)
            within = count <= rank
            node, end = tl.where(within, middle, node), tl.where(within, end, middle)
            before = tl.where(open & within, count, before)
        first = real & (before == rank)
        slot, row = tl.cumsum(first.to(tl.int32)) - 1, b * sizes[depth]
        spare = (at > tl.max(slot)) & (at < sizes[depth])
        tl.store(nodes[depth] + row + slot, node, first)
        tl.store(parents[depth] + row + slot, parent, first)
        tl.store(codes[depth] + row + slot, tl.load(node_codes + node, first, 0), first)
        tl.store(nodes[depth] + row + at, -1, spare)
        tl.store(parents[depth] + row + at, 0, spare)
        tl.store(codes[depth] + row + at, 0, spare)
        parent = slot


@triton.jit(do_not_specialize=["parent_count", "stride"])
def _score_children_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    nodes: tl.tensor,
    parents: tl.tensor,
    codes: tl.tensor,
    lifts: tl.tuple,
    summed: tl.tensor,
    lifted: tl.tensor,
    parent_count: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    CODES: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    child = b * tl.num_programs(0) + tl.program_id(0)
    score = tl.full((), -float("inf"), tl.float32)
    node = tl.load(nodes + child)
    if node >= 0:
        parent = tl.load(parents + child)
        logits += (b * parent_count + parent) * vocabulary
        score = tl.load(logits + tl.load(codes + child)).to(tl.float32) - log_sum_exp(logits, vocabulary, CODES)
        score += tl.load(scores + b * stride + parent)
    tl.store(summed + child, score)
    if lifts is not None:
        tl.store(lifted + child, score + lift_at(lifts, b, node, node >= 0))
