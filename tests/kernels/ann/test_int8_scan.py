import itertools

import pytest
import torch

from silvergrace.kernels.ann.int8_scan import int8_scan
from silvergrace.kernels.ann.list_choice import Probes
from tests.bitmaps import admission_of, best_of, int8_scores, random_boosts, random_flags, random_int8


def lists_for(items, counts, least):
    return max(least, 1 + sum(total < items for total in itertools.accumulate(counts)))


def check(device, batch, sizes, width, probes, least, k, excluded=3, boosted=False):
    starts = torch.tensor([0, *sizes]).cumsum(0).tolist()
    items, queries = random_int8(starts[-1], width, device), random_int8(batch, width, device)
    flags, nearness = random_flags(batch, starts[-1]), torch.randint(-9, 9, (batch, len(sizes))).float()
    wants = torch.tensor([0 if b == 4 else least for b in range(batch)], dtype=torch.int32, device=device)
    plan = Probes(nearness.to(device), torch.tensor(starts, device=device).int(), probes, wants, starts[-1], 4, 3)
    exclude = torch.randint(-1, starts[-1], (batch, excluded)).sort(descending=True)[0]
    admission = admission_of(flags, device)._replace(exclude=exclude.int().to(device))
    boosts, added = random_boosts(batch, starts[-1], device) if boosted else (None, 0)
    hot = torch.stack([torch.randperm(starts[-1] + 1)[: min(starts[-1] // 2, 2048)] - 1 for _ in range(2)])
    top = int8_scan(items, queries, admission, plan, wants.clamp(max=k), k, boosts, hot.to(device) if boosted else None)
    flags = torch.nn.functional.pad(flags, [0, 1]).scatter(1, exclude % (starts[-1] + 1), False)

    scores = int8_scores(items, queries) + added
    for b, want in enumerate(wants.tolist()):
        order = best_of(nearness[b], range(len(sizes)), len(sizes))
        held = [(flags[b, starts[near] : starts[near + 1]].nonzero()[:, 0] + starts[near]).tolist() for near in order]
        sure = lists_for(want, [sizes[near] for near in order], probes)
        goal = 3 * want if 4 * sum(map(len, held[:sure])) < want else want
        read = [row for rows in held[: lists_for(goal, map(len, held), probes)] for row in rows]
        if boosted:
            read = {*read, *(row for row in hot[b % 2].tolist() if flags[b, row])}
        expected = best_of(scores[b], sorted(read), min(want, k))
        assert top.indices[b].tolist() == expected + [-1] * (k - len(expected))
        # A GPU fuses the last product with the sum, and so rounds once where the reference rounds twice.
        rounding = {"rel": 1e-6 * boosted, "abs": 0}
        assert top.scores[b, : len(expected)].tolist() == pytest.approx(scores[b, expected].tolist(), **rounding)


@pytest.mark.parametrize(
    ("sizes", "width", "probes", "least", "k"),
    [
        ([1], 1, 1, 5, 5),
        ([31, 1, 33, 32, 7], 48, 2, 9, 9),
        ([1023, 1025, 3], 16, 3, 20, 20),
        ([9] * 33, 20, 1, 60, 10),
        ([60] * 30, 16, 1, 8, 8),
        ([40] * 5, 272, 1, 300, 300),
    ],
)
def test_reads_the_nearest_lists_until_it_has_enough(backend, device, sizes, width, probes, least, k):
    check(device, 5, sizes, width, probes, least, k)


@pytest.mark.parametrize("excluded", [0, 257, 1025])
def test_an_excluded_item_is_neither_returned_nor_counted(backend, device, excluded):
    check(device, 4, [20, 30, 4200], 16, 1, 30, 30, excluded)


def test_each_request_adds_its_plane_of_boosts_and_scores_its_hot_items_once(backend, device):
    check(device, 5, [31, 1, 0, 33, 32, 70, 20, 45], 48, 2, 60, 60, excluded=33, boosted=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "lists", "width"), [(1, 4097, 128), (33, 300, 768), (128, 64, 100)])
@pytest.mark.parametrize("boosted", [False, True])
def test_large(backend, device, batch, lists, width, boosted):
    sizes = (torch.rand(lists) ** 4 * 400_000 / lists + 1).int().tolist()
    check(device, batch, sizes, width, 8, 5000, 2049, boosted=boosted)
