"""The vectors and Semantic IDs of upserted items, by a model's frozen weights, and why it cannot serve some."""

import copy
import dataclasses
import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.rows import ItemContent, Row, items_of
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.items import embed_items
from silvergrace.indexing.embedding.text_model import sentence_model
from silvergrace.indexing.read_back import read_columns
from silvergrace.indexing.sid_tokens import codes_of, sid_fault, token_ids
from silvergrace.indexing.value import formula_columns, formula_names
from silvergrace.kernels.quant.int8 import quantize
from silvergrace.layers.codec.plan import largest_element
from silvergrace.layers.retriever import Retriever
from silvergrace.rules.values import number

_CPU = torch.device("cpu")  # the device is busy serving, and a batch of items is little work


class Encodings(NamedTuple):
    """Some items' SIDs, and what an `EmbeddingCache` would give for them, on the CPU."""

    sids: Tensor  # int64 [n, L]; L is 0 in a model without a decoder
    centred: Tensor  # float32, as these items need not suit the basis that was chosen for the published ones
    codes: Tensor
    scales: Tensor
    entries: Tensor

    @classmethod
    def concat(cls, parts: Sequence["Encodings"]) -> "Encodings":
        return cls(*map(torch.cat, zip(*parts)))

    def take(self, indexes: np.ndarray) -> "Encodings":
        return Encodings(*(part.index_select(0, torch.from_numpy(indexes)) for part in self))


