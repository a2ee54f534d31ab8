"""The one rule parser. It is scriptable, as an artifact parses filters with nothing of ours installed."""

import math
from typing import NamedTuple

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.machine import torchscript
from silvergrace.rules.lexer import tokenize
from silvergrace.rules.messages import locate, show
from silvergrace.rules.operands import is_value, read_bound, read_name, read_value
from silvergrace.rules.values import fold


class Test(NamedTuple):
    """A question about one attribute. When it is true:

    kind       plain                               negated
    in         some value is listed                present, and no value is listed
    range      some value is a number in bounds    present, all values are numbers, and none is in bounds
    present    present                             null or missing
    """

    kind: str
    attribute: str  # folded
    negated: bool
    values: list[str]  # "in": distinct canonical keys
    low: float  # "range": closed bounds, which may be infinite
    high: float


class Rule(NamedTuple):
    """A rule with every NOT pushed down to its tests, so that two-valued logic decides whether it is true.

    Running `postfix` takes a stack of up to 2 * MAX_DEPTH + 3 verdicts.
    """

    tests: list[Test]
    postfix: list[str]  # "test" (the next of `tests`), "and", "or", "true", "false"


class _ReadTest(NamedTuple):
    test: Test
    end: int  # the place of the token after the test
    written: int  # how many values it had, with repeats


def _neighbour(value: float, toward: float) -> float:
    if not torchscript.is_scripting():
        return math.nextafter(value, toward)
    # Not torch.tensor: in TorchScript it rounds floats to float32 first, whatever the dtype.
    start = torchscript.torch.full([1], value, dtype=torchscript.torch.float64)
    return float(start.nextafter(start.new_full([1], toward)))


def _read_comparison(text: str, tokens: list[str], at: int, negated: bool, flipped: bool) -> _ReadTest:
    """Reads `age >= 18`, or when flipped `18 <= age`."""
    operator = tokens[at + 1]
    place = at if flipped else at + 2
    if flipped and is_value(tokens[at + 2]):
        problem = "this compares two values; name an attribute on one side, bare or in `backticks`"
        raise InputError(locate(text, tokens, at, problem))
    name = read_name(text, tokens, at + 2 if flipped else at)
    if operator in ["=", "==", "!=", "<>"]:
        differs = operator in ["!=", "<>"]
        return _ReadTest(Test("in", name, negated != differs, [read_value(text, tokens, place)], 0.0, 0.0), at + 3, 1)
    bound = read_bound(text, tokens, place)
    below = operator.startswith("<") != flipped
    if len(operator) == 1:
        bound = _neighbour(bound, -math.inf if below else math.inf)
    none: list[str] = []
    test = Test("range", name, negated, none, -math.inf if below else bound, bound if below else math.inf)
    return _ReadTest(test, at + 3, 1)


def _read_list(text: str, tokens: list[str], at: int, name: str, negated: bool, most: int) -> _ReadTest:
    """Reads the list after IN. Reading stops once it has more than `most` values."""
    if tokens[at] not in ["(", "["]:
        problem = f"expected a list such as ('a', 'b') after IN but found {show(tokens[at])}"
        raise InputError(locate(text, tokens, at, problem))
    closer = ")" if tokens[at] == "(" else "]"
    if tokens[at + 1] == closer:
        raise InputError(locate(text, tokens, at, "the list is empty; give it a value, or write FALSE"))
    keys: dict[str, bool] = {}
    written = 0
    while (written == 0 or tokens[at] == ",") and written <= most:
        keys[read_value(text, tokens, at + 1)] = True
        written += 1
        at += 2
    if tokens[at] != closer and written <= most:
        raise InputError(locate(text, tokens, at, f"expected a comma or {closer} but found {show(tokens[at])}"))
    return _ReadTest(Test("in", name, negated, list(keys.keys()), 0.0, 0.0), at + 1, written)


def _read_between(text: str, tokens: list[str], at: int, name: str, negated: bool) -> _ReadTest:
    low = read_bound(text, tokens, at)
    if fold(tokens[at + 1]) != "and":
        problem = f"expected AND between the two bounds but found {show(tokens[at + 1])}"
        raise InputError(locate(text, tokens, at + 1, problem))
    high = read_bound(text, tokens, at + 2)
    if low > high:
        problem = f"the bounds are reversed; write BETWEEN {show(tokens[at + 2])} AND {show(tokens[at])}"
        raise InputError(locate(text, tokens, at, problem))
    none: list[str] = []
    return _ReadTest(Test("range", name, negated, none, low, high), at + 3, 2)


def is_comparison(token: str) -> bool:
    return token in ["=", "==", "!=", "<>", "<", "<=", ">", ">="]


