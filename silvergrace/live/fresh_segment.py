"""A fresh segment: an index over some of the upserted items, with a vocabulary of its own.

Putting an item's content back as it was published rebuilds the segment that held it, which can take longer than another
edit.

A small upsert costs about the same however many came before it, except that about one in 500 also merges some segments,
and one in 16,000 merges them all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.columns import null_column
from silvergrace.catalog.reader.feeds import cell_numbers
from silvergrace.catalog.rows import typed_value
from silvergrace.config import Config
from silvergrace.indexing.boosts import range_lifts
from silvergrace.indexing.eligibility import build_eligibility
from silvergrace.indexing.read_back import read_keys
from silvergrace.indexing.strings import string_table
from silvergrace.indexing.trie import trie_nodes
from silvergrace.indexing.value import value_columns
from silvergrace.kernels.decode.beams import Nodes
from silvergrace.kernels.eligibility.gate_layout import TRUE
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.items.texts import TITLE_LENGTH
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.ranking.boost import boost_table
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.live.fresh_items import FreshItems
from silvergrace.runtime.encoding.filters import FilterPrograms
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.encoding.requests import FreshEncoding
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.runtime.encoding.users import UserValues
from silvergrace.runtime.id_slots import id_slots
from silvergrace.runtime.index import SEVERAL, Segment
from silvergrace.text.times import moment


def columns_after(previous: Segment, items: FreshItems) -> list[str]:
    """The columns of the next segment. The earlier ones keep their places, so that a cap names one everywhere."""
    return [*previous.filters.names, *sorted(items.columns.keys() - set(previous.filters.names))]


class FreshTrie:
    """One trie over the items of a fresh segment and of all those before it."""

    def __init__(self, sids: Tensor, first: int, earlier: "FreshTrie | None", boosts: Tensor) -> None:
        """`sids` [n, L] are sorted, and are those of the rows from `first` on. `boosts` [planes, n] are in logs."""
        keys = np.ascontiguousarray(sids.numpy(), ">i2").view(f"S{2 * sids.size(1)}")[:, 0]  # which sort as SIDs do
        rows = np.arange(first, first + len(keys), dtype=np.int32)
        by_position = boosts.numpy()
        if earlier is not None:
            places = earlier._keys.searchsorted(keys, "right")
            keys, rows = np.insert(earlier._keys, places, keys), np.insert(earlier.rows, places, rows)
            by_position = np.insert(earlier._boosts, places, by_position, 1)
        self._keys: np.ndarray = keys
        self._boosts: np.ndarray = by_position
        self.rows: np.ndarray = rows  # of the item at each position of the trie
        self.nodes: Nodes = trie_nodes(torch.from_numpy(keys.view(">i2").astype(np.int16)).view(-1, sids.size(1)))
        self.lifts = range_lifts(torch.from_numpy(by_position), self.nodes.items)


class FreshSegment(Segment):
    """Some upserted items, whose rows follow those of the published segment and of the `older` ones.

    What decides eligibility lies on the device. The rest waits on the host for `FreshBuffers.fill`.
    """

    def __init__(
        self,
        items: FreshItems,
        published: Segment,
        older: Sequence["FreshSegment"],
        pipeline: Pipeline,
        config: Config,
        device: torch.device,
    ) -> None:
        previous, order = older[-1] if older else published, torch.arange(len(items.rows))
        nulls = null_column(len(order))
        attributes = {name: items.table.attributes.get(name, nulls) for name in columns_after(previous, items)}
        table = dataclasses.replace(items.table, attributes=attributes)
        built = build_eligibility(table, items.rules.rules(items.rule_of), [order.numpy()], config)
        built.views[0].bloom.has_points |= published.eligibility.bloom.has_points  # so that it needs no other kernel
        self.items, self.replaced, self._published = items, np.zeros(len(order), bool), published
        self.first, self.end = previous.end, previous.end + 32 * built.views[0].words  # with its bitmap's spare bits
        self.ids = string_table(table.ids)
        self.positions, self.slots = TextIndex(self.ids), id_slots(self.ids, device, self.end - self.first)
        self.constraints, self.filters = built.encoder, FilterPrograms(built.encoder.compiler)
        self.values = value_columns(table, config, order)
        self.boosts = self._boosts(pipeline, device)
        self._groups: dict[str, np.ndarray] = {}  # of each column, by code
        self.groups = self._group_cells(built.views[0], older, published.filters)
        self.targeting, self.eligibility = built.targeting.to(device), _with_both_streams(built.views[0]).to(device)
        self._numbers: dict[str, tuple[Tensor, Tensor]] = {}
        self._place, users = len(older), UserValues(built.encoder)
        self.encoding = FreshEncoding(self.first, self.positions, users, self.filters, items.encodings.sids.numpy())
        self.trie: FreshTrie | None = None
        if items.encodings.sids.size(1):
            in_logs = self.boosts if pipeline.boost is None else self.boosts * pipeline.boost.beam_gain
            self.trie = FreshTrie(items.encodings.sids, self.first, older[-1].trie if older else None, in_logs)

    def constrain(self, request: PackedRequest) -> PackedRequest:
        return request.fresh[self._place]

    def read_column(self, name: str, positions: np.ndarray) -> list[str | None]:
        cells = [self.items.rows[position].values.get(name) for position in positions.tolist()]
        return [(keys[0] if len(keys) == 1 else SEVERAL) if keys else None for keys in cells]

    def read_field(self, name: str, positions: np.ndarray) -> list[Any]:
        rows = [self.items.rows[position] for position in positions.tolist()]
        if name in ("start", "end"):
            return [moment(row.flight()[name == "end"]) for row in rows]
        if name == "title":
            titles = self._published.titles([row.item_id for row in rows if row.content is None])
            return [(row.content.text if row.content else titles.get(row.item_id)) or None for row in rows]
        as_text = name == "targeting" or name in self._published.constraints.compiler.texts
        return [typed_value(row.values.get(name), as_text) for row in rows]

    def read_sids(self, positions: np.ndarray) -> list[list[int]]:
        return self.items.encodings.sids.numpy()[positions].tolist()

    def read_rule(self, position: int) -> str:
        return self.items.rows[position].targeting

    def titles(self, ids: list[str]) -> dict[str, str]:
        rows = [self.items.rows[position] for position in self.find(ids).tolist() if position >= 0]
        return {row.item_id: row.content.text[:TITLE_LENGTH] for row in rows if row.content is not None}

    def numbers_and_groups(self, name: str) -> tuple[Tensor, Tensor]:
        """On the device, each item's number in a column, or NaN, and its row of `groups`."""
        if name not in self._numbers:
            numbers = cell_numbers(self.items.table.attributes.get(name) or null_column(len(self.items.rows)))
            groups, device = self.groups[self.filters.names.index(name)], self.eligibility.literals.device
            self._numbers[name] = torch.from_numpy(numbers).to(device), groups.to(device)
        return self._numbers[name]

    def _boosts(self, pipeline: Pipeline, device: torch.device) -> Tensor:
        """The items' boosts [planes, items], as the publish would have given them. A model without any has no plane."""
        if (boost := pipeline.boost) is None:
            return torch.zeros(0, len(self.items.rows))
        if (value := pipeline.value) is not None:
            value = ValueModel(value.steps, value.operands, value.constants, self.values.to(device))
        entries = self.items.encodings.entries.to(device)
        return boost_table(boost.trend, boost.worth, value, pipeline.tasks, entries).cpu()

    def _group_cells(self, view: Eligibility, older: Sequence["FreshSegment"], published: FilterPrograms) -> Tensor:
        """A number for each cell's value, which is the same in every segment, for caps: int32 [columns, items].

        It is the value's code in the published catalog, or else one that the first segment to have it chose. It is -2
        for several values.
        """
        compiler = self.constraints.compiler
        cells = view.bloom.cells[: view.bloom.columns].transpose(1, 2).flatten(1)[:, : len(self.items.rows)].clone()
        bounds = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)]
        for column, name in enumerate(compiler.names):
            keys = read_keys(compiler, torch.arange(bounds[column], bounds[column + 1]))
            groups = published.codes(name, keys)
            for segment in (segment for segment in older if name in segment._groups):
                groups = np.where(groups >= 0, groups, segment._groups[name][segment.filters.codes(name, keys)])
            unused = published.size + self.first + np.arange(len(keys))
            self._groups[name] = np.append(np.where(groups >= 0, groups, unused), -1).astype(np.int32)
            found = torch.from_numpy(self._groups[name])[cells[column].clamp(min=-1)]
            cells[column] = found.masked_fill(cells[column] < -1, -2)
        return cells


def _with_both_streams(view: Eligibility) -> Eligibility:
    """Pads the view to a literal for rules and one for flights, so that the first of either compiles no new kernel."""
    spare = view.literals.new_full([2 - len(view.literals), 32, view.words], TRUE)
    return Eligibility(torch.cat([view.literals, spare]), view.bloom)
