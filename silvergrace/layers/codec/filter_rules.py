"""How a filter becomes a program for the Bloom index, for both codecs."""

import difflib
from typing import NamedTuple

from silvergrace.errors import InputError
from silvergrace.kernels.eligibility import bloom_program as layout
from silvergrace.layers.codec.filter_program import Fragment, assemble, constant, instruction
from silvergrace.machine import torchscript
from silvergrace.rules.comparisons import Test
from silvergrace.rules.kinds import normal_form
from silvergrace.rules.messages import show
from silvergrace.rules.schema import parse_filter


class FilterColumn(NamedTuple):
    """What the host knows of a column. Its values' codes count from 0, the numbers first and in order.

    Where values have several spellings, the codes are in the order of their normal forms. Filters and caps read cells
    that hold the first code of each form, and the spellings lie in more cells, after those of all the columns.
    """

    first: int  # the value id of code 0
    numbers: int  # how many of its values are numbers, or else versions
    present: int  # the plane of the items that are not null
    numeric: int  # and of those whose values are all numbers
    bloom: int  # its exact planes come before this one, and its Bloom planes from it on
    lists: int  # 1 if some item has several values
    collides: int  # 1 if an item can hit the signature of a value that it lacks
    spelt: int  # the place among the cells of its values as they were spelt
    points: int  # and of its points' x, which y and z follow; or -1 if no item's value is a point
    located: int  # the plane of the items whose value is one


def column_prefix(column: int) -> str:
    """What comes before a value of that column in the value table."""
    return f"{column}="


def form_prefix(column: int) -> str:
    """And before a normal form, which finds the first code that has it."""
    return f"{column}~"


class FilterRules:
    """The methods of a `FilterCompiler`, but for the five that read its tables."""

    __constants__ = ("MAX_PLANES", "MAX_LISTED")
    MAX_PLANES = 96  # a test that would read more searches the cells, which are as wide as 32 planes
    MAX_LISTED = 8  # a range that spans no more values is a list of them

    names: list[str]
    kinds: dict[str, str]

    def forward(self, text: str) -> list[int]:
        """The filter's program, which is empty if everything passes."""
        if text == "":
            nothing: list[int] = []
            return nothing
        rule = parse_filter(text, self.kinds)
        return assemble(rule.postfix, [self._test(test) for test in rule.tests])

    def single_valued(self, name: str) -> int:
        """The place of a column in which no item has several values, for a cap. `name` is folded."""
        if name not in self.names:
            raise InputError("field cap: " + self._no_column(name))
        index = self.names.index(name)
        if self._read_column(index).lists > 0:
            raise InputError(f"field cap: some items have several values of {show(name)}. Cap by a column with one.")
        return index

    def _find_column(self, name: str) -> int:
        if name not in self.names:
            raise InputError(self._no_column(name))
        return self.names.index(name)

    def _no_column(self, name: str) -> str:
        listed = ", ".join([show(one) for one in self.names[:30]]) + (", ..." if len(self.names) > 30 else "")
        advice = "its columns are " + listed if len(self.names) > 0 else "it has none to filter on"
        if not torchscript.is_scripting():
            near = difflib.get_close_matches(name, self.names, n=1)
            advice = f"did you mean {near[0]}?" if near else advice
        return f"the catalog has no column {show(name)}; {advice}"

    def _test(self, test: Test) -> Fragment:
        index = self._find_column(test.attribute)
        column = self._read_column(index)
        none: list[int] = []
        no_signatures: list[list[int]] = []
        if test.kind == "present":
            known = 0 if test.negated else -1
            return instruction(layout.PLANES, known, index, [column.present], no_signatures, none, [0, 0])
        if test.kind == "in":
            prefix = column_prefix(index) if test.form == "" else form_prefix(index)
            codes: dict[int, bool] = {}  # in TorchScript a list may name one value in two spellings
            for value in self._read_values([prefix + value for value in test.values]):
                if value >= 0:
                    codes[value - column.first] = True
            return self._any_of(sorted(codes.keys()), index, column, column.present if test.negated else -1)
        if test.kind == "circle":
            if column.points < 0:
                return constant(False)
            known, x, radius = column.located if test.negated else -1, test.circle[0], test.circle[3]
            span = [x - radius, x + radius]
            return instruction(layout.CIRCLE, known, column.points, none, no_signatures, test.circle, span)
        known = column.numeric if test.negated else -1
        if test.kind == "versions":
            low, stop = self._versions_below(column, test.values[0]), self._versions_below(column, test.values[1])
        else:
            low, stop = self._read_span(column, test.low, test.high)
        if stop - low <= self.MAX_LISTED:
            return self._any_of(list(range(low, stop)), index, column, known)
        op = layout.SEARCH if column.lists > 0 else layout.INTERVAL
        return instruction(op, known, index, none, no_signatures, none, [low, stop - 1])

    def _versions_below(self, column: FilterColumn, bound: str) -> int:
        """How many of the column's codes are versions that sort before `bound`."""
        low, high = 0, column.numbers
        while low < high:
            middle = (low + high) // 2
            form = normal_form(self._read_key(column.first + middle).partition("=")[2], "version")
            low, high = (middle + 1, high) if form < bound else (low, middle)
        return low

    def _any_of(self, codes: list[int], index: int, column: FilterColumn, known: int) -> Fragment:
        """The test that an item has one of `codes`, which are sorted."""
        if len(codes) == 0 and known < 0:
            return constant(False)
        exact: list[int] = []
        signatures: list[list[int]] = []
        rare: list[int] = []
        if len(codes) <= self.MAX_PLANES:
            rows = self._read_signatures([column.first + code for code in codes])
            for code, planes in zip(codes, rows):
                if planes[0] < column.bloom:
                    exact.append(planes[0])
                else:
                    signatures.append(planes)
                    if column.collides > 0:
                        rare.append(code)
            if len(exact) + sum([len(signature) for signature in signatures]) <= self.MAX_PLANES:
                span = [rare[0], rare[-1]] if len(rare) > 0 else [0, 0]
                return instruction(layout.PLANES, known, index, exact, signatures, rare, span)
        return instruction(layout.SEARCH, known, index, exact[:0], signatures[:0], codes, [codes[0], codes[-1]])

    def _read_column(self, index: int) -> FilterColumn:
        raise NotImplementedError

    def _read_values(self, keys: list[str]) -> list[int]:
        """The keys' value ids. Each that it lacks is -1, or is left out."""
        raise NotImplementedError

    def _read_key(self, value: int) -> str:
        raise NotImplementedError

    def _read_span(self, column: FilterColumn, low: float, high: float) -> tuple[int, int]:
        """The first code in the bounds, and the first above them."""
        raise NotImplementedError

    def _read_signatures(self, ids: list[int]) -> list[list[int]]:
        raise NotImplementedError
