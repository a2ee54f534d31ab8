"""Attention to a prompt's keys and values, from its own tokens or from beams.

A request has one set of them however wide its beam. Its queries, and the heads that share a key, are the rows of one
product. The prompt's fixed start has one set for all requests.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.kernels.runtime.backend import blocks, fits_shared_memory, launch, power_of_two, tl, triton, use_triton

LOG2_E = 1.4426950408889634
MAX_HEAD = 256  # for which some tiles fit every card
_PROGRAMS = 132  # that fill a large card


class Memory(NamedTuple):
    """One layer's keys and values of the prompts. A token has the keys of its groups of heads, and then the values."""

    pairs: Tensor  # [B, S, 2 groups, head], which may be the last heads of a contiguous tensor
    lengths: Tensor  # [B], at least 1
    start: Tensor | None  # [P, 2 groups, head], of the fixed start
    shared: Tensor  # [B]: how many tokens of the start come before each request's own


class Parts(NamedTuple):
    """Attention to each of some runs of the keys, to be merged."""

    mixed: Tensor  # [runs, B * M, H * head]
    norms: Tensor  # float32 [runs, B * M, H]: the base-2 log of each softmax's sum


class Tiles(NamedTuple):
    """How the Triton kernel divides its work."""

    rows: int
    keys: int
    stages: int


