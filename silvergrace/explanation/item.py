"""One item, as the index that holds it knows it: the published one, or the fresh segment."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from silvergrace.layers.eligibility import Eligibility
from silvergrace.layers.filter import Column
from silvergrace.layers.retriever import Retriever
from silvergrace.layers.targeting import Targeting
from silvergrace.layers.texts import TITLE_LENGTH, TextBlocks
from silvergrace.stand import Stand

if TYPE_CHECKING:
    from silvergrace.engine import Engine
    from silvergrace.live.segment import Segment


class Flight(NamedTuple):
    literal: int
    start: float  # Unix seconds, infinite where open
    end: float


class Item(NamedTuple):
    id: str
    position: int  # in its own index
    module: Retriever
    segment: "Segment | None"  # None for a published item

    @property
    def row(self) -> int:
        return self.position + (0 if self.segment is None else self.segment.first)

    @property
    def targeting(self) -> Targeting:
        return (self.segment or self.module.pipeline).targeting

    @property
    def eligibility(self) -> Eligibility:
        return (self.segment or self.module.pipeline).eligibility

    def title(self) -> str:
        if self.segment is not None:
            return self.segment.stock.rows[self.position].text[:TITLE_LENGTH]
        texts = self.module.texts
        return "" if texts is None or texts.titles is None else read_text(texts.titles, self.position)

    def rule(self) -> str:
        if self.segment is not None:
            return self.segment.stock.rows[self.position].targeting
        texts = self.module.texts
        return "" if texts is None or texts.rules is None else read_text(texts.rules, int(texts.rule_of[self.position]))

    def is_live(self) -> bool:
        """By the plane that the kernels read."""
        return bit(self.eligibility.bloom.planes[0], self.position)

    def literals(self) -> list[int]:
        """Those of its rule and its flight, but for one that is true of every item."""
        return self.eligibility.literals[:, self.position % 32, self.position // 32].tolist()

    def flight(self) -> Flight | None:
        targeting = self.targeting
        for literal in self.literals():
            test = (literal >> 1) - 1 - targeting.sets
            if 0 <= test < len(targeting.range_slots) and targeting.range_slots[test] == 0:  # the time's slot
                start, last = targeting.range_bounds[:, test].tolist()
                return Flight(literal, start, math.nextafter(last, math.inf))
        return None

    def attribute(self, name: str) -> list[str] | None:
        """The canonical keys that filters see. None is null."""
        compiler, bloom = (self.segment or self.module.codec).constraints.compiler, self.eligibility.bloom
        if name not in compiler.names:
            return None
        index = compiler.names.index(name)
        column = Column(*compiler.columns[index].tolist())
        cell = int(bloom.cells[index, self.position % 32, self.position // 32])
        if cell == -1:
            return [] if column.present == 0 or bit(bloom.planes[column.present], self.position) else None
        codes = torch.tensor([cell])
        if cell < 0:
            codes = bloom.list_codes[slice(*bloom.list_offsets[-2 - cell : -cell].tolist())]
        return [key.partition("=")[2] for key in compiler.values.table.read(codes + column.first)]


def find_items(engine: "Engine", stand: Stand, ids: list[str]) -> list[Item | None]:
    """An upserted item hides the published one of its id. One that was deleted is still found, and is not live."""
    published = engine.encoding.ids.find(ids).tolist()
    fresh = [-1] * len(ids) if stand.segment is None else stand.segment.positions.find(ids).tolist()

    def item(id: str, row: int, position: int) -> Item | None:
        if position >= 0:
            return Item(id, position, engine.module, stand.segment)
        return Item(id, row, engine.module, None) if row >= 0 else None

    return list(map(item, ids, published, fresh))


def bit(words: Tensor, position: int) -> bool:
    return bool(int(words[position >> 5]) >> (position & 31) & 1)


def read_text(blocks: TextBlocks, index: int) -> str:
    starts = blocks.starts.numpy()
    block = int(starts[0].searchsorted(index, "right")) - 1
    (first, end), (low, high), (before, after) = starts[:, block : block + 2].tolist()
    data = pa.decompress(blocks.packed.numpy()[low:high], after - before, "zstd", asbytes=True)
    lengths = np.frombuffer(data, "<u4", end - first)
    start = lengths.nbytes + int(lengths[: index - first].sum())
    return data[start : start + int(lengths[index - first])].decode()
