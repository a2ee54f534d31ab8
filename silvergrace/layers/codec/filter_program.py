"""Joins compiled tests into one program, in the order that needs the least stack."""

from typing import NamedTuple

from silvergrace.errors import InputError
from silvergrace.kernels.eligibility import bloom_program as layout


class Fragment(NamedTuple):
    """Instructions that push one word of verdicts. With none, it is the constant `verdict`."""

    code: list[int]
    depth: int  # the stack it needs; 0 for a lone test, which can join the top without a push
    verdict: bool


def constant(verdict: bool) -> Fragment:
    code: list[int] = []
    return Fragment(code, 0, verdict)


def instruction(
    op: int, known: int, column: int, exact: list[int], signatures: list[list[int]], codes: list[int], span: list[int]
) -> Fragment:
    """The instruction of one test. `span` is its LOW and HIGH."""
    code = [op, layout.PUSH, known, column, len(exact), len(signatures), len(codes)] + span + exact
    for signature in signatures:
        code.extend(signature)
    return Fragment(code + codes, 0, False)


def _rank(fragment: Fragment) -> int:
    """Which fragment runs first: the deeper, or else a test of planes, as that spares the other its cells."""
    return 2 * fragment.depth + int(fragment.code[layout.OP] == layout.PLANES)


def join(first: Fragment, second: Fragment, operator: int) -> Fragment:
    """The AND or the OR of two fragments, both of which it consumes."""
    if len(first.code) == 0:
        return second if first.verdict == (operator == layout.AND) else first
    if len(second.code) == 0:
        return first if second.verdict == (operator == layout.AND) else second
    if _rank(second) > _rank(first):
        first, second = second, first
    if second.depth == 0:
        second.code[layout.JOIN] = operator
    else:
        second.code.extend([layout.POP, operator])
    first.code.extend(second.code)
    return Fragment(first.code, max(first.depth, second.depth + 1), False)


def assemble(postfix: list[str], tests: list[Fragment]) -> list[int]:
    """The program of a rule whose tests are compiled. It is empty if everything passes."""
    stack: list[Fragment] = []
    taken = 0
    for step in postfix:
        if step == "test":
            stack.append(tests[taken])
            taken += 1
        elif step == "and" or step == "or":
            second = stack.pop()
            stack.append(join(stack.pop(), second, layout.AND if step == "and" else layout.OR))
        else:
            stack.append(constant(step == "true"))
    whole = stack.pop()
    if whole.depth > layout.STACK:  # which takes tests of two instructions
        raise InputError("the filter has too many tests; gather values into lists with IN")
    if len(whole.code) == 0:
        if whole.verdict:
            return whole.code
        none: list[int] = []
        no_signatures: list[list[int]] = []
        whole = instruction(layout.PLANES, -1, 0, none, no_signatures, none, [0, 0])
    return [1 + len(whole.code)] + whole.code
