"""Chooses which user attributes become encoder features, and encodes the training users."""

import logging

import numpy as np
import pyarrow.compute as pc
import torch

from silvergrace.indexing.strings import string_table
from silvergrace.items.records import Attribute
from silvergrace.layers.features import UserFeatures, feature_key
from silvergrace.publish.tables.records import Events, Users
from silvergrace.rules.values import number, spellings

log = logging.getLogger("silvergrace")

MIN_USERS = 5  # a rarer value would identify its users rather than describe them
MAX_VALUES = 20_000
MAX_CAPACITY = 64
BANDS = 16


def build_features(users: Users | None, events: Events, training: np.ndarray) -> tuple[UserFeatures, np.ndarray]:
    """The layer, fitted to the `training` users, and its ids for each user of `events`: int32, padded with -1."""
    attributes: dict[str, Attribute] = {}
    owners = np.zeros(0, np.int64)  # for each row of the users table, its user in `events`, or -1
    if users is not None:
        attributes = dict(sorted(users.attributes.items()))
        owners = pc.index_in(users.ids, value_set=events.user_ids).fill_null(-1).to_numpy()
        if (owners < 0).all():
            log.warning("No user_id of %s is in %s, so the model has no user features.", users.name, events.name)
    owners = np.where(np.isin(owners, training), owners, -1)

    # The user and the value of each cell, for each attribute.
    cells = {}
    for name, attribute in attributes.items():
        holders = np.repeat(owners, np.diff(attribute.offsets))
        cells[name] = (holders[holders >= 0].astype(np.int64), attribute.codes[holders >= 0])

    ids = {name: np.full(len(attribute.values), -1) for name, attribute in attributes.items()}  # by value
    edges: dict[str, list[float]] = {}
    first_band: dict[str, int] = {}
    common: list[tuple[int, str, int]] = []
    count = 0
    for name, (_, codes) in cells.items():
        used, counts = np.unique(codes, return_counts=True)
        numbers = np.full(len(ids[name]), np.nan)
        numbers[used] = [number(value) for value in attributes[name].values.take(used).to_pylist()]
        if len(used) > BANDS and np.isfinite(numbers[used]).all():
            edges[name] = np.unique(np.quantile(numbers[codes], np.arange(1, BANDS) / BANDS, method="lower")).tolist()
            first_band[name] = count
            ids[name][used] = count + np.searchsorted(edges[name], numbers[used], side="right")
            count += len(edges[name]) + 1
        else:
            often = counts >= MIN_USERS
            common += [(-held, name, code) for held, code in zip(counts[often].tolist(), used[often].tolist())]

    keys: dict[str, int] = {}
    for _, name, code in sorted(common)[:MAX_VALUES]:
        ids[name][code] = count
        keys |= {feature_key(name, value): count for value in spellings(attributes[name].values[code].as_py())}
        count += 1

    pairs = [(holders * count + ids[name][codes])[ids[name][codes] >= 0] for name, (holders, codes) in cells.items()]
    table = _table(np.unique(np.concatenate([np.zeros(0, np.int64), *pairs])), count, len(events.user_ids))
    rows = torch.tensor(list(keys.values()), dtype=torch.int32)
    return UserFeatures(string_table(list(keys)), rows, edges, first_band, count, min(count, MAX_CAPACITY)), table


def _table(pairs: np.ndarray, count: int, users: int) -> np.ndarray:
    """Sorted `user * count + id` -> a row for each user, as `UserFeatures.encode` would give it."""
    holders, ids = np.divmod(pairs, max(1, count))
    places = np.arange(len(pairs)) - np.searchsorted(holders, holders)
    kept = places < MAX_CAPACITY
    table = np.full((users, places[kept].max(initial=-1) + 1), -1, np.int32)
    table[holders[kept], places[kept]] = ids[kept]
    return table
