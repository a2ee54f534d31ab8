"""The checked events and users, in the form that the rest of a publish reads."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.columns import Attribute


@dataclass(frozen=True)
class Impressions:
    """Rows of the log that enter no history, in the order of the events."""

    users: np.ndarray
    places: np.ndarray  # among the events: that of the user's first that is no earlier, or else the user's end
    items: np.ndarray
    labels: dict[str, np.ndarray]

    def keep(self, kept: np.ndarray) -> "Impressions":
        labels = {task: values[kept] for task, values in self.labels.items()}
        return Impressions(self.users[kept], self.places[kept], self.items[kept], labels)


@dataclass(frozen=True)
class Events:
    """The event log. User u's events, oldest first, are `items[offsets[u]:offsets[u + 1]]`, and may be none."""

    user_ids: pa.LargeStringArray  # [users], distinct
    offsets: np.ndarray  # int64 [users + 1]
    items: np.ndarray  # int32 [events], indices into Items, and past their end into `former_ids`
    times: np.ndarray  # float64 [events]: Unix seconds, or the position
    name: str
    timed: bool = False  # whether `times` are seconds
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # by task: float32 [events] from 0 to 1, NaN for null
    positions: np.ndarray | None = None  # float64 [events], where they order the events of one time
    weights: np.ndarray | None = None  # float32 [events]: how much each counts, if not all alike
    former_ids: pa.LargeStringArray = field(default_factory=lambda: pa.array([], pa.large_string()))  # not in Items
    positive: np.ndarray | None = None  # bool [events], until cleaning has made `impressions` of the others
    impressions: Impressions | None = None
    report: dict[str, Any] = field(default_factory=dict)  # for the manifest: how the table's rows became these

    def users(self) -> np.ndarray:
        """Each event's user."""
        return np.repeat(np.arange(len(self.user_ids)), np.diff(self.offsets))

    def moments(self) -> np.ndarray:
        """The first of each run of a user's events that have no order among them, such as a basket's."""
        first = np.ones(len(self.times) + 1, bool)
        first[1:-1] = self.times[1:] != self.times[:-1]
        if self.positions is not None:
            first[1:-1] |= self.positions[1:] != self.positions[:-1]
        first[self.offsets] = True
        return np.flatnonzero(first[:-1])

    def keep(self, kept: np.ndarray) -> "Events":
        """The events that the mask marks. Users keep their numbers."""
        before, shown = np.concatenate([[0], np.cumsum(kept)]), self.impressions
        return replace(
            self,
            offsets=before[self.offsets],
            items=self.items[kept],
            times=self.times[kept],
            labels={task: values[kept] for task, values in self.labels.items()},
            positions=None if self.positions is None else self.positions[kept],
            weights=None if self.weights is None else self.weights[kept],
            positive=None if self.positive is None else self.positive[kept],
            impressions=shown and replace(shown, places=before[shown.places]),
        )


@dataclass(frozen=True)
class Users:
    """The users' attributes, by column."""

    ids: pa.LargeStringArray  # distinct
    attributes: dict[str, Attribute]  # by folded name
    name: str
    kinds: dict[str, str] = field(default_factory=dict)  # the declared types that have several spellings of a value


def attributes_of(users: Users | None, ids: pa.Array) -> list[dict[str, list[str]]]:
    """Each user's attributes. A user whom the table lacks has none."""
    found: list[dict[str, list[str]]] = [{} for _ in range(len(ids))]
    if users is None:
        return found
    rows = pc.index_in(ids, value_set=users.ids).fill_null(-1).to_pylist()
    for name, attribute in users.attributes.items():
        values = attribute.values.to_numpy(zero_copy_only=False)
        for user, row in zip(found, rows):
            if row >= 0 and attribute.present[row]:
                user[name] = values[attribute.codes[attribute.offsets[row] : attribute.offsets[row + 1]]].tolist()
    return found
