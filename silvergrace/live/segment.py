"""The fresh segment: an index over the upserted items alone, with a vocabulary of its own."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.config import Config
from silvergrace.encoding.filters import FilterPrograms
from silvergrace.encoding.requests import Reading, RequestEncoding
from silvergrace.encoding.text_index import TextIndex, joined
from silvergrace.encoding.users import UserEncoding
from silvergrace.indexing.eligibility import build_eligibility
from silvergrace.indexing.strings import string_table
from silvergrace.indexing.trie import build_trie
from silvergrace.indexing.value import value_columns
from silvergrace.items.selection import null_column
from silvergrace.kernels.targeting_gates import TRUE
from silvergrace.layers.codec import Codec, Encoded
from silvergrace.layers.eligibility import Eligibility
from silvergrace.layers.filter import FilterCompiler
from silvergrace.live.mask import LiveMask, View
from silvergrace.live.stock import Stock
from silvergrace.request import Request


class Deferred(NamedTuple):
    """What is left of a request's encoding for a segment, none of which can fail."""

    request: Request
    reading: Reading
    program: np.ndarray


def columns_of(published: list[str], stock: Stock) -> list[str]:
    """The published columns keep their places, so that a cap names one column in both segments."""
    return [*published, *sorted(stock.columns.keys() - set(published))]


class Segment:
    """An upsert builds a new one.

    Its item at position p is `stock.rows[p]`, and has the row `first + p`, after those of the published catalog.
    What decides eligibility lies on the device. The rest waits on the host for `Room.fill`.
    """

    def __init__(
        self, stock: Stock, codec: Codec, published: RequestEncoding, config: Config, device: torch.device
    ) -> None:
        self.stock, self.first = stock, codec.ids.size()
        self._codec, self._published = codec, published
        order = torch.arange(len(stock.rows))
        nulls = null_column(len(order))
        columns = columns_of(codec.constraints.compiler.names, stock)
        attributes = {name: stock.items.attributes.get(name, nulls) for name in columns}
        items, rules = dataclasses.replace(stock.items, attributes=attributes), stock.rules.rules(stock.rule_of)
        built = build_eligibility(items, rules, [order.numpy()], config)
        self.ids, self.constraints = string_table(items.ids), built.encoder
        self.cache = stock.cache
        self.trie = build_trie(stock.sids).trie if stock.sids.size(1) else None
        self.values = value_columns(items, config, order)
        self.groups = _groups(built.views[0], built.encoder.compiler, published.filters, len(order))
        self.targeting, self.eligibility = built.targeting.to(device), _with_both_streams(built.views[0]).to(device)
        self.positions, self.filters = TextIndex(self.ids), FilterPrograms(built.encoder.compiler)
        self.mask = LiveMask(len(order), [View(self.eligibility.bloom, None)], self.positions, self.filters)
        self._users = UserEncoding(built.encoder.values, None)

    def encode(self, request: Request, lenient: bool = False) -> tuple[Encoded, Deferred]:
        """For the pipeline, and for this segment's eligibility. `lenient` is as for `RequestEncoding`."""
        program = self.filters.program(request.filter, lenient)
        cap = self._cap(request, lenient) if request.cap else None
        published = self._published
        reading = published.read(
            request, self.positions.known_before(published.ids, joined(request.history), self.first)
        )
        encoded = published.encode(request, True, reading)
        if cap is not None:
            encoded = encoded._replace(cap=cap[0], cap_column=cap[1])
        return encoded, Deferred(request, reading, program)

    def finish(self, deferred: Deferred) -> Encoded:
        """Only the fields that decide eligibility mean anything."""
        request, reading, program = deferred
        user = self._users.constrain(request.user, reading.user, request.time)
        return Encoded._make(
            (1, 0, 0, 0, 0, 0, None, (), (), (), self.positions.known(reading.exclude), *user, program)
        )

    def _cap(self, request: Request, lenient: bool) -> tuple[int, int]:
        most, name = self._codec.wanted_cap(request.cap, request.k)
        compiler = self.constraints.compiler
        if not lenient:
            compiler.single_valued(name)
        return (most, compiler.names.index(name)) if name in compiler.names else (0, 0)


def _with_both_streams(view: Eligibility) -> Eligibility:
    """So that a first rule or flight needs no other kernel to be compiled."""
    spare = view.literals.new_full([2 - len(view.literals), 32, view.words], TRUE)
    return Eligibility(torch.cat([view.literals, spare]), view.bloom)


def _groups(view: Eligibility, compiler: FilterCompiler, published: FilterPrograms, count: int) -> Tensor:
    """int32 [columns, count], for caps: each cell's code in the published catalog, or else a number beyond those."""
    cells = view.bloom.cells.transpose(1, 2).flatten(1)[:, :count].clone()
    bounds = [*compiler.columns[:, 0].tolist(), len(compiler.numbers)]
    for column, name in enumerate(compiler.names):
        keys = compiler.values.table.read(torch.arange(bounds[column], bounds[column + 1]))
        known = torch.from_numpy(published.codes(name, [key.partition("=")[2] for key in keys]))
        codes = torch.where(known >= 0, known, published.size + torch.arange(len(keys), dtype=torch.int32))
        cells[column] = torch.cat([codes, codes.new_full([1], -1)])[cells[column].clamp(min=-1)]
    return cells
