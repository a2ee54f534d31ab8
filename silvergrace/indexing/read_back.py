"""Reads items back out of an index. `positions` are int64 [n], on any device."""

import math
from itertools import groupby

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from silvergrace.catalog.rows import Value
from silvergrace.indexing.number_column import rewritten_columns
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.layers.codec.strings import join_slices
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.eligibility.targeting import Targeting
from silvergrace.layers.generative.trie import Trie
from silvergrace.layers.items.texts import TextBlocks


def read_columns(compiler: FilterCompiler) -> dict[str, FilterColumn]:
    return {name: FilterColumn(*fields) for name, fields in zip(compiler.names, compiler.columns.tolist())}


def list_columns(compiler: FilterCompiler) -> tuple[str, ...]:
    """The columns in which some item has several values. A response gives their cells as lists, of one value too."""
    return tuple(name for name, column in read_columns(compiler).items() if column.lists)


def read_keys(compiler: FilterCompiler, values: Tensor) -> list[str]:
    """The canonical keys of some value ids. A value's id is its code plus its column's `first`."""
    return [text.partition("=")[2] for text in compiler.values.table.read(values)]


def read_attributes(compiler: FilterCompiler, bloom: BloomIndex, positions: Tensor) -> dict[str, list[Value]]:
    """Each column's cells, as the canonical keys that filters see."""
    positions = positions.to(bloom.cells.device)
    bits, words = positions % 32, positions // 32
    columns = read_columns(compiler).values()
    planes = torch.tensor([column.present for column in columns], dtype=torch.int64, device=words.device)
    present = (bloom.planes[planes[:, None], words] >> bits & 1 > 0) | (planes == 0)[:, None]  # plane 0 is the live one
    found, rewritten = {}, rewritten_columns(compiler)
    spelt = bloom.cells[:, bits, words].cpu()[[column.spelt for column in columns]]
    for name, column, cells, known in zip(compiler.names, columns, spelt, present.tolist()):
        if name in rewritten:
            found[name] = rewritten[name].values(positions.cpu().numpy())
            continue
        codes = {cell: [cell] * (cell >= 0) for cell in cells.unique().tolist()}
        codes |= read_lists(bloom, [cell for cell in codes if cell < -1])
        distinct = sorted({code for of_cell in codes.values() for code in of_cell})
        keys = dict(zip(distinct, read_keys(compiler, torch.tensor(distinct, dtype=torch.int64) + column.first)))
        values = {cell: tuple(map(keys.__getitem__, of_cell)) for cell, of_cell in codes.items()}
        found[name] = [values[cell] if is_known else None for cell, is_known in zip(cells.tolist(), known)]
    return found


def read_lists(bloom: BloomIndex, cells: list[int]) -> dict[int, list[int]]:
    """The codes of each cell that holds several."""
    if not cells:
        return {}
    codes, ends = join_slices(bloom.list_codes, bloom.list_offsets, -2 - torch.tensor(cells, device=bloom.cells.device))
    return {cell: of_cell.tolist() for cell, of_cell in zip(cells, codes.cpu().tensor_split(ends.tolist()))}


def read_flights(targeting: Targeting, view: Eligibility, positions: Tensor) -> list[tuple[int, float, float] | None]:
    """The literal, the start and the end of each item that has a flight."""
    flights: list[tuple[int, float, float] | None] = [None] * len(positions)
    places, literals, bounds = _find_flights(targeting, view, positions)
    for place, literal, start, last in zip(places.tolist(), literals.tolist(), *bounds.tolist()):
        flights[place] = literal, start, math.nextafter(last, math.inf)
    return flights


