"""Attention from the beams to the encoder's states. The beams are the query dimension, so a request has one K and V."""

from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.kernels.quant.fp8 import narrowed, output_for
from silvergrace.kernels.runtime.backend import blocks, fits_shared_memory, launch, power_of_two, tl, triton, use_triton

_TAIL = 16  # the narrowest product


class Tiles(NamedTuple):
    """How the Triton kernel divides its work."""

    rows: int  # beams at a time
    held: int  # states that stay on the chip
    stages: int  # of the loops' pipelines
    tail: int = 0  # further states that stay there, if they are the last


def cross_attention(queries: Tensor, memory: Tensor, lengths: Tensor, heads: int, scale: float = 0.0) -> Tensor:
    """The attention of `queries` [B * M, E] to the first `lengths` [B] >= 1 rows of `memory` [B, S, 2E].

    A row of `memory` is the keys and then the values, each by head. `scale` is as for `rms_norm`.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            tiles = choose_tiles(queries, memory, heads)
            if tiles is not None:
                return _cross_attention_triton(queries.contiguous(), memory.contiguous(), lengths, heads, scale, tiles)
    batch, states, head = memory.size(0), memory.size(1), queries.size(1) // heads
    pairs = memory.view(batch, states, 2, heads, head).permute(2, 0, 3, 1, 4)
    seen = torch.arange(states, device=memory.device) < lengths[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(
        queries.view(batch, -1, heads, head).transpose(1, 2), pairs[0], pairs[1], seen[:, None, None, :]
    )
    return out.transpose(1, 2).reshape(queries.shape)


def choose_tiles(queries: Tensor, memory: Tensor, heads: int) -> Tiles | None:
    """The fastest tiles that fit the card. None for a head so wide that none do, which the reference then takes."""
    batch, states, _ = memory.shape
    block, exact = power_of_two(queries.size(1) // heads, 16), queries.dtype == torch.float32
    held = min(power_of_two(states, 16), 32 if exact or block > 128 else 128)
    rows = 16 if queries.size(0) // batch <= 16 else 64
    stages = 1 if exact else 3 if block <= 64 else 2  # a wide head's third stage would leave room for one program
    choices = [Tiles(rows, held, stages), Tiles(rows, held, 1), Tiles(16, 16, 1)]
    # A history has one state more than its items, which tend to be a power of two.
    if 2 * _TAIL <= (most := power_of_two(states) // 2) <= held and states <= most + _TAIL:
        choices.insert(0, choices[0]._replace(held=most, tail=_TAIL))
    for tiles in choices:
        if fits_shared_memory(block * _column_bytes(tiles, exact, states > tiles.held + tiles.tail), queries.device):
            return tiles
    return None


def _column_bytes(tiles: Tiles, exact: bool, more: bool) -> int:
    """The most shared memory that each column of a head takes, as read off the compiler. A test checks it.

    Keys and values take most of it. In float32 each is held twice, as a high and a low part.
    """
    held = tiles.held + tiles.tail
    if exact and more and triton.__version__.startswith("3.8."):  # it alone needs more for the states that stream past
        return 16 * held + max(8 * tiles.rows, 192)
    if exact:
        return 16 * held + 4 * max(tiles.rows, 32 * more)
    queries = 2 if tiles.stages == 1 else 2 * tiles.stages + (-1 if tiles.rows == 16 else 1)
    return 4 * held + queries * tiles.rows + 128 * max(tiles.stages - 1, 1) * more


def _cross_attention_triton(
    queries: Tensor, memory: Tensor, lengths: Tensor, heads: int, scale: float, tiles: Tiles
) -> Tensor:
    batch, states, _ = memory.shape
    beams, head = queries.size(0) // batch, queries.size(1) // heads
    block, (rows, held, stages, tail) = power_of_two(head, 16), tiles
    # A program keeps its keys and values for several blocks of beams, while that leaves programs enough for the card.
    span = rows * min(max(batch * heads * blocks(beams, rows) // (256 if block > 64 else 512), 1), 16)
    out, factor = output_for(queries, queries.shape, scale)
    launch(_attend_to_states_kernel, heads, blocks(beams, span), batch)(
        queries, memory, lengths, out, beams, states, span, head**-0.5 * 1.4426950408889634, factor,
        HEADS=heads, HEAD=head, BLOCK=block, ROWS=rows, HELD=held, TAIL=tail, MORE=states > held + tail,
        PRECISION="tf32x3" if queries.dtype == torch.float32 else "tf32", num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _load_states(
    columns: tl.tensor, inside: tl.tensor, state: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Some states' keys and values, and what hides those past the `length` when it is added to their scores."""
    row, mask = columns + state[:, None] * 2 * WIDTH, (state[:, None] < length) & inside
    return tl.load(row, mask, 0), tl.load(row + WIDTH, mask, 0), tl.where(state < length, 0, -float("inf"))[None, :]


