"""Reads one test of a rule, with any operator. `kinds` has the declared types, by folded name.

A new sign goes in `lexer.py`, and a new reserved word in `operands.py`. An operator that reduces to the kinds of `Test`
that exist needs no more. A new kind needs a branch wherever `kind` is read, as they take an unknown one for `range`: in
`interpreter.py`, `schema.py`, `indexing/rule_compiler.py`, `layers/codec/filter_rules.py`,
`runtime/encoding/numbers.py` and `filters.py`, `explain/failures.py`, `publish/output/verification.py`, and perhaps
`kernels/eligibility/`. A new field of `Test` also goes in the key of `FilterTables.test`. The parser and
`filter_rules.py` must stay scriptable and import no torch.
"""

import math
from typing import NamedTuple

from silvergrace.errors import InputError
from silvergrace.machine import torchscript
from silvergrace.rules.kinds import has_spellings, no_version
from silvergrace.rules.messages import locate, show
from silvergrace.rules.operands import is_value, read_bound, read_key, read_name, read_plain_texts
from silvergrace.rules.points import circle_around, point_at
from silvergrace.rules.values import fold
from silvergrace.rules.versions import key_after, names_a_version


class Test(NamedTuple):
    """A question about one attribute. When it is true:

    kind       plain                               negated
    in         some value is listed                present, and no value is listed
    range      some value is a number in bounds    present, all values are numbers, and none is in bounds
    versions   some value is a version in bounds   present, all values are versions, and none is in bounds
    circle     it is a point in the circle         it is a point, and outside the circle
    present    present                             null or missing
    """

    kind: str
    attribute: str  # folded
    negated: bool
    values: list[str]  # "in": distinct normal forms. "versions": the least that is in bounds, and the least above.
    low: float  # "range": closed bounds, which may be infinite
    high: float
    circle: list[int]
    form: str  # the attribute's type if it `has_spellings`, or else ""


class ReadTest(NamedTuple):
    """A test, and how much of the rule it took."""

    test: Test
    end: int  # the place of the token after the test
    written: int  # how many values it had, with repeats


def _keyed(kind: str, name: str, negated: bool, values: list[str], form: str) -> Test:
    no_circle: list[int] = []
    return Test(kind, name, negated, values, 0.0, 0.0, no_circle, form)


def _range(name: str, negated: bool, low: float, high: float, form: str) -> Test:
    none: list[str] = []
    no_circle: list[int] = []
    return Test("range", name, negated, none, low, high, no_circle, form)


def _form_of(name: str, kinds: dict[str, str]) -> str:
    return kinds[name] if name in kinds and has_spellings(kinds[name]) else ""


def _neighbour(value: float, toward: float) -> float:
    if not torchscript.is_scripting():
        return math.nextafter(value, toward)
    # Not torch.tensor: in TorchScript it rounds floats to float32 first, whatever the dtype.
    start = torchscript.torch.full([1], value, dtype=torchscript.torch.float64)
    return float(start.nextafter(start.new_full([1], toward)))


def _read_comparison(text: str, tokens: list[str], at: int, negated: bool, kinds: dict[str, str]) -> ReadTest:
    """Reads `age >= 18`, or flipped `18 <= age`."""
    operator, flipped = tokens[at + 1], is_value(tokens[at])
    place = at if flipped else at + 2
    if flipped and is_value(tokens[at + 2]):
        problem = "this compares two values; name an attribute on one side, bare or in `backticks`"
        raise InputError(locate(text, tokens, at, problem))
    name = read_name(text, tokens, at + 2 if flipped else at)
    form, below, strict = _form_of(name, kinds), operator.startswith("<") != flipped, len(operator) == 1
    equality = operator in ["=", "==", "!=", "<>"]
    if equality or form == "version":
        key = read_key(text, tokens, place, form)
        if equality:
            return ReadTest(_keyed("in", name, negated != (operator in ["!=", "<>"]), [key], form), at + 3, 1)
        edge = key if strict == below else key_after(key)
        return ReadTest(
            _keyed("versions", name, negated, ["", edge] if below else [edge, no_version()], form), at + 3, 1
        )
    bound = read_bound(text, tokens, place)
    if strict:
        bound = _neighbour(bound, -math.inf if below else math.inf)
    return ReadTest(_range(name, negated, -math.inf if below else bound, bound if below else math.inf, form), at + 3, 1)


def _read_list(text: str, tokens: list[str], at: int, name: str, negated: bool, most: int, form: str) -> ReadTest:
    """Reads the list after IN. Reading stops once it has more than `most` values."""
    if tokens[at] not in ["(", "["]:
        problem = f"expected a list such as ('a', 'b') after IN but found {show(tokens[at])}"
        raise InputError(locate(text, tokens, at, problem))
    closer = ")" if tokens[at] == "(" else "]"
    if tokens[at + 1] == closer:
        raise InputError(locate(text, tokens, at, "the list is empty; give it a value, or write FALSE"))
    keys: dict[str, bool] = {}
    written = 0
    if not torchscript.is_scripting():
        plain = read_plain_texts(tokens, at + 1, closer, most if form == "" else 0)
        keys, written, at = dict.fromkeys(plain, True), len(plain), at + 2 * len(plain)
    while (written == 0 or tokens[at] == ",") and written <= most:
        keys[read_key(text, tokens, at + 1, form)] = True
        written += 1
        at += 2
    if tokens[at] != closer and written <= most:
        raise InputError(locate(text, tokens, at, f"expected a comma or {closer} but found {show(tokens[at])}"))
    return ReadTest(_keyed("in", name, negated, list(keys.keys()), form), at + 1, written)


