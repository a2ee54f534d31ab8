"""Columns that were probably meant as `targeting`, `start` or `end`.

Taking one for an ordinary attribute would serve its ads to everyone, or for ever, with no sign that anything is wrong.
"""

from collections.abc import Container, Mapping
from functools import partial

import pyarrow as pa

from silvergrace.items.names import LIKE_A_TIME, column_name, meant_as
from silvergrace.publish.tables.cells import TEXT, matches, without_nan
from silvergrace.publish.tables.table import Column


def note_near_misses(ordinary: Mapping[str, Column], filled: Container[str], configured: Container[str]) -> None:
    """`filled` holds the names of the other columns that have values, and `configured` the config's names."""
    for name, column in ordinary.items():
        meant = meant_as(name, filled, partial(_holds_times, column))
        if meant is None:
            continue
        harm = "to everyone" if meant == "targeting" else "outside their flights"
        if name in configured and name != column_name(column.header) and meant not in filled:
            column.sheet.problems.add(
                f"{column.sheet.name}, header, field {column.header}: the config's key columns.items.{name} looks like "
                f'a misspelt {meant}, which would serve ads {harm}. Write {meant} = "{column.header}", or give an '
                "ordinary attribute another name."
            )
        if name not in configured:
            column.sheet.problems.add(
                f"{column.sheet.name}, header, field {column.header}: this looks like a misspelt {meant}, and ignoring "
                f"it would serve ads {harm}. Rename it, or say what it is under [columns.items] in the config: "
                f'{meant} = "{column.header}", or "{name}" = "{column.header}" for an ordinary attribute.'
            )


def _holds_times(column: Column) -> bool:
    for cells in column.chunks():
        cells = without_nan(cells).drop_null()
        if len(cells):
            return not pa.types.is_nested(cells.type) and (
                2 * matches(cells.cast(TEXT), LIKE_A_TIME).true_count > len(cells)
            )
    return False
