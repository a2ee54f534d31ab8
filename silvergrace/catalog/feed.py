"""A feed: an upsert that gives each of its items a number, or null, in the same columns, as one of bids does.

A number here is a key that a float64 spells exactly, so that `2.5` is one, and `2.50`, `007` and `true` are not.
"""

import math
from typing import NamedTuple

import numpy as np

from silvergrace.catalog.rows import Row, Value
from silvergrace.rules.canonical import canonicalize

LEAST_NUMBER = 1e-250  # rules round what is near the end of float64, so their order is not that of such numbers


class Feed(NamedTuple):
    """Distinct items, and their new cells by column: float64, with NaN for null."""

    ids: list[str]
    numbers: dict[str, np.ndarray]

    def rows(self, places: list[int]) -> list[Row]:
        return [
            Row(self.ids[place], {name: number_value(float(cells[place])) for name, cells in self.numbers.items()})
            for place in places
        ]


def number_value(number: float) -> Value:
    return None if math.isnan(number) else (canonicalize(number),)


def value_number(value: Value) -> float | None:
    """The number that a cell holds, NaN for null, and None for anything else."""
    if value is None:
        return math.nan
    try:
        (number,) = map(float, value)
    except ValueError:
        return None
    is_usual = number == 0 or LEAST_NUMBER <= abs(number) <= 1 / LEAST_NUMBER
    return number if is_usual and canonicalize(number) == value[0] else None


def in_range(numbers: np.ndarray) -> np.ndarray:
    """Whether each float64 is one that `value_number` gives for a cell that is not null."""
    return (numbers == 0) | ((np.abs(numbers) >= LEAST_NUMBER) & (np.abs(numbers) <= 1 / LEAST_NUMBER))