def _read_between(text: str, tokens: list[str], at: int, name: str, negated: bool, form: str) -> ReadTest:
    keys: list[str] = []
    bounds: list[float] = []
    for place in [at, at + 2]:
        if place > at and fold(tokens[at + 1]) != "and":
            problem = f"expected AND between the two bounds but found {show(tokens[at + 1])}"
            raise InputError(locate(text, tokens, at + 1, problem))
        if form == "version":
            keys.append(read_key(text, tokens, place, form))
        else:
            bounds.append(read_bound(text, tokens, place))
    if keys[0] > keys[1] if form == "version" else bounds[0] > bounds[1]:
        problem = f"the bounds are reversed; write BETWEEN {show(tokens[at + 2])} AND {show(tokens[at])}"
        if form == "" and names_a_version(name):  # as in BETWEEN 4.9 AND 4.10
            problem = f'as numbers, the bounds are reversed; declare {show(name)} = "version" in the config'
        raise InputError(locate(text, tokens, at, problem))
    if form == "version":
        return ReadTest(_keyed("versions", name, negated, [keys[0], key_after(keys[1])], form), at + 3, 2)
    return ReadTest(_range(name, negated, bounds[0], bounds[1], form), at + 3, 2)


def _is_distance(tokens: list[str], at: int) -> bool:
    return tokens[at] != "" and tokens[at + 1] == "(" and fold(tokens[at]) == "distance"


def _read_distance(text: str, tokens: list[str], first: int, negated: bool, flipped: bool) -> ReadTest:
    """Reads `DISTANCE(home, 48.85, 2.35) <= 5`, or when flipped `5 >= DISTANCE(home, 48.85, 2.35)`."""
    at = first + 2 if flipped else first
    name, usage = read_name(text, tokens, at + 2), "write DISTANCE(name, latitude, longitude) <= kilometres"
    numbers: list[float] = []
    for mark, place in [(",", at + 4), (",", at + 6), (")", first if flipped else at + 9)]:
        before = at + 3 + 2 * len(numbers)
        if tokens[before] != mark:
            problem = f"expected {'a comma' if mark == ',' else mark} but found {show(tokens[before])}; {usage}"
            raise InputError(locate(text, tokens, before, problem))
        operator = first + 1 if flipped else at + 8
        if mark == ")" and tokens[operator] not in ["<", "<=", ">", ">="]:
            problem = f"a distance is compared by <, <=, > or >=, and not by {show(tokens[operator])}; {usage}"
            raise InputError(locate(text, tokens, operator, problem))
        numbers.append(read_bound(text, tokens, place))
        if abs(numbers[-1]) > 90 * len(numbers) if mark == "," else numbers[-1] < 0:
            ranges = ["a latitude, from -90 to 90", "a longitude, from -180 to 180", "a distance, from 0"]
            problem = f"{show(tokens[place])} is not {ranges[len(numbers) - 1]}; {usage}"
            raise InputError(locate(text, tokens, place, problem, guess=False))
    sign = tokens[first + 1 if flipped else at + 8]
    within = sign.startswith("<") != flipped
    circle, outside = circle_around(point_at(numbers[0], numbers[1]), numbers[2], (len(sign) == 2) == within)
    none: list[str] = []
    return ReadTest(Test("circle", name, negated != (outside == within), none, 0.0, 0.0, circle, ""), first + 10, 3)


def is_comparison(token: str) -> bool:
    return token in ["=", "==", "!=", "<>", "<", "<=", ">", ">="]


def read_test(text: str, tokens: list[str], at: int, negated: bool, most: int, kinds: dict[str, str]) -> ReadTest:
    """Reads the test that starts at `tokens[at]`, with any operator. A list may have `most` values."""
    compares = tokens[at] != "" and is_comparison(tokens[at + 1])
    if _is_distance(tokens, at + 2 if compares else at) and (not compares or is_value(tokens[at])):
        return _read_distance(text, tokens, at, negated, compares)
    if compares:
        return _read_comparison(text, tokens, at, negated, kinds)
    name = read_name(text, tokens, at)
    verb = at + 2 if fold(tokens[at + 1]) == "not" else at + 1
    inverted = verb > at + 1
    word = fold(tokens[verb])
    if word == "in":
        return _read_list(text, tokens, verb + 1, name, negated != inverted, most, _form_of(name, kinds))
    if word == "between":
        return _read_between(text, tokens, verb + 1, name, negated != inverted, _form_of(name, kinds))
    if word == "is" and not inverted:
        wanted = fold(tokens[verb + 1]) == "not"
        last = verb + 2 if wanted else verb + 1
        if fold(tokens[last]) != "null":
            problem = f"expected NULL after IS but found {show(tokens[last])}; compare other values with ="
            raise InputError(locate(text, tokens, last, problem))
        none: list[str] = []
        return ReadTest(_keyed("present", name, negated == wanted, none, ""), last + 1, 0)
    if inverted:
        problem = f"expected IN or BETWEEN after NOT but found {show(tokens[verb])}"
    elif word in ["", ")", "and", "or"]:
        problem = f"{show(tokens[at])} is not a test by itself; write, for example, {show(tokens[at])} = TRUE"
        verb = at
    else:
        problem = f"expected =, !=, <, <=, >, >=, IN, BETWEEN or IS but found {show(tokens[verb])}"
    raise InputError(locate(text, tokens, verb, problem))
