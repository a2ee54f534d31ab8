"""Decides one level of AND gates. A literal is a fact's index times 2, plus 1 if it is negated."""

import torch
from torch import Tensor

from silvergrace.kernels.eligibility import targeting_numba
from silvergrace.kernels.eligibility.gate_layout import FAN_IN, TRUE
from silvergrace.kernels.runtime.backend import blocks, exporting, launch, tl, triton, use_numba, use_triton

_BLOCK = 256


def read_literals(facts: Tensor, literals: Tensor) -> Tensor:
    """The words [..., literals] of the int32 `literals`, from `facts` [..., facts]."""
    return facts.index_select(-1, literals >> 1) ^ -(literals & 1)


def mark_gates(facts: Tensor, requests: int, first: int, count: int, starts: Tensor, literals: Tensor) -> None:
    """Sets fact `first + g` to the AND of gate g's literals, all of which are decided already.

    The `count` gates are sorted by falling fan-in, so those with an input j are a prefix of them, and those inputs are
    `literals[starts[j]:starts[j + 1]]`. `starts` is int64 [FAN_IN + 1].
    """
    if not torch.jit.is_scripting():
        if use_numba():
            targeting_numba.mark_gates(facts, first, count, starts, literals)
            return
        if use_triton():
            launch(_mark_gates_kernel, blocks(count, _BLOCK), blocks(requests, 32))(
                facts, starts, literals, facts.size(1), first, count, FAN_IN=FAN_IN, BLOCK=_BLOCK
            )
            return
        if exporting():
            verdicts = torch.full_like(facts[:, :count], -1)
            for place in range(FAN_IN):
                inputs = starts[place] + torch.arange(count, device=facts.device)
                fed = inputs < starts[place + 1]
                verdicts &= read_literals(facts, literals[inputs * fed].masked_fill(~fed, TRUE))
            facts[:, first : first + count] = verdicts
            return
    edges: list[int] = starts.tolist()
    facts[:, first : first + count] = -1
    for row in facts.unbind(0):
        for start, stop in zip(edges, edges[1:]):  # noqa: RUF007 (TorchScript has no itertools)
            if stop > start:
                row[first : first + stop - start].bitwise_and_(read_literals(row, literals[start:stop]))


@triton.jit
def load_literals(facts: tl.tensor, literals: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The words of the literals that `literals` points to; true where not `inside`."""
    # Literals stream by once. The cache is for the facts, which are read at random.
    literal = tl.load(literals, inside, other=1, eviction_policy="evict_first")
    return tl.load(facts + (literal >> 1), inside, other=0) ^ -(literal & 1)


@triton.jit(do_not_specialize=["fact_total", "first", "count"], do_not_specialize_on_alignment=["starts"])
def _mark_gates_kernel(
    facts: tl.tensor,
    starts: tl.tensor,
    literals: tl.tensor,
    fact_total: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    FAN_IN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    facts += tl.program_id(1).to(tl.int64) * fact_total
    gates = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    verdicts = tl.full([BLOCK], -1, tl.int32)
    for place in tl.static_range(FAN_IN):
        start = tl.load(starts + place)
        fed = (tl.load(starts + place + 1) - start).to(tl.int32)
        verdicts &= load_literals(facts, literals + start + gates, gates < fed)
    tl.store(facts + first + gates, verdicts, gates < count)
