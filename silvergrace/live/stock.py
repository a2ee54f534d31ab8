"""The upserted items that one model can serve, encoded by its frozen weights."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.cache import build_cache
from silvergrace.indexing.value import formula_columns, formula_names
from silvergrace.items.content import sentence_model
from silvergrace.items.placing import place
from silvergrace.items.records import Items
from silvergrace.items.selection import join_items
from silvergrace.layers.cache import EmbeddingCache
from silvergrace.layers.codec import largest_element
from silvergrace.layers.filter import Column
from silvergrace.layers.retriever import Retriever
from silvergrace.live.edits import Row
from silvergrace.live.rows import items_of, locator
from silvergrace.live.rule_book import RuleBook
from silvergrace.rules.values import number

_CPU = torch.device("cpu")  # the device is busy serving, and a batch of items is little work


class Stock(NamedTuple):
    """In the order of the SIDs. It is kept by column, so that an upsert reads no row but its own."""

    rows: list[Row]  # without their embeddings
    items: Items  # the same rows, without content or rules
    columns: Counter[str]  # how many rows name each attribute
    cache: EmbeddingCache
    sids: Tensor  # int64 [n, L]; L is 0 in a model without a decoder
    rules: RuleBook
    rule_of: np.ndarray  # places in `rules`


class Stocker:
    def __init__(self, module: Retriever, config: Config) -> None:
        generator = module.pipeline.generator
        self._encoder, self._width, self._config = module.item_encoder, module.codec.width, config
        self.codes = [] if generator is None else generator.decoder.weights.codes
        self._load = functools.cache(sentence_model)
        self._numeric = [step.name for step in formula_columns(config)]
        self._taken = formula_names(config) - set(self._numeric)
        compiler = module.codec.constraints.compiler
        columns = zip(compiler.names, compiler.columns.tolist())
        self._cappable = {name for name, fields in columns if not Column(*fields).lists}

    def empty(self) -> Stock:
        sids, rules = torch.zeros(0, len(self.codes), dtype=torch.int64), RuleBook(self._config.user_attributes)
        cache = build_cache(torch.zeros(0, self._width), torch.arange(0), _CPU)
        return Stock([], items_of([], []), Counter(), cache, sids, rules, rules.places([]))

    def restock(self, stock: Stock, rows: Sequence[Row], dropped: Collection[str]) -> tuple[Stock, dict[str, str]]:
        """Without the ids `dropped`, and then with `rows`. Also returns why it cannot serve those that it left out."""
        rules, bad_rules = stock.rules.adding([row.targeting for row in rows])
        faults = {row.item_id: fault for row in rows if (fault := self.fault(row, bad_rules))}
        added: list[Row] = []
        parts = [[stock.sids, *stock.cache.buffers()]]
        for own_sid in (False, True):
            group = [row for row in rows if row.item_id not in faults and (row.sid is not None) == own_sid]
            try:
                parts += [self._encode(group)] if group else []
                added += [msgspec.structs.replace(row, embedding=None) for row in group]
            except InputError as error:  # such as a text encoder that this machine lacks
                faults |= {row.item_id: str(error) for row in group}
        sids, *buffers = map(torch.cat, zip(*parts))

        gone = pc.is_in(stock.items.ids, pa.array(list(dropped), pa.large_string())).to_numpy(zero_copy_only=False)
        picks = np.flatnonzero(np.concatenate([~gone, np.ones(len(added), bool)]))
        if self.codes:
            picks = picks[np.lexsort(sids.numpy()[picks].astype(np.int16).T[::-1])]  # which numpy sorts by radix
        named = Counter(name for row in added for name in row.attributes)
        unnamed = Counter(name for index in np.flatnonzero(gone).tolist() for name in stock.rows[index].attributes)
        columns = stock.columns + named - unnamed
        items = join_items(stock.items, items_of(added, named), picks, columns)
        items = dataclasses.replace(items, locate=locator(items.ids))  # or each stock's would hold the one before
        rule_of = np.concatenate([stock.rule_of, rules.places([row.targeting for row in added])])[picks]
        every, order = stock.rows + added, torch.from_numpy(picks)
        cache = EmbeddingCache(*(buffer.index_select(0, order) for buffer in buffers))
        merged = [every[index] for index in picks.tolist()]
        return Stock(merged, items, columns, cache, sids[order], *rules.keeping(rule_of)), faults

    def _encode(self, rows: list[Row]) -> list[Tensor]:
        """Their SIDs, and the buffers of their cache."""
        items = items_of(rows, [], content=True)
        if self._encoder is None:
            vectors, sids = torch.from_numpy(items.embedding), torch.zeros(len(rows), 0, dtype=torch.int64)
            entries = sids.sum(1)
        else:
            model = self._config.content.model
            vectors, sids, entries, _ = place(self._encoder, self.codes, items, model, _CPU, self._load)
        return [sids, *build_cache(vectors, torch.arange(len(rows)), _CPU, entries).buffers()]

    def fault(self, row: Row, bad_rules: dict[str, str]) -> str | None:
        if row.targeting in bad_rules:
            return f"field targeting: {bad_rules[row.targeting]}"
        for name in self._taken & row.attributes.keys():
            return f"field {name}: value.formula uses this name for an estimate of the ranker's. Rename the column."
        for name in self._numeric:
            keys = row.attributes.get(name)
            if keys is not None and (
                len(keys) != 1 or (keys[0] not in ("true", "false") and math.isnan(number(keys[0])))
            ):
                return f"field {name}: value.formula reads this column, so give one number, a boolean or null."
        for name, keys in row.attributes.items():
            if keys and len(keys) > 1 and name in self._cappable:
                return (
                    f"field {name}: no published item has several values here, and one that had would fail every "
                    "request that caps by this column. Give one value, or publish a catalog with such a list."
                )
        return self._embedding_fault(row) or self._sid_fault(row)

    def sample(self) -> Row:
        """A row that this model can serve."""
        width = self._width if self._encoder is None else self._encoder.content.width
        return Row("sample", "sample", (1.0,) * width, (0,) * len(self.codes) or None, end=1.0)

    def _embedding_fault(self, row: Row) -> str | None:
        space = None if self._encoder is None else self._encoder.content
        if space is not None and space.source != "embedding":
            if row.embedding is not None and not row.text:
                return "field embedding: this model was not trained on embeddings. Give the item's text or title."
            return None
        width = self._width if space is None else space.width
        if row.embedding is None or len(row.embedding) != width:
            return f"field embedding: this model needs {width} numbers, not {len(row.embedding or ())}."
        if space is None and max(map(abs, row.embedding)) > largest_element():
            return "field embedding: an element is beyond ±1e15. Scale the vector down."
        return None

    def _sid_fault(self, row: Row) -> str | None:
        if self._encoder is None or (row.sid is None and len(self._encoder.codebooks) > 0):
            return None
        codes = row.sid or ()
        if len(codes) != len(self.codes) or any(code >= limit for code, limit in zip(codes, self.codes)):
            return f"field sid: this model needs {len(self.codes)} codes, below {self.codes}, not {list(codes[:9])}."
        return None
