"""Changes the numbers of published items where they lie: in the filters' cells, the value model and the boosts.

All that a change calls for is computed beside what serves, and then copied into the buffers that the CUDA graphs read.

A column that has a number written as text, such as `007`, or an integer too long for a float64, does not change in
place.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.column_names import OWNERS
from silvergrace.catalog.feed import value_number
from silvergrace.catalog.rows import Values, differing_columns
from silvergrace.config import Config
from silvergrace.indexing.bloom import stripe
from silvergrace.indexing.boosts import BoostSummaries, Write
from silvergrace.indexing.number_column import NumberColumn, RewrittenCompiler, read_number_column
from silvergrace.indexing.read_back import read_columns
from silvergrace.indexing.value import formula_cells, formula_columns
from silvergrace.layers.codec.constraints import ConstraintEncoder
from silvergrace.layers.ranking.boost import boost_table
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.live.fresh_buffers import FreshBuffers
from silvergrace.live.published import PublishedItems
from silvergrace.runtime.encoding.numbers import SortedNumbers
from silvergrace.runtime.engine import Engine

Cells = tuple[np.ndarray, np.ndarray]  # distinct rows, and their numbers with NaN for null


class Rewrite(NamedTuple):
    """New numbers for some published items, ready to be committed."""

    columns: dict[str, NumberColumn]
    writes: list[Write]  # to the published buffers
    rows: Tensor | None = None  # of the items whose value changes
    values: Tensor | None = None  # their columns in the value model
    boosts: Tensor | None = None  # and their boosts under the formula
    numbers: Mapping[str, SortedNumbers] = {}  # of the columns whose codes change, for filters


class InPlaceColumns:
    """One engine's published columns of numbers. Only the thread that prepares edits may use it."""

    def __init__(self, engine: Engine, items: PublishedItems, config: Config) -> None:
        self._engine, self._items, self._pipeline = engine, items, engine.module.pipeline
        self._segment, self._compiler = engine.snapshot.segments[0], engine.module.codec.constraints.compiler
        self._formula = formula_columns(config)
        self._summaries = BoostSummaries(self._pipeline)
        self._stream = torch.cuda.Stream(engine.device) if engine.device.type == "cuda" else None
        self._published: dict[str, NumberColumn | None] = {}
        self._rewritten: dict[str, NumberColumn] = {}
        marks, columns = config.columns.marks(config.columns.items), read_columns(self._compiler)
        encoded = [] if (encoder := engine.module.item_encoder) is None else encoder.content.columns()
        self.candidates = {name for name in columns if not (marks.get(name) or columns[name].lists)}
        self.candidates -= {*OWNERS, *encoded}

    def published(self, name: str) -> NumberColumn | None:
        """A column as it was published, or None if it cannot change in place."""
        if name in self.candidates and name not in self._published:
            with self._beside_requests():
                bloom, count = self._segment.eligibility.bloom, self._segment.ids.size()
                self._published[name] = column = read_number_column(self._compiler, bloom, name, count)
            if column is not None:
                self._items.keep(name, column)
        return self._published.get(name)

    def served(self, name: str) -> NumberColumn | None:
        return self._rewritten.get(name) or self.published(name)

    def differences(self, values: Values, indexed: Values) -> dict[str, float] | None:
        """The numbers by which an item's row differs from its published one, or None if more than such numbers do."""
        numbers = {}
        for name in differing_columns(values, indexed):
            if (number := value_number(values.get(name))) is None or self.published(name) is None:
                return None
            numbers[name] = number
        return numbers

    def cells_of(self, rows: np.ndarray, differences: list[dict[str, float]]) -> Iterator[tuple[str, Cells]]:
        """The cells that give items their published rows, with these `differences`."""
        for name in set(self._rewritten).union(*differences) if differences else ():
            column = self.published(name)
            assert column is not None
            numbers = [some.get(name, number) for some, number in zip(differences, column.cells(rows).tolist())]
            yield name, (rows, np.array(numbers, np.float64))

    def prepare(self, parts: Iterable[tuple[str, Cells]]) -> Rewrite | None:
        """What it takes to write cells, each of which comes once. It is None if they hold those numbers already."""
        by_column: dict[str, list[Cells]] = {}
        for name, cells in parts:
            by_column.setdefault(name, []).append(cells)
        changed = {}
        for name, some in by_column.items():
            rows, numbers = map(np.concatenate, zip(*some))
            served = self._column(name).cells(rows)
            if (differs := (served != numbers) & ~(np.isnan(served) & np.isnan(numbers))).any():
                changed[name] = rows[differs], numbers[differs]
        if not changed:
            return None
        rewrite, renumbered = self._rewrite(changed), {}
        for name, column in rewrite.columns.items():
            if name not in self._rewritten or column.numbers is not self._rewritten[name].numbers:
                renumbered[name] = SortedNumbers(column.host_numbers())
        return rewrite._replace(numbers=renumbered)

    def commit(self, rewrite: Rewrite, buffers: Iterable[FreshBuffers]) -> None:
        """Writes it, also into the `buffers` that copy ours. The caller holds the engine's lock, in `running`.

        Filters that were compiled before are now wrong, so a new snapshot must follow.
        """
        for target, places, source in rewrite.writes:
            target.copy_(source) if places is None else target.index_copy_(0, places, source)
        value, boost = self._pipeline.value, self._pipeline.boost
        ours = None if value is None else value.columns, None if boost is None else boost.table
        for values, boosts in (ours, *((one.values, one.boosts) for one in buffers)):
            if rewrite.rows is not None and values is not None and rewrite.values is not None:
                values.index_copy_(1, rewrite.rows, rewrite.values)
            if rewrite.rows is not None and boosts is not None and rewrite.boosts is not None:
                boosts[-1].index_copy_(0, rewrite.rows, rewrite.boosts)
        self._rewritten = self._rewritten | rewrite.columns
        segment = self._segment
        segment.filters = segment.filters.rewritten(rewrite.numbers)
        segment.constraints = ConstraintEncoder(
            segment.constraints.values,
            RewrittenCompiler(self._compiler, self._rewritten),
            *segment.constraints.typed_tests(),
        )

    def warmup(self) -> None:
        """Reads the formula's columns, and prepares a change of each, so that the first feed waits for neither."""
        for name in {step.name for step in self._formula if self.published(step.name)}:
            self._rewrite({name: (np.zeros(1, np.int32), np.array([1e30]))})

    def _column(self, name: str) -> NumberColumn:
        column = self.served(name)
        assert column is not None
        return column

    def _rewrite(self, changed: Mapping[str, Cells]) -> Rewrite:
        pipeline, columns, writes = self._pipeline, {}, list[Write]()
        served = {name: self._column(name) for name in changed}
        with self._beside_requests():
            rows = {name: self._on_device(cells[0]).long() for name, cells in changed.items()}
            for name, (_, numbers) in changed.items():
                columns[name] = column = served[name].changed(rows[name], self._on_device(numbers))
                index = self._compiler.names.index(name)
                writes.append(Write(pipeline.eligibility.bloom.cells[index], None, stripe(column.codes, -1)))
                if (generator := pipeline.generator) is not None:
                    by_position = stripe(column.codes.index_select(0, generator.trie.rows), -1)
                    writes.append(Write(generator.eligibility.bloom.cells[index], None, by_position))
            read = {place: step for place, step in enumerate(self._formula) if step.name in changed}
            if not read or (value := pipeline.value) is None:
                return Rewrite(columns, writes)
            valued = torch.cat([rows[step.name] for step in read.values()]).unique()
            values = value.columns.index_select(1, valued)
            for place, step in read.items():
                cells = self._on_device(formula_cells(changed[step.name][1], step)).float()
                values[place].index_copy_(0, torch.searchsorted(valued, rows[step.name]), cells)
            if (boost := pipeline.boost) is None or boost.worth is None:
                return Rewrite(columns, writes, valued, values)
            entries = pipeline.cache.entries[valued] if len(pipeline.cache.entries) else torch.zeros_like(valued)
            value = ValueModel(value.steps, value.operands, value.constants, values)
            boosts = boost_table(boost.trend, boost.worth, value, pipeline.tasks, entries)[-1]
            return Rewrite(columns, writes + self._summaries.changed(valued, boosts), valued, values, boosts)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._engine.device)

    @contextmanager
    def _beside_requests(self) -> Iterator[None]:
        """Works on a stream of its own, where reading a result does not wait for a batch, and finishes that work.

        It first waits for the last commit, which writes what this reads, and reads memory that this may reuse.
        """
        with self._engine.snapshot.executor.running():
            if self._stream is None:
                yield
                return
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()
