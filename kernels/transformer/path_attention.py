"""Self-attention of each beam: to its own few tokens and to its request's prompt, merged by their log-sum-exp.

A token's queries, keys and values stay in the tensor of the step that made them. A beam holds the numbers of its rows,
so reordering the beams copies nothing.
"""

import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import INTERPRETED, blocks, launch, power_of_two, tl, triton, use_triton
from silvergrace.kernels.transformer.prompt_attention import LOG2_E, Memory, attend_in_parts, whole_prompts


def path_attention(
    steps: list[Tensor], paths: Tensor, heads: int, memory: Memory | None, scale: float, bias: Tensor | None
) -> Tensor:
    """The attention [B * M, H * head] of the last step's tokens.

    Each of the t `steps` is [B, its beams, H + 2 groups, head]: queries, keys and values. `paths` [B, M, t] gives each
    beam's row in each, counted over the batch. `bias` [H, t or more] is added by how many steps back a key lies.
    """
    if not torch.jit.is_scripting():
        if use_triton():
            return _path_attention_triton(steps, paths.contiguous(), heads, memory, scale, bias)
    batch, count, all_heads, head = steps[-1].shape
    groups, length = (all_heads - heads) // 2, len(steps)
    query = steps[-1][:, :, :heads].float().unflatten(2, [groups, -1]).transpose(1, 2) * scale  # [B, groups, M, any, .]
    own = torch.stack([step[:, :, heads:].flatten(0, 1)[paths[:, :, at]] for at, step in enumerate(steps)], 3)
    own = own.float().transpose(1, 2)  # [B, 2 groups, M, t, head]
    scores = torch.stack([(query * key[:, :, :, None]).sum(4) for key in own[:, :groups].unbind(3)], 4)
    if bias is not None:
        scores = scores + bias[:, :length].flip(1).view(groups, 1, -1, length)
    if memory is None:
        weights, out = scores.softmax(4), torch.zeros_like(query)
    else:
        pairs, seen = whole_prompts(memory)
        earlier = query.flatten(2, 3) @ pairs[:, :groups].float().transpose(2, 3)
        earlier = earlier.masked_fill(~seen[:, None, None, :], -float("inf")).unflatten(2, [count, -1])
        weights = torch.cat([scores, earlier], 4).softmax(4)
        out = (weights[..., length:].flatten(2, 3) @ pairs[:, groups:].float()).unflatten(2, [count, -1])
    for at in range(length):
        out = out + weights[..., at, None] * own[:, groups:, :, at, None]
    return out.transpose(1, 2).reshape(batch * count, heads * head).to(steps[-1].dtype)


def _path_attention_triton(
    steps: list[Tensor], paths: Tensor, heads: int, memory: Memory | None, scale: float, bias: Tensor | None
) -> Tensor:
    batch, count, all_heads, head = steps[-1].shape
    mixed = norms = None
    if memory is not None:
        mixed, norms = attend_in_parts(steps[-1][:, :, :heads], memory, scale, False, None, True)
    out, block, pairs = steps[-1].new_empty((batch * count, heads * head)), power_of_two(head), batch * count * heads
    together = max((16384 if INTERPRETED else 1024) // block, 1)
    launch(_path_attention_kernel, blocks(pairs, together))(
        tuple(steps), paths, mixed, norms, bias, out, pairs, scale * LOG2_E,
        LENGTH=len(steps), RUNS=0 if mixed is None else len(mixed), REACH=0 if bias is None else bias.size(1),
        HEADS=heads, GROUPS=(all_heads - heads) // 2, HEAD=head, BLOCK=block, PAIRS=together,
    )  # fmt: skip
    return out


@triton.jit
def _merged(softmax: tl.tuple, score: tl.tensor, value: tl.tensor) -> tl.tuple:
    mixed, peak, total = softmax
    higher = tl.maximum(peak, score)
    old, new = tl.exp2(peak - higher), tl.exp2(score - higher)
    return mixed * old + value.to(tl.float32) * new, higher, total * old + new


@triton.jit(do_not_specialize=["pairs"])
def _path_attention_kernel(
    steps: tl.tuple,
    paths: tl.tensor,
    parts: tl.tensor,
    norms: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    scale: tl.tensor,
    LENGTH: tl.constexpr,
    RUNS: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Attends for some (beam, head) pairs. A part of the prompt counts as one more key, whose score is its norm."""
    STRIDE: tl.constexpr = (HEADS + 2 * GROUPS) * HEAD
    pair, column = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[:, None], tl.arange(0, BLOCK)[None, :]
    beam, head, real = (pair // HEADS).to(tl.int64), pair % HEADS, pair < pairs
    mask = real & (column < HEAD)
    query = tl.load(steps[LENGTH - 1] + beam * STRIDE + head * HEAD + column, mask, 0).to(tl.float32) * scale
    nothing = tl.zeros((PAIRS, 1), tl.float32)
    softmax = tl.zeros((PAIRS, BLOCK), tl.float32), nothing - 1e30, nothing
    for position in tl.static_range(LENGTH):
        row = tl.load(paths + beam * LENGTH + position, real, 0)
        key = steps[position] + row * STRIDE + (HEADS + head // (HEADS // GROUPS)) * HEAD + column
        score = tl.sum(query * tl.load(key, mask, 0).to(tl.float32), 1)[:, None]
        if bias is not None:
            score += tl.load(bias + head * REACH + (LENGTH - 1 - position)) * 1.4426950408889634
        softmax = _merged(softmax, score, tl.load(key + GROUPS * HEAD, mask, 0))
    for run in tl.static_range(RUNS):
        at = (run * pairs + pair).to(tl.int64)
        softmax = _merged(softmax, tl.load(norms + at, real, 0), tl.load(parts + at * HEAD + column, mask, 0))
    tl.store(out + pair.to(tl.int64) * HEAD + column, softmax[0] * (1 / softmax[2]), mask)
