"""Fits the space of attribute vectors, for `content.columns`.

A column may hold text, booleans, lists or numbers. A null adds nothing, and neither does a value that fewer than two
items held in training. A number is read by its rank, so a long tail or an absurd price does no harm. Whole numbers also
count as codes, and in a column whose name ends in `_id` they count only as that.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from silvergrace.catalog.columns import Items
from silvergrace.config import ContentConfig
from silvergrace.errors import InputError
from silvergrace.indexing.embedding.attributes import value_keys
from silvergrace.indexing.normal_forms import in_normal_forms
from silvergrace.indexing.numbers import decimals
from silvergrace.indexing.strings import string_table
from silvergrace.layers.towers.item_encoder import AttributeSpace
from silvergrace.rules.kinds import has_spellings
from silvergrace.text.messages import shown, suggest

MAX_VALUES = 16_384  # of a column
QUANTILES = np.linspace(0.01, 0.99, 12)  # of a column's distinct numbers, at which it has knots
LARGEST = 1e300  # so that the distance between two knots is finite

_KEY = "the config, key content.columns"


def fit_attributes(items: Items, config: ContentConfig, seed: int, types: Mapping[str, str]) -> AttributeSpace:
    """Gives each value and knot a direction of its own. The item tower learns which of them are alike.

    Where they outnumber the dimensions, the directions are random, as an SVD would keep only the commonest values.
    """
    names = config.column_names()
    kinds = {name: types[name] for name in names if has_spellings(types.get(name, ""))}
    values, knots = zip(*(_vocabulary(items, name, kinds.get(name, "")) for name in names))
    keys = pa.concat_arrays([value_keys(index, some) for index, some in enumerate(values)])
    count = len(keys) + sum(map(len, knots))
    vectors = np.eye(count) if count <= config.width else np.random.default_rng(seed).normal(size=(count, config.width))
    units = torch.tensor(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), dtype=torch.float16)
    joined = torch.from_numpy(np.concatenate(knots))
    return AttributeSpace(names, string_table(keys), joined, list(map(len, knots)), units, torch.zeros(0, 0), kinds)


def _vocabulary(items: Items, name: str, kind: str) -> tuple[pa.LargeStringArray, np.ndarray]:
    """A column's values that relate some items to each other, and its knots if it is a quantity.

    Whole numbers may be codes as well as amounts, so they are read both ways.
    """
    if name not in items.attributes:
        advice = suggest(name, items.attributes) if items.attributes else "Add it, or leave it out."
        raise InputError(f"{_KEY}: {items.name} has no column {shown(name)}. {advice}")
    column = in_normal_forms(items.attributes[name], kind)
    holders, numbers = np.bincount(column.codes, minlength=len(column.values)), decimals(column.values)
    numeric, knots = ~np.isnan(numbers), np.zeros(0)
    useful = (holders > 1) & (holders < len(items.ids))
    if not name.endswith("_id") and numeric.sum() > 1 and 2 * holders[numeric].sum() > holders.sum():
        knots = np.unique(np.quantile(numbers[numeric].clip(-LARGEST, LARGEST), QUANTILES, method="nearest"))
        if (numbers != np.floor(numbers))[numeric].any():
            useful &= ~numeric
    if not useful.any() and len(knots) < 2:
        reason = "is the same in every row" if holders.max(initial=0) > 1 else "has no value that two items share"
        raise InputError(
            f"{_KEY}: {shown(name)} of {items.name} {reason}, so it cannot tell which items are alike. Leave it out."
        )
    table = pa.table({"value": column.values, "holders": holders}).filter(useful)
    order = pc.sort_indices(table, [("holders", "descending"), ("value", "ascending")])
    return table["value"].take(order[:MAX_VALUES]).combine_chunks(), knots
