"""What a change to the catalog names, checked and in canonical form. This does not import torch.

A row is read by itself, as `read_items` would read a table of it, so that it means the same in any batch.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from silvergrace.errors import InputError
from silvergrace.fields import COLLECTIONS, plain, read_id, read_ids, read_key, read_text, read_vector
from silvergrace.items.names import LOOKS, OWNERS, RESERVED, column_name, meant_as
from silvergrace.messages import shown
from silvergrace.rules.spelling import spell
from silvergrace.times import ADVICE, COUNT, NO_FLIGHT, NO_FLIGHT_REASON, to_seconds

_LOOKS = {name: re.compile(pattern, re.DOTALL).fullmatch for name, pattern in LOOKS.items()}
_GLANCE = 200  # characters of a cell, which bounds the time that those patterns take


class Row(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An upserted item. A host's state holds these, so a field never changes its meaning."""

    item_id: str
    text: str = ""  # the title, and then the text
    embedding: tuple[float, ...] | None = None
    sid: tuple[int, ...] | None = None
    targeting: str = ""
    start: float | None = None  # Unix seconds
    end: float | None = None
    attributes: dict[str, tuple[str, ...] | None] = {}


class Names(NamedTuple):
    """What a pause or a resume names."""

    item_ids: list[str]
    campaign_ids: list[str]
    advertiser_ids: list[str]


def parse_ids(ids: Any, field: str = "item_ids") -> list[str]:
    return list(dict.fromkeys(read_ids(ids, field, ordered=False)))


def parse_names(item_ids: Any = None, campaign_ids: Any = None, advertiser_ids: Any = None) -> Names:
    """A campaign or an advertiser is an attribute too, and so is spelt as one."""
    campaigns, advertisers = parse_ids(campaign_ids, "campaign_ids"), parse_ids(advertiser_ids, "advertiser_ids")
    return Names(parse_ids(item_ids), list(map(spell, campaigns)), list(map(spell, advertisers)))


def parse_rows(items: Any, renames: Mapping[str, str]) -> list[Row]:
    """`renames` is the config's `columns.items`."""
    if hasattr(items, "iloc") and hasattr(items, "columns"):
        named = items.reset_index() if any(name not in [None, *items.columns] for name in items.index.names) else items
        _refuse_repeated(named.columns)
        items = named.astype(object).where(named.notna(), None).to_dict("records")
    elif hasattr(items, "to_pylist"):
        _refuse_repeated(getattr(items, "column_names", ()))
        items = items.to_pylist()
    if isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable):
        raise InputError(f'items: expected a list of rows such as [{{"item_id": "sku-4"}}], not {shown(items)}.')
    ours = {column_name(theirs): column_name(name) for name, theirs in renames.items()}
    rows: list[Row] = []
    places: dict[str, int] = {}
    for index, item in enumerate(items):
        try:
            rows.append(row := _row(_cells(item, ours), set(ours.values())))
            if (first := places.setdefault(row.item_id, index)) != index:
                raise InputError(f"field item_id: {shown(row.item_id)} is repeated from items[{first}]. Keep one row.")
        except InputError as error:
            raise InputError(f"items[{index}], {error}") from None
    return rows


def _refuse_repeated(headers: Iterable[Any]) -> None:
    """As rows, a table keeps only the last of two such columns, which could drop a rule."""
    for header, count in Counter(headers).items():
        if count > 1:
            raise InputError(f"items: the column {shown(header)} is given twice. Keep one.")


def _is_null(cell: Any) -> bool:
    """pandas' NaT is a date that differs from itself, and its NA cannot be compared at all."""
    return type(cell).__name__ == "NAType" or cell == "" or (isinstance(cell, float | date) and cell != cell)


