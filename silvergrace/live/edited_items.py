"""A set of edited items that stays small when they are millions."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

_OTHER = ""  # stands for all the columns that are not kept apart


class EditedItems:
    """The items with an edit of one kind, such as one that holds. Of the published ones it knows in which `columns`."""

    def __init__(self, size: int, columns: Collection[str]) -> None:
        self._size, self._apart = size, columns
        self._flags: dict[str, np.ndarray] = {}  # by column, and then by row
        self._published = 0
        self.unpublished: set[str] = set()

    def __len__(self) -> int:
        return self._published + len(self.unpublished)

    def has(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._flags[name][rows] & (rows >= 0) if name in self._flags else np.zeros(len(rows), bool)

    def set_cells(self, name: str, rows: np.ndarray, flags: np.ndarray) -> None:
        """Says which of some distinct rows have such an edit in one column."""
        if name not in self._flags:
            if not flags.any():
                return
            self._flags = self._flags | {name: np.zeros(self._size, bool)}
        before = self._count(rows)
        self._flags[name][rows] = flags
        self._published += self._count(rows) - before

    def set_items(self, ids: Sequence[str], rows: np.ndarray, columns: Mapping[str, Sequence[str]]) -> None:
        """Says in which `columns` each of some items has such an edit, if in any. `rows` has -1 for the unpublished."""
        published, names = rows >= 0, []
        for item_id, is_published in zip(ids, published.tolist()):
            if is_published:
                names.append({name if name in self._apart else _OTHER for name in columns.get(item_id, ())})
            else:
                (self.unpublished.add if item_id in columns else self.unpublished.discard)(item_id)
        for name in set(self._flags).union(*names):
            self.set_cells(name, rows[published], np.array([name in some for some in names], bool))

    def _count(self, rows: np.ndarray) -> int:
        return int(np.count_nonzero(np.any([flags[rows] for flags in self._flags.values()], 0)))
