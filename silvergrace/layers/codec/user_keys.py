"""The keys under which a user's values are looked up, and what targeting gets of them."""

import math
from typing import NamedTuple

from silvergrace.request import checks
from silvergrace.rules.characters import trim
from silvergrace.rules.values import number


class KeyPrefixes(NamedTuple):
    """How an attribute appears among the value ids. Pseudo-values turn questions about it into set tests."""

    value: str  # followed by the value
    present: str
    numeric: str  # all its values are numbers; this id is also the attribute's slot in range tests
    versions: str  # the same for versions
    point: str  # it is a point; or followed by a cell, it is in that cell


def key_prefixes(attribute: str) -> KeyPrefixes:
    name = attribute.replace("`", "``")  # so that no name can pass for another name and part of a value
    return KeyPrefixes(name + "`=", name + "`?", name + "`#", name + "`^", name + "`@")


def feature_key(attribute: str, value: str) -> str:
    return attribute + "\x1f" + value


def value_keys(user: dict[str, list[str]], prefixes: list[KeyPrefixes]) -> list[str]:
    """The keys under which rules may name a user's values. `prefixes` has one entry for each attribute."""
    keys: list[str] = []
    for (prefix, present, _, _, _), values in zip(prefixes, user.values()):
        keys.append(present)
        for value in values:
            keys.append(prefix + value)
    return keys


def numbers_in(values: list[str]) -> list[float]:
    numbers: list[float] = []
    for value in values:
        parsed = number(value)
        if not math.isnan(parsed):
            numbers.append(parsed)
    return numbers


def constrain_user(
    user: dict[str, list[str]], slots: list[int], ids: list[int], number_slots: list[int], numbers: list[float]
) -> tuple[list[int], list[int], list[float]]:
    """The user's fields of a `Constraint`.

    `slots` has each attribute's slot in range tests, or -1. `ids` are those of the keys that rules name, and the
    numbers are the time and any `TypedValues`. Those three are consumed.
    """
    for slot, values in zip(slots, user.values()):
        if slot >= 0:
            parsed = numbers_in(values)
            number_slots += [slot] * len(parsed)
            numbers += parsed
            if len(parsed) == len(values):
                ids.append(slot)
    if len(ids) > 32:  # each repeat would walk the list of all the tests that name it
        ids = list({value_id: True for value_id in ids}.keys())
    return ids, number_slots, numbers


def split_values(user: dict[str, list[str]], marks: dict[str, str]) -> dict[str, list[str]]:
    """The user, with each attribute that has a mark split at it, as in a table."""
    for name, mark in marks.items():
        if name in user:
            joined = mark.join(user[name])
            others = sum([len(values) for values in user.values()]) - len(user[name])
            checks.check_value_count(others + joined.count(mark) + 1)
            pieces: list[str] = []
            for value in user[name]:
                for piece in value.split(mark):
                    if trim(piece) != "":
                        pieces.append(trim(piece))
            user = user.copy()
            user[name] = pieces
    return user
