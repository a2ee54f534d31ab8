"""Chooses which user attributes become encoder features, and encodes the training users.

In long lists and among many attributes, values that say nothing of the events are dropped, because they would drown the
useful ones.
"""

import functools
import logging
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch

from silvergrace.catalog.columns import Attribute
from silvergrace.indexing.normal_forms import forms_of
from silvergrace.indexing.numbers import decimals
from silvergrace.indexing.strings import string_table, strings_of
from silvergrace.layers.codec.features import UserFeatures
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.codec.user_keys import feature_key
from silvergrace.publish.tables.columns import Events, Users
from silvergrace.publish.training.significance import UserProfiles
from silvergrace.rules.values import unicode_forms

log = logging.getLogger("silvergrace")

MIN_USERS = 5  # a rarer value would identify its users rather than describe them
MAX_VALUES = 20_000
MAX_CAPACITY = 64
BANDS = 16
UNTESTED = 4  # features that a user may have without evidence for them; more would drown the others
LONG = 8  # values in a list, beyond which each needs evidence of its own
SIGNIFICANT = 4.0  # standard deviations
ORDERED = 2.0  # how much more the bands of a quantity differ than the values within one

LazyProfiles = Callable[[], UserProfiles]  # they are costly, and most logs need none


class Features(NamedTuple):
    """The layer that encodes a request's user attributes, and the training users as it encodes them."""

    layer: UserFeatures
    table: np.ndarray  # int32 [users, any]: each user's ids, padded with -1
    lists: torch.Tensor  # as `UserEncoder.feature_lists`
    report: dict[str, Any]


FEATURE_CLASSES = Features, UserFeatures, StringTable  # of which `Features` are made


@dataclass
class _Field:
    """One attribute of the training users, and which features it gets."""

    attribute: Attribute
    cell_users: np.ndarray  # [cells]: the user
    codes: np.ndarray  # [cells]: the value
    counts: np.ndarray  # [values]
    chosen: np.ndarray  # bool [values]: those with an id of their own
    length: int  # of nearly the longest list
    edges: list[float] | None = None
    bands: np.ndarray | None = None  # [values]
    significance: np.ndarray | None = None  # [values]: the evidence for each, if they were chosen by it


def build_features(
    users: Users | None, events: Events, training: np.ndarray, profiles: LazyProfiles, texts: Container[str] = ()
) -> Features:
    """Chooses features from the `training` users. The attributes in `texts` are declared not to be quantities."""
    kinds = {} if users is None else users.kinds
    fields, profiles = _read_fields(users, events, training, kinds), functools.cache(profiles)
    report: dict[str, Any] = {}
    for name, field in fields.items():
        if name not in texts and name not in kinds and _is_numeric(field):
            _band(field, profiles())
            if field.edges is None:
                report[name] = "Its numbers are read as codes, as their order says nothing of the events."
    for name in _over_budget(fields, profiles):
        field = fields[name]
        common, banded = int(field.chosen.sum()), field.edges is not None
        field.significance = profiles().of_groups(field.cell_users, field.codes, len(field.counts)).each
        field.chosen &= field.significance >= SIGNIFICANT
        field.edges = field.bands = None
        if banded:
            report[name] = "Its bands are left out. They say nothing of the events, and would drown others."
        elif lost := common - int(field.chosen.sum()):
            report[name] = (
                f"{lost:,} of {common:,} values left out. They say nothing of the events, and would drown others."
            )
    return _assign_ids(fields, len(events.user_ids), report, kinds)


