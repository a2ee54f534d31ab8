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


def _attribute(cells: list[tuple[str, ...] | None]) -> Attribute:
    lists = pa.array(cells, pa.large_list(_TEXT))
    keys, present = lists.flatten().dictionary_encode(), lists.is_valid().to_numpy(zero_copy_only=False)
    return Attribute(keys.dictionary, keys.indices.to_numpy(), lists.offsets.to_numpy(), present)
