"""The one rule parser. It is scriptable, as an artifact parses filters with nothing of ours installed."""

from typing import NamedTuple

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.rules.comparisons import Test, is_comparison, read_test
from silvergrace.rules.lexer import tokenize
from silvergrace.rules.messages import locate, show
from silvergrace.rules.spelling import check_spelling, may_lose_spelling
from silvergrace.rules.values import fold


class Rule(NamedTuple):
    """A rule with every NOT pushed down to its tests, so that two-valued logic decides whether it is true.

    Running `postfix` takes a stack of up to 2 * MAX_DEPTH + 3 verdicts.
    """

    tests: list[Test]
    postfix: list[str]  # "test" (the next of `tests`), "and", "or", "true", "false"


def _unwind(waiting: list[str], postfix: list[str], negated: bool, both: bool) -> None:
    """Emits the waiting AND of the innermost group, and with `both` its OR. Under a NOT the two trade places."""
    if waiting[-1] == "and":
        waiting.pop()
        postfix.append("or" if negated else "and")
    if both and waiting[-1] == "or":
        waiting.pop()
        postfix.append("and" if negated else "or")


def _shunt(text: str, tokens: list[str], kinds: dict[str, str], careful: bool, of_users: bool) -> Rule:
    """Parses tokens by the shunting-yard algorithm, as TorchScript has no recursion."""
    tests: list[Test] = []
    postfix: list[str] = []
    waiting = ["("]  # the whole rule is a group
    negations = [False]  # whether each open group is under an odd number of NOTs
    openings: list[int] = []
    at, leaves, circles, written = 0, 0, 0, 0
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
        leaves, start = leaves + 1, at
        if (word == "true" or word == "false") and not is_comparison(tokens[at + 1]):
            postfix.append("true" if (word == "true") != negated else "false")
            at += 1
        else:
            step = read_test(text, tokens, at, negated, limits.MAX_VALUES - written, kinds)
            written += step.written
            if written > limits.MAX_VALUES:
                problem = f"the rule has more than {limits.MAX_VALUES} values; test for a group, not for its members"
                raise InputError(locate(text, tokens, at, problem))
            if careful and step.test.attribute not in kinds:
                check_spelling(text, tokens, at, step.end, step.test, of_users)
            tests.append(step.test)
            postfix.append("test")
            at, circles = step.end, circles + int(step.test.kind == "circle")
        if circles > limits.MAX_CIRCLES:
            problem = f"the rule has more than {limits.MAX_CIRCLES} circles; join near ones into larger ones"
            raise InputError(locate(text, tokens, start, problem))
        if leaves - circles > limits.MAX_TESTS:
            problem = f"the rule has more than {limits.MAX_TESTS} tests; gather values into lists with IN"
            raise InputError(locate(text, tokens, start, problem))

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


def parse(text: str, kinds: dict[str, str] | None = None, stored: bool = False, of_users: bool = False) -> Rule:
    """Parses a rule, where blank is TRUE. An InputError gives the position, and the caller adds the rule's source.

    `kinds` has the declared types, by folded name. A rule that is `stored` in a file or a state was accepted once, and
    keeps the meaning that it had, even where it spells a version as a number. `of_users` is true of targeting.
    """
    tokens = tokenize(text)
    none: dict[str, str] = {}
    careful = not stored and may_lose_spelling(text)
    tokens = tokens if len(tokens) > 1 else ["true", ""]
    return _shunt(text, tokens, none if kinds is None else kinds, careful, of_users)
