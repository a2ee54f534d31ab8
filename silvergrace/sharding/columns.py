"""The columns of a whole set. An upsert may bring one to a single shard, which the others then take for null."""

from collections.abc import Iterable

from silvergrace.errors import InputError
from silvergrace.indexing.read_back import read_columns
from silvergrace.layers.codec.fields import check_fields
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_program import Fragment, constant
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.layers.codec.plan import wanted_cap
from silvergrace.request.parsing import Request
from silvergrace.rules.comparisons import Test
from silvergrace.runtime.encoding.owners import excluded_owners
from silvergrace.runtime.engine import Engine
from silvergrace.runtime.index import Prepared


def columns_in(engine: Engine) -> dict[str, bool]:
    """One shard's columns, and whether some published item has several values in each."""
    published = read_columns(engine.snapshot.segments[0].constraints.compiler)
    return {name: name in published and published[name].lists > 0 for name in engine.snapshot.columns()}


class SetColumns(FilterCompiler):
    """Refuses the requests that one catalog with all the shards' columns would. It compiles nothing."""

    def __init__(self, engine: Engine, shards: Iterable[dict[str, bool]]) -> None:
        local, lists = engine.module.codec.constraints.compiler, dict[str, bool]()
        for columns in shards:
            lists |= {name: listed or lists.get(name, False) for name, listed in columns.items()}
        super().__init__(
            list(lists), local.values, local.columns, local.numbers, local.signatures, local.kinds, local.texts
        )
        self._engine, self._lists = engine, list(lists.values())

    def prepare(self, request: Request) -> Prepared:
        """Checks and encodes a request to the set. Raises InputError for everything that can be wrong with it."""
        try:
            prepared = self._engine.prepare_parsed(request)
        except InputError:
            prepared = self._engine.prepare_parsed(request, lenient=True)
            try:
                self(request.filter)
            except InputError as error:
                raise InputError(f"field filter: {error}") from None
        if request.cap:
            self.single_valued(wanted_cap(request.cap, request.k)[1])
        if request.fields:
            check_fields(request.fields, self.names, self._engine.encoding.estimates, prepared.encoded.rank, False)
        excluded_owners(request, self.names)
        return prepared

    def _test(self, test: Test) -> Fragment:
        self._find_column(test.attribute)
        return constant(True)

    def _read_column(self, index: int) -> FilterColumn:
        return FilterColumn(0, 0, 0, 0, 0, self._lists[index], 0, index, -1, 0)
