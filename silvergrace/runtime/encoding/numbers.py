"""Filters on a column of numbers that has changed in place. They read its cells alone, as its planes are stale."""

import math

import numpy as np

from silvergrace.catalog.feed import value_number
from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.layers.codec.filter_program import Fragment, constant, instruction, join
from silvergrace.rules.comparisons import Test
from silvergrace.runtime.encoding.parts import Part


class SortedNumbers(Part):
    """The distinct numbers of a `NumberColumn`, on the host. A cell's code is a place among them."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.numbers = numbers

    def test(self, test: Test, column: int) -> Fragment:
        """Compiles a test of this column, which has the place `column` among the cells."""
        known, count = 0 if test.negated else -1, len(self.numbers)  # plane 0 has every item that can be served

        def span(low: int, stop: int, known: int = -1) -> Fragment:
            if stop <= low and known < 0:
                return constant(False)
            return instruction(layout.INTERVAL, known, column, [], [], [], [low, stop - 1])

        if test.kind == "present":
            return span(0, count, known)
        if test.kind == "circle":  # one number is no point
            return constant(False)
        if test.kind == "in":
            codes = [-1] * test.negated + self._codes(test.values)  # as a null fails the negation too
            if not codes:
                return constant(False)
            return instruction(layout.SEARCH, known, column, [], [], codes, [codes[0], codes[-1]])
        low, stop = self.numbers.searchsorted([test.low, math.nextafter(test.high, math.inf)]).tolist()
        return join(span(0, low), span(stop, count), layout.OR) if test.negated else span(low, stop)

    def _codes(self, keys: list[str]) -> list[int]:
        wanted = [number for key in keys if (number := value_number((key,))) is not None]
        places = self.numbers.searchsorted(wanted)
        return sorted(set(places[places < self.numbers.searchsorted(wanted, "right")].tolist()))