def prompt_attention(queries: Tensor, memory: Memory, scale: float, causal: bool, bias: Tensor | None) -> Tensor:
    """The attention [B * M, H * head] of `queries` [B, M, H, head], which may be the first heads of a larger tensor.

    If `causal`, query m sees none of its request's own tokens after the m-th. `bias` [H, 2R + 1] is added by the key's
    place less the query's, from -R to R, and does not go with a fixed start.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            return attend_in_parts(queries, memory, scale, causal, bias, False).mixed[0]
    batch, count, heads, head = queries.shape
    pairs, seen = whole_prompts(memory)
    pairs = pairs.repeat_interleave(2 * heads // pairs.size(1), 1)
    places = torch.arange(pairs.size(2), device=pairs.device) - (pairs.size(2) - memory.pairs.size(1))
    own, mask = torch.arange(count, device=pairs.device)[:, None], seen[:, None, None, :]
    if causal:
        mask = mask & (places <= own)
    if bias is not None:
        reach = bias.size(1) // 2
        ahead = (places - own).clamp(-reach, reach)
        mask = torch.where(mask, bias[:, ahead + reach].to(queries.dtype), -float("inf"))
    out = F.scaled_dot_product_attention(queries.transpose(1, 2), pairs[:, :heads], pairs[:, heads:], mask, scale=scale)
    return out.transpose(1, 2).reshape(batch * count, heads * head)


def whole_prompts(memory: Memory) -> tuple[Tensor, Tensor]:
    """For the references: the start's pairs and each request's [B, 2 groups, P + S, head], and which it sees."""
    pairs, start = memory.pairs, memory.start
    seen = torch.arange(pairs.size(1), device=pairs.device) < memory.lengths[:, None]
    if start is not None:
        pairs = torch.cat([start.expand(pairs.size(0), -1, -1, -1), pairs], 1)
        seen = torch.cat([torch.arange(start.size(0), device=pairs.device) < memory.shared[:, None], seen], 1)
    return pairs.transpose(1, 2), seen


def choose_tiles(rows: int, block: int, like: Tensor, causal: bool) -> Tiles:
    """The fastest tiles that fit the card, for `rows` queries to a key and heads in a `block`."""
    if like.dtype == torch.float32:  # whose products hold each operand twice, as a high and a low part
        return Tiles(64, 32, 1) if block <= 64 and rows > 16 else Tiles(16, 16, 1)
    most = 16 if rows <= 16 else 64 if rows <= 64 or block > 128 or causal else 128
    for tiles in (Tiles(most, 64, 3), Tiles(min(most, 64), 32, 2)):
        if fits_shared_memory(2 * block * (tiles.rows + 2 * tiles.keys * tiles.stages) + 2**15, like.device):
            return tiles
    return Tiles(16, 16, 1)


def attend_in_parts(
    queries: Tensor, memory: Memory, scale: float, causal: bool, bias: Tensor | None, split: bool
) -> Parts:
    """`prompt_attention` in Triton. With `split`, the keys are cut into as many runs as it takes to fill the card."""
    (batch, count, heads, head), (_, tokens, twice, _) = queries.shape, memory.pairs.shape
    groups, block = twice // 2, power_of_two(head, 16)
    rows = count * heads // groups
    tiles = choose_tiles(rows, block, queries, causal)
    runs = _PROGRAMS // (batch * groups * blocks(rows, tiles.rows)) if split else 1
    runs = 1 << (max(min(runs, tokens // (2 * tiles.keys), 8), 1).bit_length() - 1)
    mixed = queries.new_empty((runs, batch * count, heads * head))
    norms = queries.new_empty((runs, batch * count, heads), dtype=torch.float32)
    launch(_prompt_attention_kernel, batch * groups, blocks(rows, tiles.rows), runs)(
        queries, *memory, bias, mixed, norms if split else None, count, tokens, scale * LOG2_E,
        QUERY_STRIDE=_token_stride(queries), STRIDE=_token_stride(memory.pairs), HEADS=heads, GROUPS=groups, HEAD=head,
        BLOCK=block, ROWS=tiles.rows, KEYS=tiles.keys, CAUSAL=causal, REACH=0 if bias is None else bias.size(1) // 2,
        num_warps=8 if tiles.rows == 128 else 4, num_stages=tiles.stages,
    )  # fmt: skip
    return Parts(mixed, norms)


def _token_stride(heads: Tensor) -> int:
    """The elements from one token to the next. A dimension of size 1 may have any stride."""
    return heads.stride(1) if heads.size(1) > 1 else heads.stride(0)


@triton.jit
def _attend_to_keys(
    softmax: tl.tuple,
    query: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    REACH: tl.constexpr,
) -> tl.tuple:
    """Takes the keys from `first` to `end` into an online softmax. With `limits`, each row sees those below its own."""
    mixed, peak, total = softmax
    PRECISION: tl.constexpr = "tf32x3" if query.dtype == tl.float32 else "tf32"
    column = tl.arange(0, BLOCK)[None, :]
    for begin in range(first, end, KEYS):
        key = begin + tl.arange(0, KEYS)
        at, mask = pairs + key[:, None] * STRIDE + column, column < HEAD
        if limits is not None:  # or else the tiles are whole
            mask = mask & (key[:, None] < end)
        scores = tl.dot(query, tl.trans(tl.load(at, mask, 0)), input_precision=PRECISION)
        if bias is not None:
            ahead = tl.minimum(tl.maximum(key[None, :] - token, -REACH), REACH)
            scores += tl.load(bias + ahead) * (1.4426950408889634 / scale)
        if limits is not None:
            scores = tl.where(key[None, :] < limits, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        old, new = tl.exp2(peak - higher), tl.exp2(scores * scale - higher[:, None])
        total = total * old + tl.sum(new, 1)
        values = tl.load(at + VALUES, mask, 0)
        mixed = tl.dot(new.to(values.dtype), values, mixed * old[:, None], input_precision=PRECISION)
        peak = higher
    return mixed, peak, total


@triton.jit(do_not_specialize=["count", "tokens"])
def _prompt_attention_kernel(
    queries: tl.tensor,
    pairs: tl.tensor,
    lengths: tl.tensor,
    start: tl.tensor,
    shared: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    """Attends for some (query, head) pairs of one request and group, to one run of the keys."""
    SHARING: tl.constexpr = HEADS // GROUPS
    VALUES: tl.constexpr = GROUPS * HEAD
    b, group, run = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS, tl.program_id(2)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the longest of a causal pass start first
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = row // SHARING, group * SHARING + row % SHARING
    mask = (token < count) & (column < HEAD)
    query = tl.load(queries + (b * count + token) * QUERY_STRIDE + head * HEAD + column, mask, 0)
    if bias is not None:
        bias += head * (2 * REACH + 1) + REACH

    # The peak is finite, so that a run without keys gets a weight of 0 and no NaN.
    softmax = tl.zeros((ROWS, BLOCK), tl.float32), tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if start is not None:
        used = tl.where(run == 0, tl.load(shared + b).to(tl.int32), 0)
        softmax = _attend_to_keys(
            softmax, query, start + group * HEAD, 0, used, used, None, token, scale,
            2 * VALUES, VALUES, HEAD, BLOCK, KEYS, REACH,
        )  # fmt: skip
    length = tl.load(lengths + b).to(tl.int32)
    span = tl.cdiv(length, tl.num_programs(2) * KEYS) * KEYS
    first, end = run * span, tl.minimum(run * span + span, length)
    limits, by_all = end, end
    if CAUSAL:
        end = tl.minimum(end, (first_row + ROWS - 1) // SHARING + 1)
        limits, by_all = tl.minimum(end, token + 1), tl.minimum(end, first_row // SHARING + 1)
    by_all = tl.maximum(by_all // KEYS * KEYS, first)  # whole tiles that every row sees need no mask
    pairs += b * tokens * STRIDE + group * HEAD
    softmax = _attend_to_keys(
        softmax, query, pairs, first, by_all, None, bias, token, scale, STRIDE, VALUES, HEAD, BLOCK, KEYS, REACH
    )
    mixed, peak, total = _attend_to_keys(
        softmax, query, pairs, by_all, end, limits, bias, token, scale, STRIDE, VALUES, HEAD, BLOCK, KEYS, REACH
    )
    total = tl.maximum(total, 1e-30)
    at = ((run * (tl.num_programs(0) // GROUPS) + b) * count + token) * HEADS + head
    tl.store(out + at * HEAD + column, mixed * (1 / total)[:, None], mask)
    if norms is not None:
        tl.store(norms + at, (peak + tl.log2(total))[:, None], token < count)
