"""Finds a page of a live catalog's items, by whole columns and bitmaps, beside its requests, pauses and edits.

Pages go by the bytes of the ids. That order is the same in every segment, shard, version and replica, so no edit
between two pages repeats an item or skips one.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.errors import InputError
from silvergrace.indexing.read_back import out_of_flight
from silvergrace.kernels.runtime.backend import running_on
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.live.catalog import LiveCatalog
from silvergrace.live.item_pages import ID, OUT_OF_FLIGHT, SERVING, UNLISTED, ItemPage, PageQuery
from silvergrace.live.stopped_items import StoppedTable
from silvergrace.rules.parser import Rule
from silvergrace.rules.values import unicode_forms
from silvergrace.runtime.encoding.filters import FilterPrograms
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.runtime.index import Segment

_FIRST_BLOCK, _LARGEST_BLOCK = 2**12, 2**18  # ids


class _Part(NamedTuple):
    """A segment, or a table of stopped items."""

    ids: TextIndex
    statuses: np.ndarray
    columns: list[str]
    passing: Callable[[Rule], np.ndarray]


def list_items(catalog: LiveCatalog, query: PageQuery) -> ItemPage:
    rule, count, first, columns = query.rule(), 0, pa.array([], pa.large_string()), list[str]()
    for part in _parts(catalog, query):
        chosen = functools.reduce(np.logical_or, (part.statuses == status for status in query.statuses))
        chosen &= _verdicts(rule, part)
        if query.item_id:
            chosen &= _having_ids([query.item_id], part)
        count, columns = count + int(np.count_nonzero(chosen)), columns + part.columns
        if query.limit:
            first = _first_ids(first, id_array(part.ids), chosen, query)
    ids = sorted(first.to_pylist())
    items = list(zip(ids, catalog.find_all(ids[: query.limit])))
    return ItemPage(count, items, len(ids) > query.limit, list(dict.fromkeys(columns)))


def id_array(ids: TextIndex) -> pa.Array:
    packed, offsets = ids.strings()
    kind = pa.StringArray if offsets.dtype == np.int32 else pa.LargeStringArray
    return kind.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(packed))


def _parts(catalog: LiveCatalog, query: PageQuery) -> Iterator[_Part]:
    segments, stopped = catalog.statuses()
    for segment, statuses in segments.items():
        if (SERVING in query.statuses) != (OUT_OF_FLIGHT in query.statuses):
            with catalog.published.reading():
                ended = out_of_flight(segment.targeting, segment.eligibility, query.time)[: len(statuses)]
            statuses = np.maximum(statuses, ended.view(np.uint8))
        yield _Part(
            segment.positions, statuses, segment.filters.names, functools.partial(_in_segment, catalog, segment)
        )
    for table, statuses in stopped:
        if (statuses != UNLISTED).any():
            yield _Part(table.positions, statuses, list(table.items.attributes), functools.partial(_in_table, table))


def _verdicts(rule: Rule, part: _Part) -> np.ndarray:
    """Which of the part's items pass. Each test runs by itself, as one of the id has no program."""
    tests, size, stack = iter(rule.tests), len(part.statuses), list[np.ndarray]()
    for step in rule.postfix:
        if step in ("and", "or"):
            stack.append((np.bitwise_and if step == "and" else np.bitwise_or)(stack.pop(), stack.pop()))
        elif step != "test":
            stack.append(np.full((size + 7) // 8, 0xFF * (step == "true"), np.uint8))
        elif (test := next(tests)).attribute == ID:
            named = _having_ids([form for key in test.values for form in unicode_forms(key)], part)
            stack.append(np.packbits((named | (test.kind == "present")) != test.negated, bitorder="little"))
        else:
            stack.append(part.passing(rule._replace(tests=[test], postfix=[step]))[: (size + 7) // 8])
    return np.unpackbits(stack.pop(), count=size, bitorder="little").view(bool)


def _having_ids(ids: list[str], part: _Part) -> np.ndarray:
    found = np.zeros(len(part.statuses), bool)
    found[part.ids.known(ids)] = True
    return found


def _in_table(table: StoppedTable, rule: Rule) -> np.ndarray:
    return _passing(*table.index, rule)


def _in_segment(catalog: LiveCatalog, segment: Segment, rule: Rule) -> np.ndarray:
    """A feed renumbers the cells under a program, so one that comes between has this run again, and at last waits."""
    bitmap, bloom = None, segment.eligibility.bloom
    for is_last in (False, False, True):
        with catalog.switching:
            filters = segment.filters
        with catalog.switching if is_last else nullcontext(), catalog.published.reading(after_changes=True):
            bitmap = _passing(segment.filters if is_last else filters, bloom, rule)
        with catalog.switching:
            if segment.filters is filters:
                break
    assert bitmap is not None
    return bitmap


def _passing(filters: FilterPrograms, bloom: BloomIndex, rule: Rule) -> np.ndarray:
    """The bitmap of the items that pass, live or not, as bytes."""
    try:
        program = torch.tensor([filters.program(rule, lenient=True) or [-1]], dtype=torch.int32)
    except InputError as error:
        raise InputError(f"parameter filter: {error}") from None
    with running_on("torch"), torch.inference_mode():
        everything = torch.full_like(bloom.planes[:1], -1)
        return bloom(program.to(everything.device), everything)[0].cpu().numpy().view(np.uint8)


def _first_ids(first: pa.Array, ids: pa.Array, chosen: np.ndarray, query: PageQuery) -> pa.Array:
    """The least `limit + 1` of `first` and the `chosen` ids that come after the query's. It sorts only a few."""
    start, size = 0, _FIRST_BLOCK
    while start < len(ids):
        block, mask = ids[start : start + size], chosen[start : start + size]
        start, size = start + size, min(2 * size, _LARGEST_BLOCK)
        if 4 * np.count_nonzero(mask) < len(mask):
            block, mask = block.take(np.flatnonzero(mask)), mask[mask]
        if len(first) > query.limit:
            mask = mask & _compared(pc.less, block, pc.max(first).as_py())
        if query.after and mask.any():
            mask = mask & _compared(pc.greater, block, query.after)
        if mask.any():
            first = pa.concat_arrays([first, block.take(np.flatnonzero(mask)).cast(first.type)])
            first = first.take(pc.bottom_k_unstable(first, query.limit + 1))
    return first


def _compared(compare: Callable[..., pa.Array], ids: pa.Array, other: str) -> np.ndarray:
    return compare(ids, pa.scalar(other, ids.type)).to_numpy(zero_copy_only=False)
