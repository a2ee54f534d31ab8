"""The decoder's forward pass over whole SIDs: for training, and as the plain statement of what a beam search scores."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from silvergrace.layers.generative.decoder import NORM_EPSILON, Decoder


def sequence_log_probs(decoder: Decoder, states: Tensor, lengths: Tensor, last: Tensor, sids: Tensor) -> Tensor:
    """The log-probability [B, M] of each of sids [B, M, L], with every softmax over its level's whole vocabulary.

    `lengths` [B] counts the valid states [B, T + 1, E], so it is one more than the history's length. last is [B, E].
    """
    levels = zip(request_logits(decoder, states, lengths, last, sids), sids.split(1, 2))
    return torch.cat([logits.float().log_softmax(2).gather(2, codes) for logits, codes in levels], 2).sum(2)


def request_logits(decoder: Decoder, states: Tensor, lengths: Tensor, last: Tensor, sids: Tensor) -> list[Tensor]:
    """Each level's logits for SIDs that all follow their request's whole history."""
    count = sids.size(1)
    return forced_logits(decoder, states, lengths[:, None].expand(-1, count), last[:, None].expand(-1, count, -1), sids)


def forced_logits(decoder: Decoder, states: Tensor, visible: Tensor, last: Tensor, sids: Tensor) -> list[Tensor]:
    """Each level's logits [B, M, V]. Each SID has its own count of `visible` states [B, M] and last [B, M, E]."""
    allowed = _allowed(states, visible, len(decoder.codes))
    return _logits(decoder, states, last, sids, lambda q, kv: _attend_to_states(q, kv, allowed, decoder.heads))


def window_logits(decoder: Decoder, states: Tensor, places: Tensor, real: Tensor, sids: Tensor) -> list[Tensor]:
    """Each level's logits [R, V] for sids [R, L] that follow the `places` [R] among the flattened states [B, S, E].

    Those that are `real` have different places. Most places of short histories are padding, so only cross-attention
    runs over them all.
    """
    (batch, count, _), levels = states.shape, len(decoder.codes)
    visible = torch.arange(1, count + 1, device=states.device).expand(batch, -1)
    allowed = _allowed(states, visible, levels)
    windows = places // count * levels + torch.arange(levels, device=places.device)[:, None]
    rows = (windows * count + places % count).flatten()  # of each level's predictions, in [B, L, S]

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        flat = (queries * real[:, None]).flatten(0, 2)
        spread = flat.new_zeros(batch * levels * count, flat.size(1)).index_add_(0, rows, flat)
        mixed = _attend_to_states(spread.view(batch, levels, count, -1), kv, allowed, decoder.heads)
        return mixed.flatten(0, 2).index_select(0, rows).view_as(queries)

    last = states.flatten(0, 1).index_select(0, places)
    return [logits[0] for logits in _logits(decoder, states, last[None], sids[None], attend)]


def _allowed(states: Tensor, visible: Tensor, levels: int) -> Tensor:
    return torch.arange(states.size(1), device=states.device) < visible.repeat(1, levels)[:, None, :, None]


def _logits(
    decoder: Decoder, states: Tensor, last: Tensor, sids: Tensor, attend: Callable[[Tensor, Tensor], Tensor]
) -> list[Tensor]:
    """The forward pass, whose cross-attention is `attend` of the queries and the states' keys and values."""
    firsts = [0, *accumulate(decoder.codes)]
    inputs = [decoder.tokens(sids[:, :, level] + firsts[level]) for level in range(len(decoder.codes) - 1)]
    x = torch.stack([decoder.start(last), *inputs], 1)  # [B, L, M, width]
    for block in decoder.blocks:
        x = x + block.self_out(_attend_to_prefix(block.self_qkv(_norm(x)), decoder.heads))
        x = x + block.cross_out(attend(block.cross_q(_norm(x)), block.cross_kv(states)))
        x = x + block.down(F.relu(block.up(_norm(x))))

    weights, biases = decoder.logits.weight.split(decoder.codes), decoder.logits.bias.split(decoder.codes)
    return [F.linear(*level) for level in zip(_norm(x).unbind(1), weights, biases)]


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, [x.size(-1)], eps=NORM_EPSILON)


def _attend_to_prefix(qkv: Tensor, heads: int) -> Tensor:
    """Self-attention, [B, L, M, 3 x width] -> [B, L, M, width]. Plain products beat a kernel at these lengths."""
    q, k, v = (part.unbind(1) for part in qkv.unflatten(3, [3, heads, -1]).unbind(3))
    outputs = [v[0]]
    for level in range(1, len(q)):
        scores = torch.stack([(q[level] * key).sum(3, keepdim=True) for key in k[: level + 1]])
        weights = (scores * q[level].size(3) ** -0.5).softmax(0).unbind(0)
        mixed = weights[0] * v[0]
        for weight, value in zip(weights[1:], v[1:]):
            mixed = torch.addcmul(mixed, weight, value)
        outputs.append(mixed)
    return torch.stack(outputs, 1).flatten(3)


def _attend_to_states(queries: Tensor, kv: Tensor, allowed: Tensor, heads: int) -> Tensor:
    """Cross-attention of queries [B, L, M, width] to kv [B, T + 1, 2 x width], where allowed [B, 1, L x M, T + 1]."""
    q = queries.flatten(1, 2).unflatten(2, [heads, -1]).transpose(1, 2)
    k, v = kv.unflatten(2, [2, heads, -1]).permute(2, 0, 3, 1, 4).unbind(0)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed).transpose(1, 2).reshape(queries.shape)