class RowEncoder:
    """Checks upserted rows against one model, and encodes their content."""

    def __init__(self, module: Retriever, config: Config) -> None:
        self._encoder, self._width, self._config = module.item_encoder, module.codec.width, config
        self.codes, self._searchable = module.codes(), module.codec.searchable
        self.lexicon = None if module.codec.prompt is None else module.codec.prompt.lexicon
        basis = module.pipeline.cache.basis
        self._basis = None if basis is None else copy.deepcopy(basis).to(_CPU)
        self._load = functools.cache(sentence_model)
        self._numeric = [step.name for step in formula_columns(config)]
        self._taken = formula_names(config) - set(self._numeric)
        columns = read_columns(module.codec.constraints.compiler)
        self._cappable = {name for name, column in columns.items() if not column.lists}

    def encode(self, rows: Sequence[Row]) -> tuple[list[Row], list[Encodings], dict[str, str]]:
        """Returns the rows in the order of their encodings, those in parts, and why it has left any row out."""
        done, parts, faults = [], [], dict[str, str]()
        for has_sid in (False, True):
            if group := [row for row in rows if row.content and (row.content.sid is not None) == has_sid]:
                try:
                    parts.append(self._encode(group))
                    done += group
                except InputError as error:  # such as a text encoder that this machine lacks
                    faults |= {row.item_id: str(error) for row in group}
        return done, parts, faults

    def nothing(self) -> Encodings:
        return self._cached(torch.zeros(0, self._width), torch.zeros(0, len(self.codes), dtype=torch.int64))

    def sample(self) -> ItemContent:
        """Content that this model can encode."""
        width = self._width if self._encoder is None else self._encoder.content.width
        sid = [0] * len(self.codes) if self.lexicon is None else self.lexicon.levels[:, 0].tolist()
        vector = np.ones(width, np.float32).tobytes() if self._searchable else None
        return ItemContent(0, "sample", vector, tuple(sid) or None)

    def fault(self, row: Row, single: Container[str] | None = None) -> str | None:
        """Why the model cannot serve the row, or None. Its rule is checked where it is compiled.

        `single` are the columns in which no item has several values, if they are not the model's.
        """
        for name in self._taken & row.values.keys():
            return f"field {name}: value.formula uses this name for an estimate of the ranker's. Rename the column."
        for name in self._numeric:
            keys = row.values.get(name)
            if keys is not None and (
                len(keys) != 1 or (keys[0] not in ("true", "false") and math.isnan(number(keys[0])))
            ):
                return f"field {name}: value.formula reads this column, so give one number, a boolean or null."
        for name, keys in row.values.items():
            if keys and len(keys) > 1 and name in (self._cappable if single is None else single):
                return (
                    f"field {name}: no published item has several values here, and one that had would reach no "
                    "request that caps by this column. Give one value, or publish a catalog with such a list."
                )
        return None if row.content is None else self._embedding_fault(row.content) or self._sid_fault(row.content)

    def lack_of_text(self, content: ItemContent) -> str | None:
        """The fault of content with no text, or None. A table may have that, but in a call it suggests a wrong id."""
        encodes_text = self._encoder is not None and self._encoder.content.source not in ("embedding", "events")
        if content.text or content.embedding or not encodes_text:  # an embedding alone has a fault of its own
            return None
        return (
            "field title: this model encodes text, so a new or deleted item needs a title or a text, and so does a "
            'row that gives a sid. To skip unknown ids, set "create" to false.'
        )

    def _encode(self, rows: list[Row]) -> Encodings:
        if columns := [] if self._encoder is None else self._encoder.content.columns():
            rows = [Row(row.item_id, dict(row.content.attributes), row.content) for row in rows if row.content]
        items = items_of(rows, columns, content=True)
        sids, codes = torch.zeros(len(rows), 0, dtype=torch.int64), self.codes
        if self.lexicon is not None:  # whose tokens are nothing to the towers
            sids, codes = codes_of(self.lexicon, token_ids(self.lexicon, items)), []
            items = dataclasses.replace(items, sid=None)
        if self._encoder is None:
            vectors = torch.from_numpy(items.embedding) if self._searchable else torch.zeros(len(rows), self._width)
            return self._cached(vectors, sids)
        placed = embed_items(self._encoder, codes, items, self._config.content.model, _CPU, self._load)
        return self._cached(placed.vectors, placed.sids if codes else sids, placed.entries)

    def _cached(self, vectors: Tensor, sids: Tensor, entries: Tensor | None = None) -> Encodings:
        centred = vectors if self._basis is None else vectors - self._basis.centre
        coded = quantize(centred if self._basis is None else self._basis.items(centred))
        entries = torch.zeros(len(vectors)) if entries is None else entries
        return Encodings(sids, centred, coded.codes, coded.scales, entries.to(_CPU, torch.int32))

    def _embedding_fault(self, content: ItemContent) -> str | None:
        if not self._searchable:
            fault = "field embedding: this model was published without vectors. Leave it out."
            return fault if content.embedding else None
        space = None if self._encoder is None else self._encoder.content
        if space is not None and space.source != "embedding":
            if content.embedding is not None and not content.text:
                return "field embedding: this model was not trained on embeddings. Give the item's text or title."
            return None
        width, vector = self._width if space is None else space.width, np.frombuffer(content.embedding or b"", "f4")
        if len(vector) != width:
            advice = "" if len(vector) else ' A new or deleted item needs them. To skip those, set "create" to false.'
            return f"field embedding: this model needs {width} numbers, not {len(vector)}.{advice}"
        if (self._encoder is None or self._encoder.tower is None) and np.abs(vector).max() > largest_element():
            return "field embedding: an element is beyond ±1e15. Scale the vector down."
        return None

    def _sid_fault(self, content: ItemContent) -> str | None:
        if self.lexicon is not None:
            return sid_fault(self.lexicon, content.sid or ())
        if self._encoder is None or not self.codes or (content.sid is None and len(self._encoder.codebooks) > 0):
            return None
        codes = content.sid or ()
        known = [isinstance(code, int) and code < limit for code, limit in zip(codes, self.codes)]
        if len(codes) != len(self.codes) or not all(known):
            return f"field sid: this model needs {len(self.codes)} codes, below {self.codes}, not {list(codes[:9])}."
        return None
