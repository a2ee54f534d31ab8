"""Lifts: boosts of a trie's nodes, which a step adds to choose and order its children, and leaves out of their scores.

They are passed as a `Boosts` whose rows are nodes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.decode.beams import Nodes
from silvergrace.kernels.quant.int8 import Boosts, boost_arguments
from silvergrace.kernels.runtime.backend import tl, triton


class Twin(NamedTuple):
    """A second trie that the same beams are in. A prefix that both hold has the greater of its two lifts."""

    trie: Nodes
    nodes: Tensor  # int32 [B, M], or -1
    lifts: Boosts


class Lifting(NamedTuple):
    """What the Triton kernels of one step are given. Without lifts all are None, and no load is compiled for them."""

    lifts: tuple[object, ...] | None = None
    twin: tuple[object, ...] | None = None
    norms: Tensor | None = None  # [B, M]: each beam's log-sum-exp, kept for `restore_scores`


def lifts_by_code(trie: Nodes, nodes: Tensor, lifts: Boosts, codes: int) -> Tensor:
    """The lift [B, M, codes] of the child by each code of the `nodes` [B, M], or -inf where there is none."""
    parents = nodes.clamp(min=0).long()
    children = trie.children[parents][:, :, None] + torch.arange(codes, device=nodes.device)
    absent = (children >= trie.children[parents + 1][:, :, None]) | (nodes < 0)[:, :, None]
    children = children.masked_fill(absent, 0)
    by_code = lifts.table.new_full([nodes.size(0), nodes.size(1), codes + 1], -float("inf"))  # the last for the absent
    places = trie.codes[children].long().masked_fill(absent, codes)
    return by_code.scatter(2, places, lifts.table[lifts.planes[:, None, None], children])[:, :, :codes]


def lifting_of(scores: Tensor, lifts: Boosts | None, twin: Twin | None = None) -> Lifting:
    if lifts is None:
        return Lifting()
    other = twin and (twin.nodes, twin.trie.children, twin.trie.codes, *boost_arguments(twin.lifts))
    return Lifting(boost_arguments(lifts), other, torch.empty_like(scores))


@triton.jit
def child_with(children: tl.tensor, codes: tl.tensor, node: tl.tensor, code: tl.tensor) -> tl.tensor:
    """The child with this code of each node, or -1 if it has none or is itself -1."""
    low, end = tl.load(children + node, node >= 0, 0), tl.load(children + node + 1, node >= 0, 0)
    high = end
    while tl.max(high - low) > 0:
        middle, open = (low + high) >> 1, low < high
        below = tl.load(codes + middle, open, 0) < code
        low, high = tl.where(open & below, middle + 1, low), tl.where(open & ~below, middle, high)
    return tl.where((low < end) & (tl.load(codes + low, low < end, 0) == code), low, -1)


@triton.jit
def lift_at(lifts: tl.tuple, b: tl.tensor, node: tl.tensor, real: tl.tensor) -> tl.tensor:
    table, planes, stride = lifts
    return tl.load(table + tl.load(planes + b).to(tl.int64) * stride + node, real, -float("inf"))


@triton.jit
def restore_scores(before: tl.tuple, scores: tl.tensor, beam: tl.tensor, code: tl.tensor, alive: tl.tensor) -> None:
    """Writes the chosen children's plain `scores`. Subtracting a large lift instead would cost them their precision."""
    logits, norms, beam_scores, vocabulary = before
    logit = tl.load(logits + beam * vocabulary + code, alive, 0).to(tl.float32)
    tl.store(scores, logit - tl.load(norms + beam, alive, 0) + tl.load(beam_scores + beam, alive, 0), alive)
