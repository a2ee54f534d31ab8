"""The users table."""

from collections.abc import Mapping

import numpy as np

from silvergrace.items.records import Attribute
from silvergrace.messages import shown
from silvergrace.publish.tables.attributes import read_attribute
from silvergrace.publish.tables.ids import read_ids, refuse_repeats
from silvergrace.publish.tables.records import Users
from silvergrace.publish.tables.source import Source, open_table
from silvergrace.publish.tables.spreadsheets import refuse_total_row
from silvergrace.publish.tables.table import Column, Problems, flags, matches
from silvergrace.rules.values import fold

_KEYS = {"number": r"-?\d+(\.\d+)?", "boolean": "true|false"}  # any key is text


def read_users(
    source: Source, columns: Mapping[str, str] | None = None, declared: Mapping[str, str] | None = None
) -> Users:
    """Read and check the users' attributes. `columns` and `declared` are the config's column names and types."""
    table = open_table(source, "users", ["user_id"], columns)
    key = table.pop("user_id")
    problems = Problems()
    with problems.noted():
        ids = read_ids(key)
        refuse_total_row(key, ids)
        refuse_repeats(key, ids)
    kinds = {fold(name): kind for name, kind in (declared or {}).items()}
    attributes = {}
    for name, column in table.items():
        with problems.noted():
            attributes[name] = read_attribute(name, column)
            if kinds.get(name) in _KEYS:
                _check_type(column, attributes[name], kinds[name])
    problems.raise_any()
    return Users(ids, attributes, key.sheet.name)


def _check_type(column: Column, attribute: Attribute, kind: str) -> None:
    """A request with such a value is refused, so the model must not learn from one."""
    wrong = np.flatnonzero(~flags(matches(attribute.values, _KEYS[kind]))[attribute.codes])
    if len(wrong):
        rows = np.zeros(column.sheet.rows, bool)
        rows[np.searchsorted(attribute.offsets, wrong, side="right") - 1] = True
        value = shown(attribute.values[attribute.codes[wrong[0]]].as_py())
        column.refuse(
            rows, lambda row: f"{value} is not a {kind}, as the config declares. Correct it, or leave it empty."
        )