def _cells(item: Any, ours: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        raise InputError(f'expected an object such as {{"item_id": "sku-4"}}, not {shown(item)}.')
    cells: dict[str, Any] = {}
    for header, cell in item.items():
        if not isinstance(header, str) or not header.strip():
            raise InputError(f"a column's name must be text, not {shown(header)}.")
        name = _column_name(header)
        if (name := ours.get(name, name)) in cells:
            raise InputError(f"field {shown(header)} is given twice, as names ignore case and spaces. Keep one.")
        cell = plain(cell.astype("datetime64[us]") if isinstance(cell, np.datetime64) else cell)
        cells[name] = None if _is_null(cell) else cell
    return cells


def _row(cells: dict[str, Any], configured: set[str]) -> Row:
    get = cells.get
    if get("item_id") is None:
        raise InputError("field item_id: the id is empty. Fill it in, or remove the row.")
    start, end = (_bound(get(field), field) for field in ("start", "end"))
    if start is not None and end is not None and start >= end:
        raise InputError("field end: the item could never be served, as its end is not after its start.")
    present = tuple(name for name in LOOKS if name in cells)
    gaps = [name for name in LOOKS if get(name) is None]
    attributes = {name: _attribute(name, cell) for name, cell in cells.items() if name not in RESERVED}
    for name, keys in attributes.items():
        like = tuple(gap for gap in gaps if keys and _LOOKS[gap](keys[0], 0, _GLANCE))
        if name not in configured and (meant := _meant(name, present, like)):
            raise InputError(
                f"field {name}: this looks like a misspelt {meant}, and ignoring it would serve the ad too widely. "
                "Rename it."
            )
    embedding = read_vector(get("embedding"), "embedding")
    return Row(
        read_id(cells["item_id"], "item_id"),
        " ".join(word for field in ("title", "text") for word in _words(get(field), field)).strip(),
        None if embedding is None else tuple(embedding.tolist()),
        _sid(get("sid")),
        _rule(get("targeting")),
        start,
        end,
        attributes,
    )


@lru_cache(1024)
def _column_name(header: str) -> str:
    return column_name(read_text(header, shown(header)))


@lru_cache(1024)
def _meant(name: str, present: tuple[str, ...], like: tuple[str, ...]) -> str | None:
    return meant_as(name, present, like.__contains__)


def _values(cell: Any) -> list[Any]:
    """With the types of Arrow and pandas as text or numbers."""
    values = cell if isinstance(cell, COLLECTIONS) else [cell]
    return [str(one) if isinstance(one, date) else float(one) if isinstance(one, Decimal) else one for one in values]


def _words(cell: Any, field: str) -> list[str]:
    words = [] if cell is None else _values(cell)
    return [read_text(word, field) if isinstance(word, str) else read_key(word, field) for word in words]


def _attribute(name: str, cell: Any) -> tuple[str, ...] | None:
    if cell is None:
        return None
    if type(cell) is int and cell.bit_length() <= 64:  # the usual cells, which need none of the steps below
        return (str(cell),)
    if type(cell) is str and cell.isascii():
        return (cell,)
    if name in OWNERS and not isinstance(cell, COLLECTIONS):
        cell = read_id(cell, name)
    return tuple(read_key(value, name[:80]) for value in _values(cell))


def _rule(cell: Any) -> str:
    if cell is None or isinstance(cell, bool):
        return "" if cell is None else spell(cell)
    if not isinstance(cell, str):
        raise InputError(f"field targeting: {shown(cell)} is not a rule. Write it as text, such as country = 'US'.")
    return read_text(cell, "targeting") if cell.strip() else ""


def _bound(cell: Any, field: str) -> float | None:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return None
    if type(cell) is float and cell.is_integer():
        cell = int(cell)
    try:
        seconds = to_seconds(cell)
    except InputError as error:
        raise InputError(f"field {field}: {error}") from None
    if NO_FLIGHT[0] <= seconds < NO_FLIGHT[1] and re.fullmatch(COUNT, str(cell).strip()):
        raise InputError(f"field {field}: {seconds:.15g} {NO_FLIGHT_REASON} {ADVICE}")
    return seconds


def _sid(cell: Any) -> tuple[int, ...] | None:
    if cell is None:
        return None
    codes = list(map(plain, cell)) if isinstance(cell, list | tuple) else []
    if not codes or not all(type(code) in (int, float) and 0 <= code < 2**31 and code == int(code) for code in codes):
        raise InputError(f"field sid: expected a list of integers from 0, such as [3, 0, 17], not {shown(cell)}.")
    return tuple(map(int, codes))
