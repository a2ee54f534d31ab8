"""Upserted rows as the columns that the builders read."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from silvergrace.items.records import Attribute, Items
from silvergrace.live.edits import Row
from silvergrace.messages import shown

_TEXT = pa.large_string()


def items_of(rows: Sequence[Row], columns: Iterable[str], content: bool = False) -> Items:
    """With the attributes `columns`. With `content` it has the text too, and what every row has of embedding and sid.

    It has no `targeting`, as rules are compiled apart.
    """

    def matrix(cells: Sequence[Sequence[float] | None], kind: type) -> np.ndarray | None:
        widths = {len(cell or ()) for cell in cells}
        return np.array(cells, kind) if len(widths) == 1 and widths != {0} else None

    ids = pa.array([row.item_id for row in rows], _TEXT)
    return Items(
        ids=ids,
        text=pa.array([row.text for row in rows], _TEXT) if content else None,
        embedding=matrix([row.embedding for row in rows], np.float32) if content else None,
        sid=matrix([row.sid for row in rows], np.int32) if content else None,
        targeting=None,
        start=np.array([-np.inf if row.start is None else row.start for row in rows], np.float64),
        end=np.array([np.inf if row.end is None else row.end for row in rows], np.float64),
        attributes={name: _attribute([row.attributes.get(name) for row in rows]) for name in columns},
        name="the upserted items",
        locate=locator(ids),
    )


def locator(ids: pa.Array) -> Callable[[int, str], str]:
    return lambda index, field: f"the upserted item {shown(ids[index].as_py())}, field {field}"


def join_items(first: Items, second: Items, picks: np.ndarray, columns: Iterable[str]) -> Items:
    """The rows `picks` of `first` followed by `second`, without content or rules. A column that one lacks is null."""
    count, locators = len(first.ids), (first.locate, second.locate)  # which, unlike the items, hold no column

    def locate(index: int, field: str) -> str:
        row = int(picks[index])
        return locators[0](row, field) if row < count else locators[1](row - count, field)

    def column(items: Items, name: str) -> Attribute:
        return items.attributes.get(name) or null_column(len(items.ids))

    return Items(
        ids=pa.concat_arrays([first.ids, second.ids]).take(picks),
        text=None,
        embedding=None,
        sid=None,
        targeting=None,
        start=np.concatenate([first.start, second.start])[picks],
        end=np.concatenate([first.end, second.end])[picks],
        attributes={name: _join(column(first, name), column(second, name), picks) for name in columns},
        name=first.name,
        locate=locate,
    )


def _attribute(cells: list[tuple[str, ...] | None]) -> Attribute:
    lists = pa.array(cells, pa.large_list(_TEXT))
    keys, present = lists.flatten().dictionary_encode(), lists.is_valid().to_numpy(zero_copy_only=False)
    return Attribute(keys.dictionary, keys.indices.to_numpy(), lists.offsets.to_numpy(), present)


def null_column(count: int) -> Attribute:
    return Attribute(pa.array([], _TEXT), np.zeros(0, np.int32), np.zeros(count + 1, np.int64), np.zeros(count, bool))


def _join(first: Attribute, second: Attribute, picks: np.ndarray) -> Attribute:
    """A value that no picked row holds is dropped."""
    keys = pa.concat_arrays([first.values, second.values]).dictionary_encode()
    codes = keys.indices.take(np.concatenate([first.codes, len(first.values) + second.codes]))
    offsets = np.concatenate([first.offsets, first.offsets[-1] + second.offsets[1:]])
    lists = pa.LargeListArray.from_arrays(offsets, codes).take(picks)
    used, present = lists.flatten().dictionary_encode(), np.concatenate([first.present, second.present])[picks]
    return Attribute(keys.dictionary.take(used.dictionary), used.indices.to_numpy(), lists.offsets.to_numpy(), present)
