"""Columns that were probably meant as `targeting`, `start` or `end`.

Taking one for an ordinary attribute would serve its ads to everyone, or for ever, with no sign that anything is wrong.
"""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.errors import InputError
from silvergrace.items.names import LIKE_A_TIME, column_name, meant_as
from silvergrace.publish.tables.table import TEXT, Column, matches


def refuse_near_misses(columns: dict[str, Column], ordinary: list[str], configured: set[str]) -> None:
    """Check the `ordinary` columns, which have no meaning of their own. `configured` holds the config's names."""
    for name in ordinary:
        column = columns[name]
        meant = meant_as(name, columns, partial(_holds_times, column))
        if meant is None:
            continue
        harm = "to everyone" if meant == "targeting" else "outside their flights"
        if name in configured and name != column_name(column.header) and meant not in columns:
            raise InputError(
                f"{column.sheet.name}, header, field {column.header}: the config's key columns.items.{name} looks like "
                f'a misspelt {meant}, which would serve ads {harm}. Write {meant} = "{column.header}", or give an '
                "ordinary attribute another name."
            )
        if name not in configured:
            raise InputError(
                f"{column.sheet.name}, header, field {column.header}: this looks like a misspelt {meant}, and ignoring "
                f"it would serve ads {harm}. Rename it, or say what it is under [columns.items] in the config: "
                f'{meant} = "{column.header}", or "{name}" = "{column.header}" for an ordinary attribute.'
            )


def _holds_times(column: Column) -> bool:
    for cells in column.chunks():
        cells = cells.drop_null()
        if pa.types.is_floating(cells.type):
            cells = cells.filter(pc.is_finite(cells))
        if len(cells):
            return not pa.types.is_nested(cells.type) and (
                2 * matches(cells.cast(TEXT), LIKE_A_TIME).true_count > len(cells)
            )
    return False
