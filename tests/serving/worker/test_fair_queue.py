"""The order in which requests get the device."""

import pytest

from silvergrace.request.parsing import parse_request
from silvergrace.serving import limits
from silvergrace.serving.worker.fair_queue import FairQueue, Queued, batch_size

RANGES = " OR ".join(f"n BETWEEN {at} AND {at}.5" for at in range(1000))
USUAL = {"history": ["a"] * 128, "exclude": ["b"] * 100, "k": 1024, "filter": "a IN (1, 2) AND b = 1 AND c != 3"}


class Named(Queued):
    name: str


class Calls(FairQueue):
    def call(self, name, request, count=1):
        cost = request if isinstance(request, int) else limits.cost_of(parse_request(request))
        for _ in range(count):
            self.add(Named(self.call_of(self, hash(name), count), cost, name))

    def next(self):
        return "".join(one.name for one in self.take(lambda one: True))


def test_batches_are_seldom_padded():
    assert list(map(batch_size, [1, 7, 9, 14, 17, 33, 56, 500])) == [1, 7, 8, 14, 16, 32, 56, 64]


@pytest.mark.parametrize(
    ("huge", "most"),
    [
        ({"k": 16_384}, 4),
        ({"k": 4096, "cap": {"brand": 1}}, 4),
        ({"filter": RANGES}, 1),
        ({"exclude": ["a"] * 100_000}, 2),
        ({"exclude_campaigns": ["a"] * 100_000}, 2),
        ({"candidates": ["a"] * 8192, "mode": "generative", "k": 4096}, 2),
        ({"fields": ["title", "targeting"], "k": 1024}, 3),
        (2 + limits.prompt_cost(5000), 3),
    ],
    ids=["k", "cap", "filter", "exclude", "campaigns", "candidates", "fields", "prompt"],
)
def test_a_huge_call_goes_in_slices_and_a_small_one_waits_for_one(huge, most):
    queue = Calls()
    queue.call("H", huge, 256)
    for _ in range(3):
        assert queue.next() == "H" * most
        assert not queue.may_follow(most)
        queue.call("s", USUAL)
        assert queue.may_follow(most)
        assert queue.next() == "s"
    assert len(queue) == 256 - 3 * most


def test_small_calls_cannot_starve_a_huge_one_and_still_fill_their_batches():
    queue = Calls()
    queue.call("H", {"k": 16_384}, 8)
    for _ in range(200):
        queue.call("s", USUAL)
    assert [queue.next() for _ in range(4)] == ["HHHH", "s" * 64] * 2


def test_calls_of_one_kind_take_turns():
    queue = Calls()
    queue.call("A", {"filter": RANGES}, 3)
    assert queue.next() == "A"
    queue.call("B", {"filter": RANGES}, 2)
    assert [queue.next() for _ in range(4)] == ["B", "A", "B", "A"]
    queue.call("a", USUAL, 256)
    queue.call("b", USUAL, 2)
    assert queue.next() == "abab" + "a" * 60


def test_a_slice_ends_before_a_request_that_would_overfill_it():
    queue = Calls()
    for name, cost in [("a", 8), ("b", 8), ("C", limits.SLICE_COST), ("d", 8)]:
        queue.call(name, cost)
    assert [queue.next() for _ in range(3)] == ["ab", "C", "d"]
