"""Builds the prefix tree of Semantic IDs."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from silvergrace.layers.trie import Trie


class BuiltTrie(NamedTuple):
    trie: Trie
    nodes: list[int]  # at each level
    leaf_sizes: Tensor  # the items of each distinct SID


def build_trie(sids: Tensor) -> BuiltTrie:
    """`sids` is [N, L], by row."""
    count, device = len(sids), sids.device
    rows = torch.arange(count, device=device)
    for level in sids.unbind(1)[::-1]:
        rows = rows[level[rows].argsort(stable=True)]

    opens = torch.zeros(count + 1, dtype=torch.bool, device=device)  # position N opens each level's spare node
    opens[0] = opens[count] = True
    starts, codes = [opens.nonzero()[:, 0]], [sids.new_zeros(2)]
    for level in sids.unbind(1):
        ordered = torch.nn.functional.pad(level[rows], [0, 1])
        opens[1:] |= ordered[1:] != ordered[:-1]
        starts.append(opens.nonzero()[:, 0])
        codes.append(ordered[starts[-1]])
    offsets = accumulate(len(level) for level in starts)
    eldest = [torch.searchsorted(below, above) + offset for (above, below), offset in zip(pairwise(starts), offsets)]

    trie = Trie(
        torch.cat(eldest).int(),
        torch.cat(starts).int(),
        torch.cat(codes).short(),
        rows.int(),
        rows.argsort().int(),
        [int(level.diff().max()) for level in eldest],
    )
    return BuiltTrie(trie, [len(level) - 1 for level in starts[1:]], starts[-1].diff())
