"""The checked events and users, in the form that the rest of a publish reads."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from silvergrace.items.records import Attribute


@dataclass(frozen=True)
class Events:
    """User u's events, oldest first, are `items[offsets[u]:offsets[u + 1]]`."""

    user_ids: pa.LargeStringArray  # [users], distinct
    offsets: np.ndarray  # int64 [users + 1]
    items: np.ndarray  # int32 [events], indices into Items
    times: np.ndarray  # float64 [events]: Unix seconds, or the position
    name: str
    timed: bool = False  # whether `times` are seconds
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # by task: float32 [events] from 0 to 1, NaN for null


@dataclass(frozen=True)
class Users:
    ids: pa.LargeStringArray  # distinct
    attributes: dict[str, Attribute]  # by folded name
    name: str
