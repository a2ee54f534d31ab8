"""FilterCompiler over arrays, with a bounded cache of the filters seen last."""

import copy
from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np

from silvergrace.errors import InputError
from silvergrace.indexing.number_column import NumberColumn, RewrittenCompiler
from silvergrace.layers.codec.filter import FilterColumn, FilterCompiler, column_prefix
from silvergrace.layers.codec.filter_program import Fragment, constant
from silvergrace.rules.parser import Test
from silvergrace.runtime.encoding.text_index import TextIndex

CACHED_FILTERS, LONGEST_CACHED_FILTER = 4096, 2048


class _ArrayCompiler(RewrittenCompiler):
    """A FilterCompiler that reads its buffers as arrays."""

    lacking_is_null = False

    def __init__(self, layer: FilterCompiler) -> None:
        super().__init__(layer, {})
        self._index = TextIndex(layer.values)
        self._columns = [FilterColumn(*fields) for fields in layer.columns.tolist()]
        self._numbers = layer.numbers.cpu().numpy()
        self._signatures = layer.signatures.cpu().numpy()

    def codes(self, name: str, keys: list[str]) -> np.ndarray:
        """Each key's code in the column (int32), or -1."""
        if name not in self.names:
            return np.full(len(keys), -1, np.int32)
        index = self.names.index(name)
        prefix = column_prefix(index)
        return np.maximum(self._index.find([prefix + key for key in keys]) - self._columns[index].first, -1)

    def _test(self, test: Test) -> Fragment:
        if self.lacking_is_null and test.attribute not in self.names:
            return constant(test.kind == "present" and test.negated)
        return super()._test(test)

    def _read_column(self, index: int) -> FilterColumn:
        return self._columns[index]

    def _read_values(self, keys: list[str]) -> list[int]:
        return self._index.known(keys).tolist()

    def _read_span(self, column: FilterColumn, low: float, high: float) -> tuple[int, int]:
        numbers = self._numbers[column.first : column.first + column.numbers]
        return int(numbers.searchsorted(low)), int(numbers.searchsorted(high, "right"))

    def _read_signatures(self, ids: list[int]) -> list[list[int]]:
        return [self._signatures[value].tolist() for value in ids]


def _compile(strict: _ArrayCompiler, other: _ArrayCompiler, text: str, lenient: bool) -> np.ndarray:
    program = np.array((other if lenient else strict).forward(text), np.int32)
    program.flags.writeable = False  # requests share it
    return program


class FilterPrograms:
    """Compiles filters for one catalog, and caches the short ones."""

    def __init__(self, layer: FilterCompiler) -> None:
        self.names, self.size = layer.names, len(layer.numbers)  # no column has more codes than `size`
        self._use(_ArrayCompiler(layer))

    def rewritten(self, columns: Mapping[str, NumberColumn]) -> "FilterPrograms":
        """The programs for the same catalog, once these columns have been changed in place."""
        programs, compiler = copy.copy(self), copy.copy(self.compiler)
        compiler.rewritten = columns
        programs._use(compiler)
        return programs

    def _use(self, compiler: _ArrayCompiler) -> None:
        self.compiler = compiler
        lenient = copy.copy(compiler)
        lenient.lacking_is_null = True
        self.codes, self._compile = compiler.codes, partial(_compile, compiler, lenient)
        self._cached = lru_cache(CACHED_FILTERS)(self._compile)

    def program(self, text: str, lenient: bool = False) -> np.ndarray:
        """The compiled filter. With `lenient`, a column that the catalog lacks is null in every item."""
        try:
            return (self._cached if len(text) <= LONGEST_CACHED_FILTER else self._compile)(text, lenient)
        except InputError as error:
            raise InputError(f"field filter: {error}") from None
