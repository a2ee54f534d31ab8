"""Compiles rule texts into a circuit of shared tests and AND gates. No rule is expanded to a normal form.

Python touches each rule only in `compile_chunk`, whose arguments and result can pass between processes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.catalog.reader.cells import repeats
from silvergrace.errors import InputError
from silvergrace.indexing.ragged import Ragged, concatenate, distinct_rows, from_lengths
from silvergrace.indexing.strings import join_keys, value_table
from silvergrace.kernels.eligibility.targeting_gates import FALSE, FAN_IN, TRUE
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.codec.user_keys import key_prefixes
from silvergrace.rules.parser import Rule, Test, parse
from silvergrace.rules.schema import check_rule

_CONSTANT, _SET, _RANGE, _GATE = range(4)


@dataclass(frozen=True)
class Circuit:
    """Rules as plain arrays, on any one device.

    Fact 0 is false; the set tests, the range tests and the gates follow in that order. A literal is a fact times 2,
    plus 1 if it is negated. Value id 0 is taken: it is the time's slot.
    """

    attributes: Tensor  # int32 [value ids]: a number for each one's attribute, or -1 for a pseudo-value
    set_offsets: Tensor  # int64 [set tests + 1] into `set_values`
    set_values: Tensor  # int32: a test is true if the user has any of its values
    range_slots: Tensor  # int32 [range tests]
    range_bounds: Tensor  # float64 [range tests, 2], closed
    gate_offsets: Tensor  # int64 [gates + 1] into `gate_literals`, at most FAN_IN for a gate
    gate_literals: Tensor  # int32
    gate_levels: Tensor  # int32 [gates]: from 1, and above that of every gate that it reads
    rules: Tensor  # int32 [rules], literals

    def to(self, device: torch.device) -> "Circuit":
        return Circuit(*(tensor.to(device) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Chunk:
    """A circuit with value ids of its own, whose facts are in the order in which they were made."""

    prefixes: pa.LargeStringArray  # of each value id
    values: pa.LargeStringArray
    kinds: np.ndarray  # of each fact
    levels: np.ndarray
    sets: Ragged
    range_slots: np.ndarray
    range_bounds: np.ndarray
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
        self.kinds = [_CONSTANT]
        self.levels = [0]
        self.sets: dict[tuple[str, tuple[str, ...]], int] = {}
        self.set_values: list[int] = []
        self.ranges: dict[tuple[int, float, float], int] = {}
        self.gates: dict[tuple[int, ...], int] = {}

    def _new_fact(self, kind: int, level: int = 0) -> int:
        self.kinds.append(kind)
        self.levels.append(level)
        return 2 * len(self.kinds) - 2

    def _set(self, prefix: str, values: Sequence[str] = ("",)) -> int:
        key = (prefix, tuple(sorted(values)))  # sorted, so that equal tests have equal ids across chunks too
        literal = self.sets.get(key)
        if literal is None:
            literal = self.sets[key] = self._new_fact(_SET)
            ids = self.ids
            self.set_values += [ids.setdefault((prefix, value), len(ids)) for value in key[1]]
        return literal

    def _range(self, prefix: str, low: float, high: float) -> int:
        key = (self.ids.setdefault((prefix, ""), len(self.ids)), low, high)
        if key not in self.ranges:
            self.ranges[key] = self._new_fact(_RANGE)
        return self.ranges[key]

    def _gate(self, literals: list[int]) -> int:
        if len(literals) == 1:
            return literals[0]
        key = tuple(sorted(set(literals) - {TRUE})) or (TRUE,)
        if len(key) == 1 or key[0] == FALSE:
            return key[0]
        if len(key) > FAN_IN:
            return self._gate([self._gate(list(key[i : i + FAN_IN])) for i in range(0, len(key), FAN_IN)])
        if key not in self.gates:
            self.gates[key] = self._new_fact(_GATE, 1 + max([self.levels[literal >> 1] for literal in key]))
        return self.gates[key]

    def _test(self, test: Test) -> list[int]:
        """The literals whose AND is the test."""
        prefixes = key_prefixes(test.attribute)
        if test.kind == "present":
            return [self._set(prefixes.present) ^ test.negated]
        if test.kind == "in":
            hit, known = self._set(prefixes.value, test.values), prefixes.present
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
                stack.append(_Conjunction(self._inputs(first, negated) + self._inputs(second, negated), negated))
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
            gates=from_lengths([len(gate) for gate in self.gates], [input for gate in self.gates for input in gate]),
            rules=np.array(rules, np.int32),
        )


def compile_chunk(texts: pa.LargeStringArray, declared: Mapping[str, str]) -> Chunk:
    """Compiles rules. Raises BadRuleError for the first that does not parse, or fit the `declared` attributes."""
    compiler = _Compiler()
    rules = []
    for index, text in enumerate(texts.to_pylist()):
        try:
            rule = parse(text)
            check_rule(rule, declared)
        except InputError as error:
            raise BadRuleError(index, str(error)) from None
        rules.append(compiler.add(rule))
    return compiler.chunk(rules)


def _translate(literals: np.ndarray, facts: np.ndarray) -> np.ndarray:
    """The literals, after each fact f has become `facts[f]`."""
    return facts[literals >> 1] * 2 + (literals & 1)


def _split(joined: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(joined, np.cumsum(sizes)[:-1])


def merge_chunks(chunks: Sequence[Chunk]) -> tuple[Circuit, ValueTable]:
    """One circuit, with the rules in the order of the chunks and equal tests shared."""
    prefixes = pa.concat_arrays([chunk.prefixes for chunk in chunks])
    values = pa.concat_arrays([chunk.values for chunk in chunks])
    joined_ids = join_keys(prefixes, values).dictionary_encode().indices.to_numpy()
    firsts = np.flatnonzero(~repeats(joined_ids))
    ids = _split(joined_ids, [len(chunk.values) for chunk in chunks])

    sets, set_of = distinct_rows(
        concatenate([Ragged(chunk.sets.offsets, mapping[chunk.sets.values]) for chunk, mapping in zip(chunks, ids)])
    )
    ranges, range_of = np.unique(
        np.concatenate([np.column_stack([mapping[c.range_slots], c.range_bounds]) for c, mapping in zip(chunks, ids)]),
        axis=0,
        return_inverse=True,
    )
    kinds = np.concatenate([chunk.kinds for chunk in chunks])
    assert len(kinds) < 2**30
    levels = np.concatenate([chunk.levels for chunk in chunks])[kinds == _GATE]
    joined_facts = np.zeros(len(kinds), np.int32)
    joined_facts[kinds == _SET] = 1 + set_of
    joined_facts[kinds == _RANGE] = len(sets.offsets) + range_of.reshape(-1)
    joined_facts[kinds == _GATE] = len(sets.offsets) + len(ranges) + np.arange(len(levels))
    facts = _split(joined_facts, [len(chunk.kinds) for chunk in chunks])
    gates = concatenate(
        [Ragged(c.gates.offsets, _translate(c.gates.values, mapping)) for c, mapping in zip(chunks, facts)]
    )
    rules = np.concatenate([_translate(chunk.rules, mapping) for chunk, mapping in zip(chunks, facts)])

    arrays = (*sets, ranges[:, 0].astype(np.int32), ranges[:, 1:].copy(), *gates, levels, rules)
    prefixes = prefixes.take(firsts)
    real = pc.ends_with(prefixes, key_prefixes("").value).to_numpy(zero_copy_only=False)
    attributes = np.where(real, prefixes.dictionary_encode().indices.to_numpy(), -1)
    return Circuit(*map(torch.from_numpy, (attributes, *arrays))), value_table(prefixes, values.take(firsts))
