"""What targeting gets of a user's versions, caseless text and points, for both codecs."""

from typing import NamedTuple

from silvergrace.layers.codec.user_keys import key_prefixes
from silvergrace.rules.kinds import no_version, normal_forms
from silvergrace.rules.points import cell_of, read_point


class TypedTests(NamedTuple):
    """What the rules of one index ask of such values."""

    kinds: dict[str, str]  # the attributes that have a normal form, and the type of each
    slots: dict[str, int]  # of those whose versions are ordered
    bounds: list[str]  # of those tests, sorted. A version's number is how many of them it reaches.
    levels: dict[str, list[int]]  # the attributes that have circles, and the levels of those circles' cells


class TypedValues(NamedTuple):
    """More of a `Constraint`. Its numbers come right after the time, as the circles expect."""

    keys: list[str]
    number_slots: list[int]
    numbers: list[float]


def typed_values(user: dict[str, list[str]], tests: TypedTests) -> TypedValues:
    keys: list[str] = []
    numbers: list[float] = []
    for place, (name, levels) in enumerate(tests.levels.items()):
        point = read_point(user.get(name, keys[:0]))
        if len(point) > 0:
            prefix = key_prefixes(name).point
            keys += [prefix] + [prefix + str(cell_of(point[0], point[1], point[2], level)) for level in levels]
            numbers += [0.0] * (3 * place - len(numbers)) + [float(axis) for axis in point]
    slots = [-1] * len(numbers)
    for name, forms in normal_forms(user, tests.kinds).items():
        prefixes = key_prefixes(name)
        keys += [prefixes.value + form for form in forms]
        if name in tests.slots:
            count = len(numbers)
            for form in forms:
                if form < no_version():
                    numbers.append(float(_reached(tests.bounds, form)))
                    slots.append(tests.slots[name])
            if len(numbers) - count == len(forms):
                keys.append(prefixes.versions)
    return TypedValues(keys, slots, numbers)


def _reached(bounds: list[str], key: str) -> int:
    low, high = 0, len(bounds)
    while low < high:  # TorchScript has no bisect
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bounds[middle] <= key else (low, middle)
    return low
