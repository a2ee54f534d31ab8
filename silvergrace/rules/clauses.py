"""A rule as its author wrote it, to say which part of it failed. The parser keeps neither its words nor its NOTs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from silvergrace.limits import MAX_VALUES
from silvergrace.rules.comparisons import Test, is_comparison, read_test
from silvergrace.rules.interpreter import holds
from silvergrace.rules.lexer import spans, tokenize
from silvergrace.rules.values import fold

Attributes = Mapping[str, Sequence[str]]  # as `passes` takes them


class Clause(NamedTuple):
    """A part of a rule, with its text."""

    text: str
    kind: str  # "and", "or", "not", "test", "true" or "false"
    parts: tuple["Clause", ...] = ()
    test: Test | None = None

    def verdict(self, attributes: Attributes) -> bool | None:
        """True, false, or None for unknown."""
        if (test := self.test) is not None:
            values = attributes.get(test.attribute)
            opposite = test._replace(negated=not test.negated)
            return True if holds(test, values) else False if holds(opposite, values) else None
        if not self.parts:
            return self.kind == "true"
        verdicts = [part.verdict(attributes) for part in self.parts]
        if self.kind == "not":
            return None if verdicts[0] is None else not verdicts[0]
        decisive = self.kind == "or"
        return decisive if decisive in verdicts else None if None in verdicts else not decisive

    def failures(self, attributes: Attributes) -> Iterator["Clause"]:
        """The clauses that keep this one from being true.

        Under an OR they come from each branch, and under an AND from the parts that gave it its verdict. A NOT is taken
        whole, as its parts mean the opposite without it.
        """
        if self.kind not in ("and", "or"):
            yield self
            return
        verdict = self.verdict(attributes)
        for part in self.parts:
            if self.kind == "or" or part.verdict(attributes) is verdict:
                yield from part.failures(attributes)

    def tests(self) -> list[Test]:
        return [self.test] if self.test is not None else [test for part in self.parts for test in part.tests()]


def read_clauses(text: str, kinds: dict[str, str] | None = None) -> Clause:
    """The tree of a rule that `parse` accepts, and that is not blank."""
    return _Reader(text, kinds or {}).joined("or")


class _Reader:
    def __init__(self, text: str, kinds: dict[str, str]) -> None:
        self._kinds = kinds
        self._text, self._tokens, self._spans, self._at = text, tokenize(text), spans(text), 0

    def joined(self, word: str) -> Clause:
        first = self._at
        parts: list[Clause] = []
        while not parts or self._skip(word):
            parts.append(self.joined("and") if word == "or" else self._operand())
        return parts[0] if len(parts) == 1 else Clause(self._since(first), word, tuple(parts))

    def _operand(self) -> Clause:
        first, negated = self._at, False
        while self._skip("not"):
            negated = not negated
        at, word = self._at, fold(self._tokens[self._at])
        if self._skip("("):
            inner = self.joined("or")
            self._at += 1
        elif word in ("true", "false") and not is_comparison(self._tokens[at + 1]):
            self._at += 1
            inner = Clause(self._since(at), word)
        else:
            test, self._at, _ = read_test(self._text, self._tokens, at, False, MAX_VALUES, self._kinds)
            inner = Clause(self._since(at), "test", test=test)
        return Clause(self._since(first), "not", (inner,)) if negated else inner

    def _skip(self, word: str) -> bool:
        found = fold(self._tokens[self._at]) == word
        self._at += found
        return found

    def _since(self, first: int) -> str:
        return self._text[self._spans[first][0] : self._spans[self._at - 1][1]]