def extend_features(
    earlier: UserFeatures, lists: torch.Tensor, users: Users | None, events: Events, training: np.ndarray
) -> Features:
    """An earlier model's features under the same ids, and after them the common new values of the same attributes.

    `lists` are its encoder's. Quantities keep their bands, and long lists gain nothing, as each value needs evidence.
    """
    keys = dict(zip(strings_of(earlier.keys).to_pylist(), earlier.ids.tolist()))
    known = {key.partition(feature_key("", ""))[0]: id for key, id in keys.items()}  # a value's id, by attribute
    fields = _read_fields(users, events, training, earlier.kinds)
    count, numbers, ids = earlier.count, lists.tolist(), {}
    for name, field in fields.items():
        values = field.attribute.values.to_pylist()
        ids[name] = np.array([keys.get(feature_key(name, value), -1) for value in values])
        if name in earlier.edges:
            quantities = decimals(field.attribute.values)
            bands = np.searchsorted(earlier.edges[name], quantities, side="right")
            field.bands = np.where(np.isnan(quantities), -1, bands)
        elif name in known and field.length <= LONG:
            common = np.flatnonzero(field.chosen & (ids[name] < 0))
            for code in common[np.argsort(-field.counts[common], kind="stable")][: max(MAX_VALUES - count, 0)]:
                keys |= {feature_key(name, text): count for text in unicode_forms(values[code])}
                if numbers:
                    numbers.append(numbers[known[name] + 1] if field.length > 1 else max(numbers) + 1)
                ids[name][code], count = count, count + 1
    rows, first_band = torch.tensor(list(keys.values()), dtype=torch.int32), earlier.first_band
    layer = UserFeatures(
        string_table(list(keys)), rows, earlier.edges, first_band, count, min(count, MAX_CAPACITY), earlier.kinds
    )
    table = _encode(fields, ids, first_band, count, len(events.user_ids))
    return Features(layer, table, torch.tensor(numbers, dtype=torch.int32), {})


def _read_fields(users: Users | None, events: Events, training: np.ndarray, kinds: dict[str, str]) -> dict[str, _Field]:
    if users is None:
        return {}
    owners = pc.index_in(users.ids, value_set=events.user_ids).fill_null(-1).to_numpy()
    if (owners < 0).all():
        log.warning("No user_id of %s is in %s, so the model has no user features.", users.name, events.name)
    owners = np.where(np.isin(owners, training), owners, -1)
    fields = {}
    for name, attribute in sorted(users.attributes.items()):
        if name in kinds:
            forms = forms_of(attribute.values, kinds[name]).dictionary_encode()
            attribute = replace(attribute, values=forms.dictionary, codes=forms.indices.to_numpy()[attribute.codes])
        lengths = np.diff(attribute.offsets)
        cell_users = np.repeat(owners, lengths).astype(np.int64)
        if (cell_users >= 0).any():
            codes = attribute.codes[cell_users >= 0]
            counts = np.bincount(codes, minlength=len(attribute.values))
            length = int(np.quantile(lengths[(owners >= 0) & (lengths > 0)], 0.99, method="higher"))
            fields[name] = _Field(attribute, cell_users[cell_users >= 0], codes, counts, counts >= MIN_USERS, length)
    return fields


def _is_numeric(field: _Field) -> bool:
    """Whether it may be a quantity. A list of whole numbers is one of ids, such as audience segments."""
    numbers = decimals(field.attribute.values.filter(field.counts > 0))
    return bool(len(numbers) > BANDS and np.isfinite(numbers).all() and (field.length == 1 or (numbers % 1).any()))


def _band(field: _Field, profiles: UserProfiles) -> None:
    """Cuts it into bands if its order matters: near ages behave alike, and stores with near numbers do not."""
    numbers = np.nan_to_num(decimals(field.attribute.values))
    edges = np.unique(np.quantile(numbers[field.codes], np.arange(1, BANDS) / BANDS, method="lower"))
    bands, common = np.searchsorted(edges, numbers, side="right"), field.chosen[field.codes]
    cell_users, codes = field.cell_users[common], field.codes[common]
    values = profiles.of_groups(cell_users, codes, len(numbers), bands[codes])
    if values.together >= SIGNIFICANT:
        view = values.spread.argmax()
        if profiles.of_groups(cell_users, bands[codes], BANDS).spread[view] < ORDERED * values.spread[view]:
            return
    else:
        field.chosen &= values.each >= 2 * SIGNIFICANT  # such as the 0 that stands for an unknown age
    field.edges, field.bands = edges.tolist(), bands