def flight_bounds(targeting: Targeting, view: Eligibility, positions: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each item's start and end, which are infinite where it is open."""
    bounds = np.repeat([[-math.inf], [math.inf]], len(positions), 1)
    places, _, found = _find_flights(targeting, view, positions)
    bounds[:, places.cpu().numpy()] = found.cpu().numpy()
    with np.errstate(over="ignore"):
        return bounds[0], np.nextafter(bounds[1], math.inf)


def _find_flights(targeting: Targeting, view: Eligibility, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The places among `positions` that have a flight, their literals, and their first and last moments [2, places]."""
    positions, count = positions.to(view.literals.device), len(targeting.range_slots)
    literals = view.literals[:, positions % 32, positions // 32]
    tests = (literals.long() >> 1) - 1 - targeting.sets
    timed = (tests >= 0) & (tests < count)
    if count:
        timed &= targeting.range_slots[tests.clamp(0, count - 1)] == 0
    return timed.nonzero()[:, 1], literals[timed], targeting.range_bounds[:, tests[timed]]


def out_of_flight(targeting: Targeting, view: Eligibility, time: float) -> np.ndarray:
    """Whether the item at each position is outside its flight then, and some spare places after them."""
    starts, lasts = targeting.range_bounds
    outside = (targeting.range_slots == 0) & ((starts > time) | (lasts < time))
    by_fact = torch.nn.functional.pad(outside, [1 + targeting.sets, 1])
    facts = (view.literals >> 1).clamp_(max=len(by_fact) - 1)
    return by_fact.index_select(0, facts.flatten()).view(facts.shape).any(0).T.flatten().cpu().numpy()


def read_sids(trie: Trie, rows: Tensor) -> Tensor:
    """The rows' Semantic IDs, int64 [n, L], on the CPU."""
    positions, codes, first = trie.positions[rows.to(trie.positions.device)], [], 0
    for _ in trie.widest:
        first, end = level_below(trie, first)
        codes.append(trie.codes[first + torch.searchsorted(trie.starts[first:end], positions, right=True) - 1])
    return torch.stack(codes, 1).long().cpu()


def level_below(trie: Trie, first: int) -> tuple[int, int]:
    """The nodes of the level under that which begins at `first`. Its spare node is the child of the one above's."""
    below = int(trie.eldest[first])
    return below, int(trie.eldest[below - 1])


def read_texts(blocks: TextBlocks, indexes: list[int]) -> list[str]:
    firsts, found = blocks.starts[0].numpy(), dict[int, str]()
    distinct = sorted(set(indexes))
    block_of = (firsts.searchsorted(distinct, "right") - 1).tolist()
    for block, pairs in groupby(zip(block_of, distinct), lambda pair: pair[0]):
        texts, first = _decompress(blocks, block), int(firsts[block])
        found |= {index: texts[index - first].as_py() for _, index in pairs}
    return [found[index] for index in indexes]


def texts_between(blocks: TextBlocks, start: int, stop: int) -> pa.LargeStringArray:
    """The strings from `start` to `stop`, of which there is at least one."""
    firsts = blocks.starts[0].numpy()
    first, end = firsts.searchsorted(start, "right") - 1, firsts.searchsorted(stop)
    texts = pa.concat_arrays([_decompress(blocks, block) for block in range(first, end)])
    return texts.slice(start - firsts[first], stop - start)


def _decompress(blocks: TextBlocks, block: int) -> pa.LargeStringArray:
    (first, end), (low, high), (before, after) = blocks.starts.numpy()[:, block : block + 2].tolist()
    data = pa.decompress(blocks.packed.numpy()[low:high], after - before, "zstd")
    lengths = np.frombuffer(data, "<u4", end - first)
    offsets = np.append(np.int64(lengths.nbytes), lengths).cumsum()
    return pa.LargeStringArray.from_buffers(end - first, pa.py_buffer(offsets), data)


def cell_lists(bloom: BloomIndex) -> pa.LargeListArray:
    """The codes of the cells that hold several, on the host. Cell -2 is the first list, and cell -3 the next."""
    return pa.LargeListArray.from_arrays(bloom.list_offsets.cpu().long().numpy(), bloom.list_codes.cpu().int().numpy())


def codes_in(cells: np.ndarray, lists: pa.LargeListArray) -> pa.LargeListArray:
    """Each cell's codes, given the `cell_lists`. Cell -1 has none."""
    single = pa.LargeListArray.from_arrays(np.append(0, (cells >= 0).cumsum()), cells[cells >= 0])
    places = np.where(cells < -1, len(cells) - 1 + (cells < -1).cumsum(), np.arange(len(cells)))
    return pa.concat_arrays([single, lists.take(-2 - cells[cells < -1])]).take(places)


def column_cells(bloom: BloomIndex, column: FilterColumn, count: int) -> tuple[np.ndarray, np.ndarray]:
    """On the host, a column's cells as they were spelt at the first `count` positions, and which are not null."""
    plane = bloom.planes[column.present].cpu().numpy().view(np.uint8)
    present = np.unpackbits(plane, count=count, bitorder="little").view(bool) | (column.present == 0)
    return bloom.cells[column.spelt].T.flatten()[:count].cpu().numpy(), present
