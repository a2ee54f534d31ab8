"""`mark_sets`, `settle_circles` and `mark_gates` in numba."""

import numpy as np
from torch import Tensor

from silvergrace.kernels.runtime.numba_compiler import array_of, compiled, inlined, trailing_zeros


def mark_sets(facts: Tensor, values: Tensor, offsets: Tensor, postings: Tensor) -> None:
    _mark_sets(facts.numpy(), array_of(values), array_of(offsets), array_of(postings))


def settle_circles(facts: Tensor, first: int, numbers: Tensor, circles: Tensor) -> None:
    _settle_circles(facts.numpy(), first, array_of(numbers), array_of(circles))


def mark_gates(facts: Tensor, first: int, count: int, starts: Tensor, literals: Tensor) -> None:
    _mark_gates(facts.numpy(), first, count, array_of(starts), array_of(literals))


@inlined
def and_literals(verdicts: np.ndarray, facts: np.ndarray, literals: np.ndarray) -> None:
    """Narrows the first `verdicts` by the words of as many `literals`, from one group's `facts`."""
    for at in range(len(literals)):
        verdicts[at] &= facts[np.uint32(literals[at] >> 1)] ^ -(literals[at] & 1)


@compiled
def _mark_sets(facts: np.ndarray, values: np.ndarray, offsets: np.ndarray, postings: np.ndarray) -> None:
    for request in range(len(values)):
        for value in values[request]:
            if value >= 0:
                for fact in postings[offsets[value] : offsets[value + 1]]:
                    facts[request >> 5, np.uint32(fact)] |= 1 << (request & 31)


@compiled
def _settle_circles(facts: np.ndarray, first: int, numbers: np.ndarray, circles: np.ndarray) -> None:
    for group in range(len(facts)):
        words = facts[group, first : first + circles.shape[1]]
        for circle in range(len(words)):
            unsettled = words[circle] & 0xFFFFFFFF
            while unsettled:
                bit, place, radius = trailing_zeros(unsettled), circles[4, circle], np.int64(circles[3, circle])
                room = radius * radius if place + 3 <= numbers.shape[1] else 0
                for axis in range(3 if room else 0):
                    gap = np.int64(numbers[32 * group + bit, place + axis]) - circles[axis, circle]
                    room -= gap * gap
                words[circle] &= ~((room <= 0) << bit)
                unsettled &= unsettled - 1


@compiled
def _mark_gates(facts: np.ndarray, first: int, count: int, starts: np.ndarray, literals: np.ndarray) -> None:
    for group in range(len(facts)):
        verdicts = facts[group, first : first + count]
        verdicts.fill(-1)
        for place in range(len(starts) - 1):
            and_literals(verdicts, facts[group], literals[starts[place] : starts[place + 1]])
