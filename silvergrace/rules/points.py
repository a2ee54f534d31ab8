"""Points and circles on the Earth, in integers, so that the interpreter and every back end agree on each border.

A point is a vector from the Earth's centre, of length `EARTH_UNITS`, so a unit is about 12 mm. The date line and the
poles are then places like any other. A circle is its centre and then a radius: it holds the points that are nearer to
the centre than that, in a straight line. All of this is scriptable.
"""

import math

from silvergrace import limits
from silvergrace.rules.values import number


def read_point(keys: list[str]) -> list[int]:
    """The point of a value that is `[latitude, longitude]`. It is empty for any other value."""
    none: list[int] = []
    if len(keys) != 2:
        return none
    latitude, longitude = number(keys[0]), number(keys[1])
    return point_at(latitude, longitude) if abs(latitude) <= 90.0 and abs(longitude) <= 180.0 else none


def point_at(latitude: float, longitude: float) -> list[int]:
    north, east = math.radians(latitude), math.radians(longitude)
    unit = [math.cos(north) * math.cos(east), math.cos(north) * math.sin(east), math.sin(north)]
    return [math.floor(axis * limits.EARTH_UNITS + 0.5) for axis in unit]


def circle_around(centre: list[int], km: float, closed: bool) -> tuple[list[int], bool]:
    """The circle of the points within `km`, border included if `closed`, and whether they are those outside it.

    Near the far side of the Earth a straight line tells distances apart poorly. So more than a hemisphere is given as
    the outside of a circle around the antipode.
    """
    angle = km / limits.EARTH_KM
    if angle <= math.pi / 2:
        return centre + [_chord(angle) + int(closed)], False
    return [-axis for axis in centre] + [_chord(math.pi - angle) + int(not closed) if angle <= math.pi else 0], True


def _chord(angle: float) -> int:
    return math.floor(2 * math.sin(angle / 2) * limits.EARTH_UNITS)


def contains(circle: list[int], point: list[int]) -> bool:
    return (
        sum([(circle[axis] - point[axis]) * (circle[axis] - point[axis]) for axis in range(3)]) < circle[3] * circle[3]
    )


def cell_of(x: int, y: int, z: int, level: int) -> int:
    """The number of the cube of side `2 ** level` that holds a point. It takes arrays too, and a level from 18."""
    across = (x + limits.EARTH_UNITS) >> level, (y + limits.EARTH_UNITS) >> level, (z + limits.EARTH_UNITS) >> level
    return (level << 39) + (across[0] << 26) + (across[1] << 13) + across[2]