def _over_budget(fields: dict[str, _Field], profiles: LazyProfiles) -> list[str]:
    """The attributes that keep only their significant values, as users have too many features to keep all."""
    used = {name: field for name, field in fields.items() if field.chosen.any() or field.edges is not None}
    if sum(field.length for field in used.values()) <= UNTESTED:
        return []
    significance = {}
    for name, field in used.items():
        groups = field.codes if field.bands is None else field.bands[field.codes]
        significance[name] = profiles().of_groups(field.cell_users, groups, len(field.counts)).together
    budget, excess = UNTESTED, []
    for name in sorted(used, key=lambda name: -significance[name]):
        length = used[name].length
        if significance[name] >= SIGNIFICANT and length <= LONG:
            continue
        if length > budget:
            excess.append(name)
        else:
            budget -= length
    return sorted(excess)


def _assign_ids(fields: dict[str, _Field], user_count: int, report: dict[str, Any], kinds: dict[str, str]) -> Features:
    """Numbers the features. A user with too many keeps the lowest: bands, then single values, then lists' values."""
    edges = {name: field.edges for name, field in fields.items() if field.edges is not None}
    first_band: dict[str, int] = {}
    owners: list[str] = []  # by id
    for name in edges:
        first_band[name] = len(owners)
        owners += [name] * (len(edges[name]) + 1)

    common = [
        (-int(field.counts[code]), name, code)
        for name, field in fields.items()
        for code in np.flatnonzero(field.chosen).tolist()
    ]

    def priority(value: tuple[int, str, int]) -> tuple[int, float]:
        field = fields[value[1]]
        return field.length, 0.0 if field.significance is None else -field.significance[value[2]]

    ids = {name: np.full(len(field.counts), -1) for name, field in fields.items()}
    keys: dict[str, int] = {}
    for _, name, code in sorted(sorted(common)[:MAX_VALUES], key=priority):
        ids[name][code] = len(owners)
        keys |= {
            feature_key(name, text): len(owners) for text in unicode_forms(fields[name].attribute.values[code].as_py())
        }
        owners.append(name)

    count = len(owners)
    table = _encode(fields, ids, first_band, count, user_count)
    rows = torch.tensor(list(keys.values()), dtype=torch.int32)
    layer = UserFeatures(string_table(list(keys)), rows, edges, first_band, count, min(count, MAX_CAPACITY), kinds)
    lists = [name for name in dict.fromkeys(owners) if fields[name].length > 1]
    numbers = [lists.index(name) if name in lists else len(lists) + id for id, name in enumerate(owners)]
    return Features(layer, table, torch.tensor([-1, *numbers] if lists else [], dtype=torch.int32), report)


def _encode(
    fields: dict[str, _Field], ids: dict[str, np.ndarray], first_band: dict[str, int], count: int, users: int
) -> np.ndarray:
    """A row for each user, as `UserFeatures.encode` would give it. `ids` are those of each attribute's values."""
    found = [np.zeros(0, np.int64)]
    for name, field in fields.items():
        found.append((field.cell_users * count + ids[name][field.codes])[ids[name][field.codes] >= 0])
        if field.bands is not None:
            bands = field.bands[field.codes]
            found.append((field.cell_users * count + first_band[name] + bands)[bands >= 0])
    pairs = np.unique(np.concatenate(found))
    cell_users, ids_held = np.divmod(pairs, max(1, count))
    places = np.arange(len(pairs)) - np.searchsorted(cell_users, cell_users)
    kept = places < MAX_CAPACITY
    table = np.full((users, places[kept].max(initial=-1) + 1), -1, np.int32)
    table[cell_users[kept], places[kept]] = ids_held[kept]
    return table
