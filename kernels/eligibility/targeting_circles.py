"""Settles the circles that a request is near to. Posting lists of cells have found them, as for any set test."""

import torch
from torch import Tensor

from silvergrace.kernels.eligibility import targeting_numba
from silvergrace.kernels.runtime.backend import blocks, launch, tl, triton, use_numba, use_triton
from silvergrace.kernels.select.bitmap import bit_values

_BLOCK = 128


def settle_circles(facts: Tensor, first: int, numbers: Tensor, circles: Tensor) -> None:
    """Clears each bit of fact `first + c` whose request's point is not in circle c. Only set bits are tested.

    numbers  float64 [B, any]
    circles  int32 [5, circles]: a centre's x, y and z, a radius, and where in `numbers` the point's x, y and z begin
    """
    count, width = circles.size(1), numbers.size(1)
    if count == 0:
        return
    if not torch.jit.is_scripting():
        if use_numba():
            targeting_numba.settle_circles(facts, first, numbers, circles)
            return
        if use_triton():
            launch(_settle_circles_kernel, blocks(count, _BLOCK), blocks(numbers.size(0), 32))(
                facts, numbers.contiguous(), circles, facts.size(1), first, count, numbers.size(0), width,
                BLOCK=_BLOCK, num_warps=1,
            )  # fmt: skip
            return
    values, busy = bit_values(facts.device), facts[:, first : first + count].nonzero()
    near = ((facts[busy[:, 0], first + busy[:, 1]][:, None] & values) != 0).nonzero()
    group, circle, bit = busy[:, 0][near[:, 0]], busy[:, 1][near[:, 0]], near[:, 1]
    chosen = circles[:, circle].long()
    places = (chosen[4] + torch.arange(3, device=facts.device)[:, None]).clamp(max=width - 1)
    gaps = numbers[group * 32 + bit, places].long() - chosen[:3]
    outside = ((gaps * gaps).sum(0) >= chosen[3] * chosen[3]) | (chosen[4] + 3 > width)
    facts.view(-1).index_add_(0, group * facts.size(1) + first + circle, -values[bit] * outside)


@triton.jit(do_not_specialize=["fact_total", "first", "count", "requests", "width"])
def _settle_circles_kernel(
    facts: tl.tensor,
    numbers: tl.tensor,
    circles: tl.tensor,
    fact_total: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    requests: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.program_id(1)
    tests = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = facts + group.to(tl.int64) * fact_total + first + tests
    maybe = tl.load(words, tests < count, other=0)
    busy = maybe != 0
    if tl.max(busy.to(tl.int32)) > 0:
        stride = tl.cast(count, tl.int64)
        x = tl.load(circles + tests, busy, other=0)
        y = tl.load(circles + stride + tests, busy, other=0)
        z = tl.load(circles + 2 * stride + tests, busy, other=0)
        radius = tl.load(circles + 3 * stride + tests, busy, other=0).to(tl.int64)
        place = tl.load(circles + 4 * stride + tests, busy, other=0)
        verdicts = maybe * 0
        for bit in range(tl.minimum(requests - group * 32, 32)):
            asked = (((maybe >> bit) & 1) != 0) & (place + 3 <= width)
            if tl.max(asked.to(tl.int32)) > 0:
                point = numbers + (group * 32 + bit) * width + place
                dx = (tl.load(point, asked, other=0.0).to(tl.int32) - x).to(tl.int64)
                dy = (tl.load(point + 1, asked, other=0.0).to(tl.int32) - y).to(tl.int64)
                dz = (tl.load(point + 2, asked, other=0.0).to(tl.int32) - z).to(tl.int64)
                verdicts |= (asked & (dx * dx + dy * dy + dz * dz < radius * radius)).to(tl.int32) << bit
        tl.store(words, verdicts, busy)
