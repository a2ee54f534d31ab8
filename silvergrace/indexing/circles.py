"""Points and circles by the array: the cells that cover circles, and the points that a column holds.

The grid has three dimensions, and one kernel settles the circles that a request's cells hit. Points are integers, so
all back ends agree on a border. A column that holds any point takes 12 more bytes an item in each Bloom index.
"""

import numpy as np

from silvergrace.indexing.ragged import Ragged, from_lengths
from silvergrace.limits import EARTH_UNITS
from silvergrace.rules.points import cell_of

NOWHERE = -(2**31)  # as an x, which no circle's span reaches
_FINEST = 18  # a level whose cells are 3.1 km wide. Finer ones would lengthen the table of values to spare few tests.
_ROUNDING = 4  # units, by which two points may lie off the sphere


def cover(circles: np.ndarray) -> tuple[Ragged, np.ndarray, np.ndarray]:
    """The cells that cover circles (int [circles, 4]): each one's as places among the distinct, those, and each level.

    A circle takes the finest level at which it meets at most two cells along each axis.
    """
    centres, radii = circles[:, :3].astype(np.int64), circles[:, 3:].astype(np.float64)
    # A circle is nearly flat, so it reaches little along an axis that points through it.
    across = np.sqrt(np.maximum(1 - (centres / EARTH_UNITS) ** 2, 2.0**-26))
    reach = np.minimum(radii, radii * across * 1.1 + radii**2 / (2 * EARTH_UNITS)).astype(np.int64) + _ROUNDING
    levels = np.maximum(np.frexp(2 * reach.max(1))[1], _FINEST).astype(np.int64)
    low, high = (np.clip(centres + side * reach, -EARTH_UNITS, EARTH_UNITS).T for side in (-1, 1))
    splits = (low + EARTH_UNITS) >> levels != (high + EARTH_UNITS) >> levels
    corners = np.array(list(np.ndindex(2, 2, 2)), bool)
    ends = (np.where(corner[:, None], high, low) for corner in corners)
    cells: np.ndarray = np.array([cell_of(x, y, z, levels) for x, y, z in ends]).T
    used = np.stack([splits[corner].all(0) for corner in corners], 1)
    distinct, places = np.unique(cells[used], return_inverse=True)
    return from_lengths(used.sum(1), places), distinct, levels


def points_of(numbers: np.ndarray, codes: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
    """Each row's point as `read_point` gives it, int32 [3, rows], or None if no row has one. `numbers` are by code."""
    rows = np.flatnonzero(np.diff(offsets) == 2)
    latitudes, longitudes = numbers[codes[offsets[rows]]], numbers[codes[offsets[rows] + 1]]
    valid = (np.abs(latitudes) <= 90) & (np.abs(longitudes) <= 180)
    if not valid.any():
        return None
    north, east = np.radians(latitudes[valid]), np.radians(longitudes[valid])
    points = np.zeros((3, len(offsets) - 1), np.int32)
    points[0] = NOWHERE
    unit = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    points[:, rows[valid]] = np.floor(unit * EARTH_UNITS + 0.5)
    return points
