"""The four targeting operations, on each back end, against their definitions."""

import math

import pytest
import torch

from silvergrace.indexing.bloom import stripe
from silvergrace.kernels.eligibility.gate_layout import FAN_IN
from silvergrace.kernels.eligibility.targeting_gates import mark_gates
from silvergrace.kernels.eligibility.targeting_ranges import mark_ranges
from silvergrace.kernels.eligibility.targeting_sets import mark_sets
from silvergrace.kernels.eligibility.targeting_words import targeted_items
from silvergrace.kernels.select.bitmap import word_count
from tests.catalogs import set_bits


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def verdicts(facts, requests):
    """bool [B, F]."""
    request = torch.arange(requests)
    return ((facts.cpu()[request >> 5] >> (request & 31)[:, None]) & 1).bool()


def literal_verdicts(facts, literals, requests):
    return verdicts(facts, requests)[:, literals >> 1] ^ (literals & 1).bool()


@pytest.mark.parametrize(
    ("requests", "width", "lengths"),
    [(1, 1, [1]), (2, 33, [0, 1023, 1025, 5]), (31, 1, [3, 0, 40, 7]), (33, 2, [3, 0, 40, 7, 9, 2])],
)
def test_sets(backend, device, requests, width, lengths):
    lists = [1 + torch.randperm(2000, dtype=torch.int32)[:length] for length in lengths]
    values = torch.randint(len(lengths), (requests, width), dtype=torch.int32)
    values[:, :-3] = -1
    values[1::5] = -1
    expected = torch.zeros(requests, 2001, dtype=torch.bool)
    for request, value in (values >= 0).nonzero():
        expected[request, lists[values[request, value]]] = True
    facts = torch.zeros(math.ceil(requests / 32), 2001, dtype=torch.int32, device=device)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    mark_sets(facts, values.to(device), offsets.to(device), torch.cat(lists).to(device))
    assert expected.any()
    assert torch.equal(verdicts(facts, requests), expected)


@pytest.mark.parametrize(("requests", "count"), [(1, 1), (31, 127), (33, 129)])
def test_ranges(backend, device, requests, count):
    # Whole numbers this large are apart only in float64, and often equal a bound.
    bounds = (2**40 + torch.randint(6, (2, count)).double()).sort(0)[0]
    bounds[0, ::7], bounds[1, ::5] = -math.inf, math.inf
    slots = torch.randint(3, (count,), dtype=torch.int32).sort()[0]
    held = torch.randint(-1, 4, (requests, 3), dtype=torch.int32)
    held[:, 1], held[0, 0] = -1, slots[0]
    numbers = 2**40 + torch.randint(6, (requests, 3)).double()
    facts = torch.full((math.ceil(requests / 32), count + 3), 77, dtype=torch.int32, device=device)
    mark_ranges(facts, 2, *(tensor.to(device) for tensor in (held, numbers, slots, bounds)))
    within = (held[..., None] == slots) & (bounds[0] <= numbers[..., None]) & (numbers[..., None] <= bounds[1])
    assert torch.equal(verdicts(facts, requests)[:, 2:-1], within.any(1))
    assert (facts[:, [0, 1, -1]] == 77).all()


@pytest.mark.parametrize(("groups", "count"), [(1, 1), (1, 255), (2, 257)])
def test_gates(backend, device, groups, count):
    before = random_words(groups, 20 + count + 1)
    fan_in = torch.randint(2, FAN_IN + 1, (count,)).sort(descending=True)[0]
    inputs = torch.randint(40, (FAN_IN, count), dtype=torch.int32)
    used = torch.arange(FAN_IN)[:, None] < fan_in
    starts = torch.tensor([3, *used.sum(1)]).cumsum(0)
    facts = before.to(device, copy=True)
    mark_gates(
        facts, 32 * len(facts), 20, count, starts.to(device), torch.cat([inputs.new_zeros(3), inputs[used]]).to(device)
    )
    expected = verdicts(before, 32 * groups)
    expected[:, 20:-1] = (literal_verdicts(before, inputs, 32 * groups) | ~used).all(1)
    assert torch.equal(verdicts(facts, 32 * groups), expected)


@pytest.mark.parametrize(
    ("requests", "items", "streams"), [(1, 1, 1), (31, 31, 2), (1, 32, 2), (33, 33, 1), (2, 4095, 1), (2, 4097, 1)]
)
def test_words(backend, device, requests, items, streams):
    facts = random_words(math.ceil(requests / 32), 50)
    literals = torch.randint(100, (streams, items), dtype=torch.int32)
    alive = torch.arange(items) % 9 != 5
    live = (stripe(alive, False).long() << torch.arange(32)[:, None]).sum(0).int()
    striped = torch.stack([stripe(stream, 1) for stream in literals])
    bitmap = targeted_items(facts.to(device), striped.to(device), live.to(device), requests)
    expected = literal_verdicts(facts, literals, requests).all(1) & alive
    assert bitmap.shape == (requests, word_count(items))
    assert set_bits(bitmap) == [row.nonzero()[:, 0].tolist() for row in expected]


def test_words_when_nothing_is_eligible(backend, device):
    facts = torch.zeros(1, 1, dtype=torch.int32, device=device)
    assert not targeted_items(facts, facts.new_zeros(1, 32, 32), facts.new_full([32], -1), 3).any()
