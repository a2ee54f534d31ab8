"""A catalog by row: one item's cells as edits keep and compare them, and conversions from and to columns.

A host's state and a folded model hold these, so a change of form is a change of both formats.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from silvergrace.catalog.column_names import RESERVED
from silvergrace.catalog.columns import Attribute, ContentColumns, Items
from silvergrace.rules.canonical import canonicalize
from silvergrace.rules.points import read_point
from silvergrace.text.messages import shown

Value = tuple[str, ...] | None  # an attribute's canonical keys, or one text for a rule or a time; None is null
Values = dict[str, Value]  # by column

# Two more columns hold what is not a value: the digest of the content, and the item's being there at all.
CONTENT, PRESENCE = "text", "item_id"
PRESENT: Value = ("",)

_TEXT = pa.large_string()
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,40})?")


class ItemContent(Struct, frozen=True, omit_defaults=True, gc=False):
    """What an item's vector and Semantic ID are made from."""

    digest: int  # by `content_digests`
    text: str = ""  # the title, and then the text
    embedding: bytes | None = None  # float32
    sid: tuple[int | str, ...] | None = None  # codes, or a pretrained decoder's tokens by id or by text
    # For `content.columns`: what the item held when it was given this content, in the columns that have changed since.
    attributes: tuple[tuple[str, Value], ...] = ()


class Row(Struct, frozen=True, gc=False):
    """An upsert's cells for one item, or all those of an edited item."""

    item_id: str
    values: Values
    content: ItemContent | None = None  # without it, the item keeps its vector and Semantic ID

    @property
    def targeting(self) -> str:
        return (self.values.get("targeting") or ("",))[0]

    def attributes(self) -> Iterable[str]:
        return [name for name in self.values if name not in RESERVED]

    def flight(self) -> tuple[float, float]:
        """The start and the end in Unix seconds, infinite where it is open."""
        start, end = self.values.get("start"), self.values.get("end")
        return float(start[0]) if start else -math.inf, float(end[0]) if end else math.inf


def rule_value(text: str | None) -> Value:
    return (rule,) if text and (rule := text.strip()) else None


def time_value(seconds: float) -> Value:
    return (repr(seconds),) if math.isfinite(seconds) else None


def content_value(digest: int) -> Value:
    return (str(digest),)


def typed_key(key: str) -> Any:
    """A key as JSON would hold it. To rules, a number or a boolean equals its text, so nothing is lost."""
    if key in ("true", "false"):
        return key == "true"
    if not _NUMBER.fullmatch(key):
        return key
    number = float(key) if "." in key else int(key)
    return number if canonicalize(number) == key else key


def typed_value(value: Value, as_text: bool) -> Any:
    """A cell as JSON would hold it, where a list of one is that value."""
    cells = None if value is None else list(value if as_text else map(typed_key, value))
    return cells[0] if cells and len(cells) == 1 else cells


def as_list(cell: Any) -> list[Any] | None:
    """A `typed_value` of a column that holds lists."""
    return cell if cell is None or type(cell) is list else [cell]


def split_cells(values: Values, marks: Mapping[str, str]) -> Values:
    """Splits the values of an edit that was made under a version whose `columns.lists` lacked these marks."""
    for name, mark in marks.items():
        if mark and name not in RESERVED and (keys := values.get(name)) and any(mark in key for key in keys):
            values = values | {name: tuple(filter(None, (one.strip() for key in keys for one in key.split(mark))))}
    return values


def is_place(keys: tuple[str, ...]) -> bool:
    """Whether it is plainly a point. Two whole numbers are more likely a set, such as of segments."""
    return len(keys) == 2 and "." in keys[0] and "." in keys[1] and bool(read_point(list(keys)))


def other_point(one: Value, other: Value) -> bool:
    """Whether two lists of the same values differ as points, as `[5, 6]` and `[6, 5]` do, or `[5, 5]` and `[5]`."""
    return one != other and bool(read_point(list(one or ())) or read_point(list(other or ())))


def differing_columns(first: Values, second: Values) -> Iterator[str]:
    """The columns in which the two do not say the same. One that either lacks is null. Only a point has an order."""
    for name in first.keys() | second.keys():
        one, other = first.get(name), second.get(name)
        if one != other and (one is None or other is None or {*one} != {*other} or other_point(one, other)):
            yield name


