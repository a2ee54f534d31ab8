"""Builds everything that decides eligibility."""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.bloom import build_bloom, stripe
from silvergrace.indexing.circuit import Circuit
from silvergrace.indexing.filter import build_compiler, encode_columns, text_columns
from silvergrace.indexing.merging import merge_chunks
from silvergrace.indexing.rule_compiler import BadRuleError, compile_chunk
from silvergrace.indexing.targeting import build_targeting
from silvergrace.kernels.eligibility.gate_layout import TRUE
from silvergrace.layers.codec.constraints import ConstraintEncoder
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.codec.typed_values import TypedTests
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.layers.eligibility.index import Eligibility
from silvergrace.layers.eligibility.targeting import Targeting
from silvergrace.machine.parallel import in_processes
from silvergrace.machine.progress import track

_CHUNK = 10_000  # rules
_BYTES_PER_PROCESS = 2**23  # of rules: compiling fewer takes no longer than starting a process


class Rules(NamedTuple):
    """A catalog's compiled targeting rules."""

    circuit: Circuit
    values: ValueTable
    typed: TypedTests
    rule_of: np.ndarray  # [N]: each item's, among the circuit's
    blank: np.ndarray  # bool [rules]


class BuiltEligibility(NamedTuple):
    """The layers that decide eligibility, with one view for each order of the items."""

    encoder: ConstraintEncoder
    targeting: Targeting
    views: list[Eligibility]
    report: dict[str, int]


def _distinct_rules(items: Items) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The distinct texts in order of first use, and each item's index among them."""
    if items.targeting is None:
        return pa.array([""], pa.large_string()), np.zeros(len(items.ids), np.int32)
    encoded = items.targeting.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.fill_null(""), encoded.indices.to_numpy()


def compile_rules(items: Items, config: Config) -> Rules:
    """Compiles the items' targeting, and parses each distinct text once."""
    texts, rule_of = _distinct_rules(items)
    starts = range(0, len(texts), _CHUNK)
    # Copies, as a pickled slice takes its whole array along.
    parts = (pa.concat_arrays([texts[start : start + _CHUNK]]) for start in starts)
    compile_part = partial(compile_chunk, declared=config.user_attributes)
    compiled = in_processes(compile_part, parts, texts.nbytes // _BYTES_PER_PROCESS)
    chunks = []
    try:
        for chunk in track(compiled, "Compiling rules", len(starts)):
            chunks.append(chunk)
    except BadRuleError as error:
        index, message = error.args
        row = int(np.argmax(rule_of == starts[len(chunks)] + index))
        raise InputError(f"{items.locate(row, 'targeting')}: {message}") from None
    blank = pc.or_(pc.equal(texts, ""), pc.utf8_is_space(texts)).to_numpy(zero_copy_only=False)
    return Rules(*merge_chunks(chunks), rule_of, blank)


def _distinct_flights(items: Items) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The distinct flights, float64 [flights, 2]; the items that have one; and which each of those has."""
    limited = np.flatnonzero((items.start > -np.inf) | (items.end < np.inf))
    starts, ends = (pa.array(edge[limited]).dictionary_encode() for edge in (items.start, items.end))
    width = max(1, len(ends.dictionary))
    pairs = pa.array(starts.indices.to_numpy().astype(np.int64) * width + ends.indices.to_numpy()).dictionary_encode()
    start_of, end_of = np.divmod(pairs.dictionary.to_numpy(), width)
    flights = np.column_stack([starts.dictionary.to_numpy()[start_of], ends.dictionary.to_numpy()[end_of]])
    return torch.from_numpy(flights), limited, pairs.indices.to_numpy()


def _build_view(streams: list[Tensor], bloom: BloomIndex) -> Eligibility:
    """One order's index. `streams` hold a literal for each item (int32 [N]), and one that is all true is dropped."""
    striped = [stripe(stream, TRUE) for stream in streams if (stream != TRUE).any()]
    return Eligibility(torch.stack(striped) if striped else bloom.planes.new_empty(0, 32, bloom.planes.size(1)), bloom)


def build_eligibility(
    items: Items, rules: Rules, orders: list[np.ndarray], config: Config, lists: Collection[str] = ()
) -> BuiltEligibility:
    """Builds the layers. `orders[j][p]` is the index into `items` of the item at position p of view j.

    The work is done on the circuit's device, and all but the encoder stays there. The columns `lists` count as having
    several values for some item, whether or not one of these has.
    """
    circuit, values, typed, rule_of, blank = rules
    device = circuit.rules.device
    flights, limited, flight_of = _distinct_flights(items)
    targeting = build_targeting(circuit, flights.to(device))
    rule_literals = targeting.rules[torch.tensor(rule_of, device=device)]
    flight_literals = torch.full_like(rule_literals, TRUE)
    flight_literals[torch.tensor(limited, device=device)] = targeting.flights[torch.tensor(flight_of, device=device)]

    hashes, kinds = config.filter.bloom_hashes, config.item_types()
    columns = [
        dataclasses.replace(one, column=one.column._replace(lists=1)) if name in lists else one
        for name, one in zip(items.attributes, encode_columns(items.attributes, config.filter, kinds))
    ]
    compiler = build_compiler(list(items.attributes), columns, hashes, kinds, text_columns(items.attributes, kinds))
    encoder = ConstraintEncoder(values, compiler, *typed)
    views = [
        _build_view([rule_literals[order], flight_literals[order]], build_bloom(columns, order, hashes))
        for order in (torch.as_tensor(order, device=device) for order in orders)
    ]

    report = {
        "distinct_rules": int(np.count_nonzero(~blank)),
        "distinct_tests": targeting.layer.sets + len(circuit.range_slots),
        "gates": len(circuit.gate_levels),
        "postings": len(circuit.set_values),
        "distinct_flights": len(flights),
        "empty_targeting": int(np.count_nonzero(blank[rule_of])),
        "filter_columns": len(columns),
        "filter_planes": columns[-1].planes.stop if columns else 1,
    }
    return BuiltEligibility(encoder, targeting.layer, views, report)
