"""The config's section on how tables are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from silvergrace.catalog.column_names import column_name
from silvergrace.errors import InputError
from silvergrace.text.times import DateOrder


@dataclass(frozen=True)
class Columns:
    """The config's `columns`. `items`, `events` and `users` map our name for a column to the table's."""

    items: dict[str, str] = field(default_factory=dict)
    events: dict[str, str] = field(default_factory=dict)
    users: dict[str, str] = field(default_factory=dict)
    date_order: DateOrder | None = None  # of dates such as 03/04/2026; by default, a table's dates must settle it
    lists: dict[str, str] = field(default_factory=dict)  # a column -> the mark between its values; "" keeps it as text

    def __post_init__(self) -> None:
        for name, mark in self.marks(self.items).items():
            if mark and name in ("item_id", "targeting", "start", "end"):
                raise InputError(f"{name} has one value for each item. Take it out of [columns.lists].")

    def marks(self, renames: Mapping[str, str]) -> dict[str, str]:
        """`lists` by folded name, for a table with these `renames`. A column may be named as ours or as its own."""
        marks = {column_name(name): mark for name, mark in self.lists.items()}
        return by_our_names(self.lists, renames) | marks

    def types(self) -> Mapping[str, str]:
        """The declared types of the items' attributes, by our folded names."""
        return {}


@dataclass(frozen=True)
class TypedColumns(Columns):
    """`Columns` with the config's `item_attributes`, which is all that reading items or an upsert needs."""

    declared: dict[str, str] = field(default_factory=dict)

    def types(self) -> Mapping[str, str]:
        return self.declared


def by_our_names(settings: Mapping[str, str], renames: Mapping[str, str]) -> dict[str, str]:
    """Settings by our folded names for columns. Each was named so, or by its header in a table with `renames`."""
    given = {column_name(name): setting for name, setting in settings.items()}
    theirs = {column_name(ours): column_name(header) for ours, header in renames.items()}
    renamed = {ours: given[header] for ours, header in theirs.items() if header in given}
    return renamed | {name: one for name, one in given.items() if name in theirs or name not in theirs.values()}
