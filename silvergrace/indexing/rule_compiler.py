"""Compiles rule texts into a circuit of shared tests and AND gates. No rule is expanded to a normal form.

Python touches each rule only in `compile_chunk`, whose arguments and result can pass between processes. Those
start sooner because this imports no torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.errors import InputError
from silvergrace.indexing.ragged import Ragged, from_lengths
from silvergrace.kernels.eligibility.gate_layout import FALSE, FAN_IN, TRUE
from silvergrace.layers.codec.user_keys import key_prefixes
from silvergrace.rules.comparisons import Test
from silvergrace.rules.parser import Rule
from silvergrace.rules.schema import parse_targeting

CONSTANT, SET, CIRCLE, RANGE, GATE = range(5)  # the kinds of fact


@dataclass(frozen=True)
class Chunk:
    """A circuit with value ids of its own, whose facts are in the order in which they were made."""

    prefixes: pa.LargeStringArray  # of each value id
    values: pa.LargeStringArray
    kinds: np.ndarray  # of each fact
    levels: np.ndarray
    sets: Ragged
    range_slots: np.ndarray
    range_bounds: np.ndarray  # for versions, places among `versions`
    versions: list[str]
    circles: np.ndarray  # int32 [circles, 5]: each, and the value id that says its attribute is a point
    names: dict[int, str]  # the attribute of each such value id, and of each slot of versions
    forms: dict[str, str]  # as `TypedTests.kinds`
    gates: Ragged
    rules: np.ndarray


class BadRuleError(Exception):
    """A rule that cannot be compiled. The arguments are its index in its chunk and the message."""


class _Conjunction(NamedTuple):
    """An AND that has no gate yet, so that a chain of them becomes one gate. An OR is a negated AND of negations."""

    literals: list[int]
    negated: bool


class _Compiler:
    def __init__(self) -> None:
        self.ids: dict[tuple[str, str], int] = {("", ""): 0}
        self.kinds = [CONSTANT]
        self.levels = [0]
        self.sets: dict[tuple[str, tuple[str, ...]], int] = {}
        self.set_values: list[int] = []
        self.ranges: dict[tuple[int, float, float], int] = {}
        self.versions: dict[str, int] = {}
        self.circles: dict[tuple[int, ...], int] = {}
        self.names: dict[int, str] = {}
        self.forms: dict[str, str] = {}
        self.gates: dict[tuple[int, ...], int] = {}

    def _new_fact(self, kind: int, level: int = 0) -> int:
        self.kinds.append(kind)
        self.levels.append(level)
        return 2 * len(self.kinds) - 2

    def _set(self, prefix: str, values: Sequence[str] = ("",)) -> int:
        key = (prefix, tuple(sorted(values)))  # sorted, so that equal tests have equal ids across chunks too
        literal = self.sets.get(key)
        if literal is None:
            literal = self.sets[key] = self._new_fact(SET)
            ids = self.ids
            self.set_values += [ids.setdefault((prefix, value), len(ids)) for value in key[1]]
        return literal

    def _range(self, prefix: str, low: float, high: float) -> int:
        key = (self.ids.setdefault((prefix, ""), len(self.ids)), low, high)
        if key not in self.ranges:
            self.ranges[key] = self._new_fact(RANGE)
        return self.ranges[key]

    def _named_id(self, prefix: str, attribute: str) -> int:
        value = self.ids.setdefault((prefix, ""), len(self.ids))
        self.names[value] = attribute
        return value

    def _circle(self, key: tuple[int, ...]) -> int:
        if key not in self.circles:
            self.circles[key] = self._new_fact(CIRCLE)
        return self.circles[key]

    def _gate(self, literals: list[int]) -> int:
        if len(literals) == 1:
            return literals[0]
        key = tuple(sorted(set(literals) - {TRUE})) or (TRUE,)
        if len(key) == 1 or key[0] == FALSE:
            return key[0]
        if len(key) > FAN_IN:
            return self._gate([self._gate(list(key[i : i + FAN_IN])) for i in range(0, len(key), FAN_IN)])
        if key not in self.gates:
            self.gates[key] = self._new_fact(GATE, 1 + max([self.levels[literal >> 1] for literal in key]))
        return self.gates[key]

    def _test(self, test: Test) -> list[int]:
        """The literals whose AND is the test."""
        prefixes = key_prefixes(test.attribute)
        if test.kind == "present":
            return [self._set(prefixes.present) ^ test.negated]
        if test.form:
            self.forms[test.attribute] = test.form
        if test.kind == "in":
            hit, known = self._set(prefixes.value, test.values), prefixes.present
        elif test.kind == "circle":
            hit, known = self._circle((*test.circle, self._named_id(prefixes.point, test.attribute))), prefixes.point
        elif test.kind == "versions":
            self._named_id(prefixes.versions, test.attribute)
            low, stop = (self.versions.setdefault(bound, len(self.versions)) for bound in test.values)
            hit, known = self._range(prefixes.versions, low, stop), prefixes.versions
        else:
            hit, known = self._range(prefixes.numeric, test.low, test.high), prefixes.numeric
        return [self._set(known), hit ^ 1] if test.negated else [hit]

    def _inputs(self, operand: _Conjunction, negated: bool) -> list[int]:
        return operand.literals if operand.negated == negated else [self._gate(operand.literals) ^ 1]

    def add(self, rule: Rule) -> int:
        """Adds a rule, and gives its literal."""
        tests = iter(rule.tests)
        stack: list[_Conjunction] = []
        for step in rule.postfix:
            if step == "test":
                stack.append(_Conjunction(self._test(next(tests)), False))
            elif step in ("and", "or"):
                second, first, negated = stack.pop(), stack.pop(), step == "or"
                literals = self._inputs(first, negated)
                literals += self._inputs(second, negated)  # in place, as a chain may have thousands
                stack.append(_Conjunction(literals, negated))
            else:
                stack.append(_Conjunction([TRUE if step == "true" else FALSE], False))
        return self._gate(stack[0].literals) ^ stack[0].negated

    def chunk(self, rules: list[int]) -> Chunk:
        return Chunk(
            prefixes=pa.array([prefix for prefix, _ in self.ids], pa.large_string()),
            values=pa.array([value for _, value in self.ids], pa.large_string()),
            kinds=np.array(self.kinds, np.int8),
            levels=np.array(self.levels, np.int32),
            sets=from_lengths([len(values) for _, values in self.sets], self.set_values),
            range_slots=np.array([key[0] for key in self.ranges], np.int32),
            range_bounds=np.array([key[1:] for key in self.ranges], np.float64).reshape(-1, 2),
            versions=list(self.versions),
            circles=np.array(list(self.circles), np.int32).reshape(-1, 5),
            names=self.names,
            forms=self.forms,
            gates=from_lengths([len(gate) for gate in self.gates], [input for gate in self.gates for input in gate]),
            rules=np.array(rules, np.int32),
        )


def compile_chunk(texts: pa.LargeStringArray, declared: Mapping[str, str], stored: bool = False) -> Chunk:
    """Compiles rules. Raises BadRuleError for the first that does not parse, or fit the `declared` attributes."""
    compiler = _Compiler()
    rules = []
    for index, text in enumerate(texts.to_pylist()):
        try:
            rule = parse_targeting(text, declared, stored)
        except InputError as error:
            raise BadRuleError(index, str(error)) from None
        rules.append(compiler.add(rule))
    return compiler.chunk(rules)
