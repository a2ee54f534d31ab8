"""Merges compiled chunks of rules into one circuit, with no work in Python for each rule."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.catalog.reader.cells import TEXT, repeats
from silvergrace.indexing.circles import cover
from silvergrace.indexing.circuit import Circuit
from silvergrace.indexing.ragged import Ragged, concatenate, distinct_rows
from silvergrace.indexing.rule_compiler import CIRCLE, GATE, RANGE, SET, Chunk
from silvergrace.indexing.strings import join_keys, value_table
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.codec.typed_values import TypedTests
from silvergrace.layers.codec.user_keys import key_prefixes


def _translate(literals: np.ndarray, facts: np.ndarray) -> np.ndarray:
    """The literals, after each fact f has become `facts[f]`."""
    return facts[literals >> 1] * 2 + (literals & 1)


def _split(joined: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(joined, np.cumsum(sizes)[:-1])


def _ranges(chunk: Chunk, ids: np.ndarray, places: dict[str, int]) -> np.ndarray:
    """Its range tests' slots and bounds, [ranges, 3]. `places` has each version's among the bounds of all chunks."""
    ranges = np.column_stack([ids[chunk.range_slots], chunk.range_bounds])
    if chunk.versions:
        of_versions, joined = (
            np.isin(chunk.range_slots, list(chunk.names)),
            np.array([places[v] for v in chunk.versions]),
        )
        ranges[of_versions, 1:] = joined[chunk.range_bounds[of_versions].astype(np.int64)] + [1, 0]
    return ranges


def _distinct_circles(chunks: Sequence[Chunk], ids: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct circles, each with its attribute's value id; and each circle's place among them.

    Those of one attribute lie together, in the order of their x, so that few blocks of them are near to a request.
    """
    every = np.concatenate([np.column_stack([c.circles[:, :4], of[c.circles[:, 4]]]) for c, of in zip(chunks, ids)])
    distinct, circle_of = distinct_rows(Ragged(np.arange(0, every.size + 1, 5), every.astype(np.int32).ravel()))
    circles = distinct.values.reshape(-1, 5)
    order = np.argsort((circles[:, 4].astype(np.int64) << 32) + circles[:, 0])
    return circles[order], np.argsort(order)[circle_of]


def merge_chunks(chunks: Sequence[Chunk]) -> tuple[Circuit, ValueTable, TypedTests]:
    """One circuit, with the rules in the order of the chunks and equal tests shared."""
    prefixes = pa.concat_arrays([chunk.prefixes for chunk in chunks])
    values = pa.concat_arrays([chunk.values for chunk in chunks])
    joined_ids = join_keys(prefixes, values).dictionary_encode().indices.to_numpy()
    firsts = np.flatnonzero(~repeats(joined_ids))
    ids = _split(joined_ids, [len(chunk.values) for chunk in chunks])

    sets, set_of = distinct_rows(
        concatenate([Ragged(chunk.sets.offsets, mapping[chunk.sets.values]) for chunk, mapping in zip(chunks, ids)])
    )
    prefixes, values = prefixes.take(firsts), values.take(firsts)
    names = {int(of[value]): name for chunk, of in zip(chunks, ids) for value, name in chunk.names.items()}
    forms = {name: form for chunk in chunks for name, form in chunk.forms.items()}
    slots = {name: value for value, name in names.items() if name in forms}
    typed = TypedTests(forms, slots, sorted({bound for chunk in chunks for bound in chunk.versions}), {})

    first_circle, (circles, circle_of) = len(sets.offsets), _distinct_circles(chunks, ids)
    located, starts = np.unique(circles[:, 4], return_index=True)
    parts, keys, count = [sets], [(prefixes, values)], len(values)
    for place, (value, some) in enumerate(zip(located.tolist(), np.split(circles, starts[1:]))):
        covers, cells, cell_levels = cover(some[:, :4])
        parts.append(Ragged(covers.offsets, covers.values + count))
        keys.append((pa.repeat(prefixes[value], len(cells)), pa.array(cells).cast(TEXT)))
        typed.levels[names[value]], count = np.unique(cell_levels).tolist(), count + len(cells)
        some[:, 4] = 1 + 3 * place  # where `typed_values` puts the point
    if len(located):
        sets, (prefixes, values) = concatenate(parts), map(pa.concat_arrays, zip(*keys))

    places = {bound: place for place, bound in enumerate(typed.bounds)}
    every_range = np.concatenate([_ranges(chunk, mapping, places) for chunk, mapping in zip(chunks, ids)])
    ranges, range_of = np.unique(every_range, axis=0, return_inverse=True)
    kinds = np.concatenate([chunk.kinds for chunk in chunks])
    assert len(kinds) < 2**30
    levels = np.concatenate([chunk.levels for chunk in chunks])[kinds == GATE]
    joined_facts = np.zeros(len(kinds), np.int32)
    joined_facts[kinds == SET] = 1 + set_of
    joined_facts[kinds == CIRCLE] = first_circle + circle_of
    joined_facts[kinds == RANGE] = len(sets.offsets) + range_of.reshape(-1)
    joined_facts[kinds == GATE] = len(sets.offsets) + len(ranges) + np.arange(len(levels))
    facts = _split(joined_facts, [len(chunk.kinds) for chunk in chunks])
    gates = concatenate(
        [Ragged(c.gates.offsets, _translate(c.gates.values, mapping)) for c, mapping in zip(chunks, facts)]
    )
    rules = np.concatenate([_translate(chunk.rules, mapping) for chunk, mapping in zip(chunks, facts)])

    arrays = (*sets, ranges[:, 0].astype(np.int32), ranges[:, 1:].copy(), *gates, levels, rules, circles.T.copy())
    real = pc.ends_with(prefixes, key_prefixes("").value).to_numpy(zero_copy_only=False)
    attributes = np.where(real, prefixes.dictionary_encode().indices.to_numpy(), -1)
    return Circuit(*map(torch.from_numpy, (attributes, *arrays))), value_table(prefixes, values), typed
