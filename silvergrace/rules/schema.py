"""Holds rules and users to the attribute types that a config declares."""

import difflib
import math
from collections.abc import Collection, Mapping

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.rules.comparisons import Test
from silvergrace.rules.kinds import folded_kinds, is_version
from silvergrace.rules.messages import show
from silvergrace.rules.parser import Rule, parse
from silvergrace.rules.values import fold, number


def _check_values(name: str, kind: str, keys: list[str], where: str) -> None:
    # Any key is text, since a number equals its digits.
    for key in keys:
        advice = ""
        if kind == "number" and math.isnan(number(key)):
            advice = "it in digits"
        elif kind == "boolean" and key not in ["true", "false"]:
            advice = "true or false"
        elif kind == "version" and not is_version(key):
            advice = "one such as '4.10', '4.10.2' or '5.0-beta'"
        if advice != "":
            quoted = show("'" + key + "'")
            raise InputError(f"{where}{name} is declared a {kind}, and {quoted} is not one; write {advice}")


def _check_test(test: Test, kind: str) -> None:
    """Checks a test against its attribute's type. The parser has checked any version."""
    name = test.attribute
    if test.kind == "range" and kind != "number":
        raise InputError(f"{name} is declared {kind}, which has no order; compare it with = or IN")
    if test.kind == "circle" and kind != "number" and kind != "text":
        raise InputError(f"{name} is declared {kind}, and DISTANCE reads two numbers; declare it a number")
    if test.form == "":
        _check_values(name, kind, test.values, "")


def parse_targeting(text: str, declared: Mapping[str, str], stored: bool = False) -> Rule:
    """Parses a rule, and checks it against the `declared` user attributes. With none declared, it may name any."""
    kinds = folded_kinds(dict(declared))
    rule = parse(text, kinds, stored, of_users=True)
    for test in rule.tests if kinds else ():
        name = test.attribute
        if name not in kinds:
            near = difflib.get_close_matches(name, kinds, n=1)
            advice = f"did you mean {near[0]}?" if near else f"declare it, or use one of {', '.join(sorted(kinds))}"
            raise InputError(f"{show(name)} is not a declared user attribute; {advice}")
        _check_test(test, kinds[name])
    return rule


def parse_filter(text: str, kinds: dict[str, str]) -> Rule:
    """Parses a filter, and checks it against the types of the columns that have one. It is scriptable."""
    rule = parse(text, kinds)
    if len(rule.tests) > limits.MAX_TESTS:
        raise InputError(f"the filter has more than {limits.MAX_TESTS} tests and circles; send fewer")
    if len(kinds) > 0:
        for test in rule.tests:
            if test.attribute in kinds:
                _check_test(test, kinds[test.attribute])
    return rule


def check_user(user: dict[str, list[str]], declared: dict[str, str]) -> None:
    """Checks a request's user, with folded names and canonical keys. It is scriptable, so the file holds it too.

    An undeclared attribute is ignored, as no rule can mention it.
    """
    for name, kind in declared.items():
        if kind != "text" and fold(name) in user:
            _check_values(fold(name), kind, user[fold(name)], "field user: ")


def check_fractions(names: Collection[str], declared: dict[str, str]) -> None:
    """Refuses a version among the user's attributes `names`, which came as numbers with a fraction."""
    for name, kind in declared.items():
        if kind == "version" and fold(name) in names:
            raise InputError(
                f"field user: {fold(name)} is declared a version, and as a number 4.10 is 4.1. "
                'Send it as text, such as "4.10".'
            )
