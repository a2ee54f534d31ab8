"""Decides one rule for one set of attributes, plainly. Publish holds the compiled index to its verdicts."""

import math
from collections.abc import Mapping, Sequence

from silvergrace.rules.comparisons import Test
from silvergrace.rules.kinds import no_version, normal_form
from silvergrace.rules.parser import Rule
from silvergrace.rules.points import contains, read_point
from silvergrace.rules.values import number


def holds(test: Test, values: Sequence[str] | None) -> bool:
    if test.kind == "present":
        return (values is not None) != test.negated
    if values is None:
        return False
    if test.kind == "circle":
        point = read_point(list(values))
        return bool(point) and contains(test.circle, point) != test.negated
    if test.form:
        values = [normal_form(value, test.form) for value in values]
    if test.kind == "versions":
        within = any(test.values[0] <= value < test.values[1] for value in values)
        return not within and all(value < no_version() for value in values) if test.negated else within
    if test.kind == "in":
        return set(values).isdisjoint(test.values) == test.negated
    numbers = [number(value) for value in values]
    within = any(test.low <= value <= test.high for value in numbers)
    if test.negated:
        return not within and not any(map(math.isnan, numbers))
    return within


def passes(rule: Rule, attributes: Mapping[str, Sequence[str]]) -> bool:
    """Whether the rule is true. Names are folded, values are canonical keys, and a null attribute is left out."""
    tests = iter(rule.tests)
    stack: list[bool] = []
    for step in rule.postfix:
        if step == "test":
            test = next(tests)
            stack.append(holds(test, attributes.get(test.attribute)))
        elif step == "and":
            stack.append(stack.pop() & stack.pop())
        elif step == "or":
            stack.append(stack.pop() | stack.pop())
        else:
            stack.append(step == "true")
    return stack.pop()