def same_values(first: Values, second: Values) -> bool:
    return next(differing_columns(first, second), None) is None


def values_of(items: Items, rows: np.ndarray) -> list[Values]:
    """Every cell of those rows."""
    rules = [None] * len(rows) if items.targeting is None else items.targeting.take(rows).to_pylist()
    columns: dict[str, Iterable[Value]] = {
        PRESENCE: [PRESENT] * len(rows),
        "targeting": map(rule_value, rules),
        "start": map(time_value, items.start[rows].tolist()),
        "end": map(time_value, items.end[rows].tolist()),
        **{name: _cells(column, rows) for name, column in items.attributes.items()},
    }
    if items.digests is not None:
        columns[CONTENT] = map(content_value, items.digests[rows].tolist())
    return [dict(zip(columns, cells)) for cells in zip(*columns.values())]


def contents_of(items: Items | ContentColumns, rows: np.ndarray) -> list[ItemContent]:
    assert items.digests is not None
    none = [None] * len(rows)
    texts = [""] * len(rows) if items.text is None else items.text.take(rows).to_pylist()
    embeddings = none if items.embedding is None else [vector.tobytes() for vector in items.embedding[rows]]
    tokens, cells = items.sid_tokens, [] if items.sid is None else items.sid[rows].tolist()
    sids = [tuple(one if one >= 0 else tokens[~one] for one in sid) for sid in cells] or none
    return list(map(ItemContent, items.digests[rows].tolist(), texts, embeddings, sids))


def items_of(rows: Sequence[Row], columns: Iterable[str], content: bool = False) -> Items:
    """Rows as `Items` with the attributes `columns`, and no `targeting`, as rules are compiled apart.

    With `content` it has the text too, and what every row has of embedding and sid.
    """
    ids = pa.array([row.item_id for row in rows], _TEXT)
    contents = [row.content for row in rows if row.content is not None] if content else []
    embeddings = [np.frombuffer(one.embedding or b"", np.float32) for one in contents]
    sid, tokens = sid_column([one.sid or () for one in contents])
    start, end = np.array([row.flight() for row in rows], np.float64).reshape(-1, 2).T.copy()
    return Items(
        ids=ids,
        text=pa.array([one.text for one in contents], _TEXT) if content else None,
        embedding=_matrix(embeddings, np.float32),
        sid=sid,
        targeting=None,
        start=start,
        end=end,
        attributes={name: _attribute([row.values.get(name) for row in rows]) for name in columns},
        name="the upserted items",
        locate=locator(ids),
        sid_tokens=tokens,
    )


def sid_column(
    sids: Iterable[Sequence[int | str]], known: Iterable[str] = ()
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """`Items.sid`, or None unless all have one length, and `Items.sid_tokens`, which go on from those `known`."""
    numbers = {token: ~at for at, token in enumerate(known)}
    cells = [
        tuple(numbers.setdefault(one, ~len(numbers)) if isinstance(one, str) else one for one in sid) for sid in sids
    ]
    return _matrix(cells, np.int32), tuple(numbers)


def locator(ids: pa.Array) -> Callable[[int, str], str]:
    return lambda index, field: f"the upserted item {shown(ids[index].as_py())}, field {field}"


def _matrix(cells: Sequence[np.ndarray] | Sequence[tuple[int, ...]], kind: type) -> np.ndarray | None:
    widths = {len(cell) for cell in cells}
    return np.array(cells, kind) if len(widths) == 1 and widths != {0} else None


def _cells(column: Attribute, rows: np.ndarray) -> list[Value]:
    lists = pa.LargeListArray.from_arrays(column.offsets, column.codes).take(rows)
    keys, ends = column.values.take(lists.flatten()).to_pylist(), lists.offsets.to_pylist()
    cells = zip(ends, ends[1:], column.present[rows].tolist())
    return [tuple(keys[start:end]) if present else None for start, end, present in cells]


def _attribute(cells: list[Value]) -> Attribute:
    lists = pa.array(cells, pa.large_list(_TEXT))
    keys, present = lists.flatten().dictionary_encode(), lists.is_valid().to_numpy(zero_copy_only=False)
    return Attribute(keys.dictionary, keys.indices.to_numpy(), lists.offsets.to_numpy(), present)
