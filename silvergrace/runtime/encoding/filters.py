"""FilterCompiler over arrays, with bounded caches of filters and of their tests."""

import copy
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from silvergrace.errors import InputError
from silvergrace.layers.codec.filter_program import Fragment, assemble, constant
from silvergrace.layers.codec.filter_rules import FilterColumn, FilterRules, column_prefix, form_prefix
from silvergrace.rules.comparisons import Test
from silvergrace.rules.kinds import has_spellings, normal_form
from silvergrace.rules.parser import Rule
from silvergrace.rules.schema import parse_filter
from silvergrace.runtime.encoding.keys import joined
from silvergrace.runtime.encoding.numbers import SortedNumbers
from silvergrace.runtime.encoding.parts import Cache, Part
from silvergrace.runtime.encoding.text_index import TextIndex

if TYPE_CHECKING:
    from silvergrace.layers.codec.filter import FilterCompiler

CACHED_FILTERS, CACHED_TESTS = 4096, 16_384
LONGEST_CACHED_FILTER = 2048  # characters
_MOST_CACHED_VALUES, _LONGEST_CACHED_TEST = 16, 256


class FilterTables(FilterRules, Part):
    """A FilterCompiler that reads its buffers as arrays."""

    def __init__(self, layer: "FilterCompiler") -> None:
        self.names, self.size = layer.names, len(layer.numbers)  # no column has more codes than `size`
        self.kinds = layer.kinds
        self._index = TextIndex(layer.values)
        self._columns = [FilterColumn(*fields) for fields in layer.columns.tolist()]
        self._numbers = layer.numbers.cpu().numpy()
        self._signatures = layer.signatures.cpu().numpy()
        # Fragments as plain tuples, which the garbage collector soon stops visiting.
        self._tests = Cache[tuple[object, ...], tuple[int, ...]](CACHED_TESTS)

    def codes(self, name: str, keys: list[str]) -> np.ndarray:
        """Each key's code in the cells that filters read (int32), or -1."""
        if name not in self.names:
            return np.full(len(keys), -1, np.int32)
        index = self.names.index(name)
        prefix, kind = column_prefix(index), self.kinds.get(name, "")
        if has_spellings(kind):
            prefix, keys = form_prefix(index), [normal_form(key, kind) for key in keys]
        return np.maximum(self._index.find([prefix + key for key in keys]) - self._columns[index].first, -1)

    def known_codes(self, column: int, keys: list[str]) -> np.ndarray:
        """The `codes` of the keys that the column at this place has."""
        return self._index.known(joined(keys, column_prefix(column))) - self._columns[column].first

    def keys(self, column: int, codes: np.ndarray) -> list[str]:
        """The keys that some codes stand for in the column at this place."""
        return self._index.read(np.add(codes, self._columns[column].first, dtype=np.int32), len(column_prefix(column)))

    def test(self, test: Test) -> Fragment:
        """Compiles a test. A filter that has never been seen is mostly made of tests that have."""
        kind, name, negated, values, low, high, circle, _ = test
        if len(values) > _MOST_CACHED_VALUES or circle:
            return self._test(test)
        if (kept := self._tests.get(key := (kind, name, negated, low, high, *values))) is not None:
            depth, verdict, *code = kept
            return Fragment(code, depth, bool(verdict))
        found = self._test(test)
        if sum(map(len, values)) <= _LONGEST_CACHED_TEST:
            self._tests.keep(key, (found.depth, found.verdict, *found.code))
        return found

    def _read_column(self, index: int) -> FilterColumn:
        return self._columns[index]

    def _read_values(self, keys: list[str]) -> list[int]:
        return self._index.known(keys).tolist()

    def _read_key(self, value: int) -> str:
        packed, offsets = self._index.strings()
        return packed[offsets[value] : offsets[value + 1]].tobytes().decode()

    def _read_span(self, column: FilterColumn, low: float, high: float) -> tuple[int, int]:
        numbers = self._numbers[column.first : column.first + column.numbers]
        return int(numbers.searchsorted(low)), int(numbers.searchsorted(high, "right"))

    def _read_signatures(self, ids: list[int]) -> list[list[int]]:
        return [self._signatures[value].tolist() for value in ids]


class FilterPrograms(Part):
    """Compiles filters for one segment, as it stands."""

    def __init__(self, layer: "FilterCompiler") -> None:
        self.tables = FilterTables(layer)
        self.names, self.size = self.tables.names, self.tables.size
        self._rewritten: dict[str, SortedNumbers] = {}

    def codes(self, name: str, keys: list[str]) -> np.ndarray:
        return self.tables.codes(name, keys)

    def numbers(self, name: str) -> SortedNumbers | None:
        """What the column's codes stand for, if they have been renumbered in place."""
        return self._rewritten.get(name)

    def rewritten(self, columns: Mapping[str, SortedNumbers]) -> "FilterPrograms":
        """The programs for the same segment, once these columns too have been renumbered in place."""
        programs = copy.copy(self)
        programs._rewritten = {**self._rewritten, **columns}
        return programs

    def program(self, rule: Rule, lenient: bool = False) -> list[int]:
        """The compiled filter. With `lenient`, a column that the segment lacks is null in every item."""
        tests = []
        for test in rule.tests:
            if (name := test.attribute) in self._rewritten:
                tests.append(self._rewritten[name].test(test, self.names.index(name)))
            elif lenient and name not in self.names:
                tests.append(constant(test.kind == "present" and test.negated))
            else:
                tests.append(self.tables.test(test))
        return assemble(rule.postfix, tests)


class CatalogFilters:
    """Compiles a filter for each of a catalog's segments, of which the last has every column."""

    def __init__(self, segments: list[FilterPrograms]) -> None:
        self.segments = segments
        self._cached = Cache[tuple[str, bool], list["array[int]"]](CACHED_FILTERS)

    def programs(self, text: str, lenient: bool = False) -> list["array[int]"]:
        """The programs, which requests share. With `lenient`, a column that the catalog lacks is null."""
        if (programs := self._cached.get((text, lenient))) is not None:
            return programs
        try:
            rule, last = parse_filter(text, self.segments[0].tables.kinds), self.segments[-1]
            programs = [array("i", one.program(rule, lenient or one is not last)) for one in self.segments]
        except InputError as error:
            raise InputError(f"field filter: {error}") from None
        return self._cached.keep((text, lenient), programs) if len(text) <= LONGEST_CACHED_FILTER else programs

    def cap_column(self, name: str, lenient: bool) -> int | None:
        """The place of a column that a cap may name. With `lenient`, it is None for one that the catalog lacks."""
        published, names = self.segments[0], self.segments[-1].names
        if name in published.names:  # an upsert's list in any other column must not fail everyone's requests
            published.tables.single_valued(name)
        elif name not in names and not lenient:
            self.segments[-1].tables.single_valued(name)
        return names.index(name) if name in names else None
