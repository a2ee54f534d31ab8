"""Trims the ids and values of a file of format 1, which kept the spaces around them.

Requests and edits are trimmed. Left as it is, a padded id could not be paused, and no value would equal a padded one.
Most files have none, and stay as they are. Columns that may hold points are indexed again too, for `DISTANCE`.
"""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.catalog.columns import Attribute
from silvergrace.catalog.reader.cells import TEXT, flags, offsets_of, repeats, trimmed
from silvergrace.config import FilterConfig
from silvergrace.indexing.bloom import build_bloom
from silvergrace.indexing.filter import build_compiler, encode_columns
from silvergrace.indexing.read_back import cell_lists, codes_in, column_cells, read_columns
from silvergrace.indexing.strings import join_keys, string_table, strings_of
from silvergrace.kernels.select.bitmap import bit_values
from silvergrace.layers.codec.filter import FilterCompiler
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.eligibility.bloom import BloomIndex
from silvergrace.layers.retriever import Retriever
from silvergrace.text.messages import shown

log = logging.getLogger("silvergrace")

# What comes before the value in the keys of each table.
_OF_RULES, _OF_COLUMNS, _OF_FEATURES = "(?:[^`]|``)*`=", r"\d+=", r"[^\x1f]*\x1f"


def trim_padding(module: Retriever, settings: dict[str, int]) -> None:
    """Trims a model's ids and values in place, on the CPU. `settings` are the config's `filter`."""
    _trim_rules(module)
    _trim_columns(module, FilterConfig(**settings))
    _trim_ids(module)
    if (features := module.codec.features) is not None and (keys := _trimmed(features.keys, _OF_FEATURES)):
        features.keys = string_table(keys)
    if (encoder := module.item_encoder) is not None:
        if ids := _trimmed(encoder.ids):
            encoder.ids = string_table(ids)
        if encoder.content.source == "events" and (ids := _trimmed(encoder.content.keys)):
            encoder.content.keys = string_table(ids)


def _trimmed(table: StringTable, prefix: str = "") -> pa.LargeStringArray | None:
    """The table's strings, each trimmed after its `prefix`; None if that changes none."""
    strings = tidy = strings_of(table)
    if not prefix:
        tidy = trimmed(strings)
    elif trimmed(strings) is not strings:
        before, values = pc.extract_regex(strings, f"(?s)^(?P<before>{prefix})(?P<value>.*)").flatten()
        tidy = pc.coalesce(join_keys(before, trimmed(values)), strings)
    return None if tidy.equals(strings) else tidy


def _views(module: Retriever) -> list[tuple[torch.nn.Module, torch.Tensor]]:
    """Each index of eligibility, with the row at each of its positions."""
    pipeline = module.pipeline
    views: list[tuple[torch.nn.Module, torch.Tensor]] = [(pipeline.eligibility, torch.arange(module.codec.ids.size()))]
    if pipeline.generator is not None:
        views.append((pipeline.generator.eligibility, pipeline.generator.trie.rows[: len(views[0][1])].long()))
    return views


def _trim_ids(module: Retriever) -> None:
    """Trims the ids. Of items whose ids become one, only the unpadded one is served, or else the first."""
    if (ids := _trimmed(module.codec.ids)) is None:
        return
    written = strings_of(module.codec.ids)
    order = np.argsort(flags(pc.not_equal(ids, written)), kind="stable")
    duplicates = np.zeros(len(ids), bool)
    duplicates[order] = repeats(ids.take(order).dictionary_encode().indices.to_numpy())
    module.codec.ids = string_table(pc.if_else(duplicates, written, ids))
    if duplicates.any():
        log.warning(
            "%d items, such as %s, are not served, as their ids differ from others' only by the spaces around them. "
            "Give them ids of their own, and publish again.",
            *(duplicates.sum(), shown(written[int(duplicates.argmax())].as_py())),
        )
        for view, rows in _views(module):
            positions = torch.from_numpy(duplicates)[rows].nonzero()[:, 0]
            live = view.get_buffer("bloom.planes")[0]
            live.index_add_(0, positions // 32, bit_values(live.device)[positions % 32], alpha=-1)


def _trim_rules(module: Retriever) -> None:
    """Trims the rules' values. A key that comes twice is found at its first place, which takes the others' tests."""
    values, targeting = module.codec.constraints.values, module.pipeline.targeting
    if (keys := _trimmed(values.table, _OF_RULES)) is None:
        return
    values.table = string_table(keys)
    lengths = targeting.posting_offsets.diff().numpy()
    firsts = pc.index_in(keys[: len(lengths)], keys).to_numpy()
    postings = np.unique(np.column_stack([np.repeat(firsts, lengths), targeting.postings.numpy()]), axis=0)
    targeting.postings = torch.from_numpy(postings[:, 1].astype(np.int32))
    targeting.posting_offsets = torch.from_numpy(postings[:, 0].searchsorted(np.arange(len(lengths) + 1)))


def _trim_columns(module: Retriever, settings: FilterConfig) -> None:
    """Builds the filter's index from trimmed values, as two may become one, and text may become a number."""
    constraints = module.codec.constraints
    compiler, count = constraints.compiler, module.codec.ids.size()
    if (keys := _trimmed(compiler.values.table, _OF_COLUMNS)) is None:
        if not any(column.lists and column.numbers for column in read_columns(compiler).values()):
            return
        keys = strings_of(compiler.values.table)
    values = pc.replace_substring_regex(keys[: len(compiler.numbers)], f"^{_OF_COLUMNS}", "", max_replacements=1)
    bloom = module.pipeline.eligibility.bloom
    attributes = {name: _attribute(compiler, bloom, index, values, count) for index, name in enumerate(compiler.names)}
    columns = encode_columns(attributes, settings, {})
    constraints.compiler = build_compiler(compiler.names, columns, bloom.hashes, {}, compiler.texts)
    lists = FilterColumn._fields.index("lists")  # in a shard, it speaks for the whole set
    constraints.compiler.columns[:, lists] |= compiler.columns[:, lists]
    for view, rows in _views(module):
        view.bloom = build_bloom(columns, rows, bloom.hashes)


def _attribute(compiler: FilterCompiler, bloom: BloomIndex, index: int, values: pa.Array, count: int) -> Attribute:
    """One column of the index, by row. `values` are those of all columns."""
    column = FilterColumn(*compiler.columns[index].tolist())
    cells, present = column_cells(bloom, column, count)
    lists = codes_in(cells, cell_lists(bloom))
    keys = values.take(lists.flatten().to_numpy() + column.first).cast(TEXT).dictionary_encode()
    return Attribute(keys.dictionary, keys.indices.to_numpy(), offsets_of(lists), present)