@triton.jit(do_not_specialize=["beams", "states", "span"])
def _attend_to_states_kernel(
    queries: tl.tensor,
    memory: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    beams: tl.tensor,
    states: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HELD: tl.constexpr,
    TAIL: tl.constexpr,
    MORE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Attends with `HELD` and `TAIL` states kept on the chip. Any `MORE` stream past in an online softmax."""
    WIDTH: tl.constexpr = HEADS * HEAD
    b = tl.program_id(2).to(tl.int64)
    column = tl.program_id(0) * HEAD + tl.arange(0, BLOCK)[None, :]
    inside = tl.arange(0, BLOCK)[None, :] < HEAD
    length = tl.load(lengths + b).to(tl.int32)
    memory += b * states * 2 * WIDTH
    queries += b * beams * WIDTH
    out += b * beams * WIDTH

    keys, values, unseen = _load_states(memory + column, inside, tl.arange(0, HELD), length, WIDTH)
    if TAIL:
        last = _load_states(memory + column, inside, HELD + tl.arange(0, TAIL), length, WIDTH)
    start = tl.program_id(1) * span
    for first in range(start, tl.minimum(start + span, beams), ROWS):
        beam = first + tl.arange(0, ROWS)[:, None]
        query = tl.load(queries + beam * WIDTH + column, (beam < beams) & inside, 0)
        scores = tl.dot(query, tl.trans(keys), input_precision=PRECISION) * scale + unseen
        peak = tl.max(scores, 1)
        if TAIL:
            tail = tl.dot(query, tl.trans(last[0]), input_precision=PRECISION) * scale + last[2]
            peak = tl.maximum(peak, tl.max(tail, 1))
        weights = tl.exp2(scores - peak[:, None])
        total = tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, input_precision=PRECISION)
        if TAIL:
            tail = tl.exp2(tail - peak[:, None])
            total += tl.sum(tail, 1)
            mixed = tl.dot(tail.to(values.dtype), last[1], mixed, input_precision=PRECISION)
        if MORE:
            for later in range(HELD, length, 32):
                extra = later + tl.arange(0, 32)
                row = memory + extra[:, None] * 2 * WIDTH + column
                mask = (extra[:, None] < length) & inside
                more = tl.dot(query, tl.trans(tl.load(row, mask, 0)), input_precision=PRECISION) * scale
                more = tl.where(extra[None, :] < length, more, -float("inf"))
                higher = tl.maximum(peak, tl.max(more, 1))
                old, new = tl.exp2(peak - higher), tl.exp2(more - higher[:, None])
                total = total * old + tl.sum(new, 1)
                mixed *= old[:, None]
                mixed = tl.dot(new.to(values.dtype), tl.load(row + WIDTH, mask, 0), mixed, input_precision=PRECISION)
                peak = higher
        tl.store(out + beam * WIDTH + column, narrowed(mixed * (1 / total)[:, None], factor), (beam < beams) & inside)
