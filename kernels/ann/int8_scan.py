"""The filtered IVF search: choose lists by their eligible counts, and score only the eligible items in them."""

import torch
from torch import Tensor

from silvergrace.kernels.ann import int8_scan_numba
from silvergrace.kernels.ann.hot_scan import scan_hot
from silvergrace.kernels.ann.list_choice import Probes, choose_lists, new_progress
from silvergrace.kernels.ann.list_scan import arguments_of, count_unread, scan_tiles
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.eligibility.eligible import eligible_items
from silvergrace.kernels.quant.int8 import Boosts, Int8, dot_reference
from silvergrace.kernels.runtime.backend import use_numba, use_triton
from silvergrace.kernels.select.counting import count_between, count_bits, list_bits, most_bits
from silvergrace.kernels.select.top_k import Top, picked, top_k, top_keys


def int8_scan(
    items: Int8,
    queries: Int8,
    admission: Admission,
    probes: Probes,
    wanted: Tensor,
    k: int,
    boosts: Boosts | None = None,
    hot: Tensor | None = None,
) -> Top:
    """The rows of the best `wanted` [B] <= k eligible items in the lists probed.

    `hot` [planes, H] has distinct rows or -1 for each plane of `boosts`. Those are scored in whatever list they lie.
    """
    if not torch.jit.is_scripting():
        if use_numba():
            return int8_scan_numba.int8_scan(items, queries, admission, probes, wanted, k, boosts, hot)
        if use_triton():
            return _int8_scan_triton(items, queries, admission, probes, wanted, k, boosts, hot)
    bitmap = count_bits(eligible_items(admission))
    counts = count_between(bitmap, probes.starts[None, :-1], probes.starts[None, 1:])
    order = probes.nearness.sort(stable=True, dim=1, descending=True)[1]
    ordered = counts.gather(1, order)
    first = torch.arange(order.size(1), device=order.device) < probes.lists
    sizes, least = probes.starts.diff()[order], probes.items[:, None]
    near = (ordered * (first | (sizes.cumsum(1) - sizes < least))).sum(1, keepdim=True)
    least = torch.where(near * probes.scarce < least, least * probes.further, least)
    read = (first | (ordered.cumsum(1) - ordered < least)) & (least > 0)
    counts = counts.scatter(1, order, ordered * read)
    rows, lists = list_bits(bitmap, probes.starts[None, :-1], counts, most_bits(counts))
    absent = lists == counts.size(1)
    if boosts is not None and hot is not None:
        always = hot[boosts.planes].int()
        places = always.clamp(min=0)
        eligible = (bitmap.words.gather(1, places.long() >> 5) >> (places & 31)) & 1
        unread = counts.gather(1, torch.searchsorted(probes.starts, places, right=True) - 1) == 0
        rows = torch.cat([rows, places.long()], 1)
        absent = torch.cat([absent, (always < 0) | (eligible == 0) | ~unread | (least <= 0)], 1)
    scores = dot_reference(items, rows, queries, boosts).masked_fill(absent, -float("inf"))
    top = top_k(scores, wanted, k)
    return Top(top.scores, picked(rows, top, -1))


def _int8_scan_triton(
    items: Int8,
    queries: Int8,
    admission: Admission,
    probes: Probes,
    wanted: Tensor,
    k: int,
    boosts: Boosts | None,
    hot: Tensor | None,
) -> Top:
    """Reads in two rounds, first the lists that would be read even if all their items were eligible.

    Only a request that is then short of items has the eligible items of its other lists counted, and reads on.
    """
    batch, arguments = wanted.size(0), arguments_of(admission)
    progress = new_progress(probes.starts, items.codes.size(0), batch)
    keys = probes.starts.new_empty((batch, probes.capacity + (0 if hot is None else hot.size(1))), dtype=torch.int64)
    choose_lists(progress, probes, first=True)
    scan_tiles(progress, arguments, items, queries, keys, boosts, sparse=False)
    count_unread(progress, arguments, probes.items)
    choose_lists(progress, probes, first=False)
    scan_tiles(progress, arguments, items, queries, keys, boosts, sparse=True)
    if boosts is not None and hot is not None:
        scan_hot(progress, arguments, items, queries, keys, boosts, hot, probes.items)
    return top_keys(keys, progress.key_counts, wanted, k)