def read_test(text: str, tokens: list[str], at: int, negated: bool, most: int) -> _ReadTest:
    """Reads the test that starts at `tokens[at]`, with any operator. A list may have `most` values."""
    if tokens[at] != "" and is_comparison(tokens[at + 1]):
        return _read_comparison(text, tokens, at, negated, is_value(tokens[at]))
    name = read_name(text, tokens, at)
    verb = at + 2 if fold(tokens[at + 1]) == "not" else at + 1
    inverted = verb > at + 1
    word = fold(tokens[verb])
    if word == "in":
        return _read_list(text, tokens, verb + 1, name, negated != inverted, most)
    if word == "between":
        return _read_between(text, tokens, verb + 1, name, negated != inverted)
    if word == "is" and not inverted:
        wanted = fold(tokens[verb + 1]) == "not"
        last = verb + 2 if wanted else verb + 1
        if fold(tokens[last]) != "null":
            problem = f"expected NULL after IS but found {show(tokens[last])}; compare other values with ="
            raise InputError(locate(text, tokens, last, problem))
        none: list[str] = []
        return _ReadTest(Test("present", name, negated == wanted, none, 0.0, 0.0), last + 1, 0)
    if inverted:
        problem = f"expected IN or BETWEEN after NOT but found {show(tokens[verb])}"
    elif word in ["", ")", "and", "or"]:
        problem = f"{show(tokens[at])} is not a test by itself; write, for example, {show(tokens[at])} = TRUE"
        verb = at
    else:
        problem = f"expected =, !=, <, <=, >, >=, IN, BETWEEN or IS but found {show(tokens[verb])}"
    raise InputError(locate(text, tokens, verb, problem))


def _unwind(waiting: list[str], postfix: list[str], negated: bool, both: bool) -> None:
    """Emits the waiting AND of the innermost group, and with `both` its OR. Under a NOT the two trade places."""
    if waiting[-1] == "and":
        waiting.pop()
        postfix.append("or" if negated else "and")
    if both and waiting[-1] == "or":
        waiting.pop()
        postfix.append("and" if negated else "or")


def _shunt(text: str, tokens: list[str]) -> Rule:
    """Parses tokens by the shunting-yard algorithm, as TorchScript has no recursion."""
    tests: list[Test] = []
    postfix: list[str] = []
    waiting = ["("]  # the whole rule is a group
    negations = [False]  # whether each open group is under an odd number of NOTs
    openings: list[int] = []
    at, leaves, written = 0, 0, 0
    while at < len(tokens):
        # An operand: any NOTs and opening parentheses, then a test or a constant.
        nots = 0
        word = fold(tokens[at])
        while word == "not" or word == "(":
            if word == "not":
                nots += 1
            else:
                negations.append(negations[-1] != (nots % 2 == 1))
                openings.append(at)
                waiting.append("(")
                nots = 0
            if nots > limits.MAX_DEPTH or len(openings) > limits.MAX_DEPTH:
                problem = f"the rule nests more than {limits.MAX_DEPTH} deep; remove some parentheses or NOTs"
                raise InputError(locate(text, tokens, at, problem))
            at += 1
            word = fold(tokens[at])
        negated = negations[-1] != (nots % 2 == 1)
        if len(tokens) > limits.MAX_TOKENS + 1 and at + 2 * (limits.MAX_VALUES - written + 50) > limits.MAX_TOKENS:
            # The lexer has cut the rule short, and this test might reach the cut before it breaks another limit.
            problem = f"the rule has more than {limits.MAX_TOKENS} words, values and signs; shorten it"
            raise InputError(locate(text, tokens, limits.MAX_TOKENS, problem, guess=False))
        leaves += 1
        if leaves > limits.MAX_TESTS:
            problem = f"the rule has more than {limits.MAX_TESTS} tests; gather values into lists with IN"
            raise InputError(locate(text, tokens, at, problem))
        if (word == "true" or word == "false") and not is_comparison(tokens[at + 1]):
            postfix.append("true" if (word == "true") != negated else "false")
            at += 1
        else:
            step = read_test(text, tokens, at, negated, limits.MAX_VALUES - written)
            written += step.written
            if written > limits.MAX_VALUES:
                problem = f"the rule has more than {limits.MAX_VALUES} values; test for a group, not for its members"
                raise InputError(locate(text, tokens, at, problem))
            tests.append(step.test)
            postfix.append("test")
            at = step.end

        # What follows it: any closing parentheses, then AND, OR or the end.
        while tokens[at] == ")":
            if len(openings) == 0:
                raise InputError(locate(text, tokens, at, "this ) closes nothing; remove it, or add a ("))
            _unwind(waiting, postfix, negations.pop(), True)
            waiting.pop()
            openings.pop()
            at += 1
        word = fold(tokens[at])
        if word != "and" and word != "or" and word != "":
            raise InputError(locate(text, tokens, at, f"expected AND or OR but found {show(tokens[at])}"))
        _unwind(waiting, postfix, negations[-1], word != "and")
        waiting.append(word)
        at += 1
    if len(openings) > 0:
        raise InputError(locate(text, tokens, openings[-1], "this ( is never closed; add a )"))
    return Rule(tests, postfix)


def parse(text: str) -> Rule:
    """Parses a rule, where blank is TRUE. An InputError gives the position, and the caller adds the rule's source."""
    tokens = tokenize(text)
    return _shunt(text, tokens if len(tokens) > 1 else ["true", ""])
