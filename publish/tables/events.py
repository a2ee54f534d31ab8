"""The events table, sorted into one sequence for each user."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from silvergrace.errors import InputError
from silvergrace.items.names import column_name
from silvergrace.items.numbers import row_numbers
from silvergrace.items.records import Items
from silvergrace.messages import shown, suggest
from silvergrace.publish.tables.attributes import read_attribute
from silvergrace.publish.tables.ids import read_ids
from silvergrace.publish.tables.records import Events
from silvergrace.publish.tables.source import Source, missing_column, open_table
from silvergrace.publish.tables.table import Column, Problems, flags
from silvergrace.publish.tables.times import read_positions, read_times

log = logging.getLogger("silvergrace")

COLUMNS = ("user_id", "item_id", "timestamp", "position")
# A log outlives many of its ads. Past this share, it is likelier that the two tables spell their ids differently.
MAX_UNKNOWN_SHARE = 0.5


def read_events(
    source: Source, items: Items, columns: Mapping[str, str] | None = None, tasks: Sequence[str] = ()
) -> Events:
    """Read and check the event log. Events for items that the catalog lacks are counted and skipped.

    `tasks` names the label columns.
    """
    configured = {column_name(name) for name in columns or {}}
    if unknown_names := configured - set(COLUMNS):
        name = min(unknown_names)
        raise InputError(f"the config, key columns.events.{name}: events have no such column. {suggest(name, COLUMNS)}")
    table = open_table(source, "events", ["user_id", "item_id"], columns)
    sheet = table["item_id"].sheet
    orders = [name for name in ("timestamp", "position") if name in table]
    if not orders:
        raise missing_column(sheet, "events", "timestamp", "timestamp or position")
    order = min(orders, key=lambda name: (name not in configured, table[name].is_empty()))

    problems = Problems()
    with problems.noted():
        user_ids = read_ids(table["user_id"])
    with problems.noted():
        item_ids = read_ids(table["item_id"])
    with problems.noted():
        times = (read_times if order == "timestamp" else read_positions)(table[order])
        table[order].refuse(~np.isfinite(times), lambda row: f"the event has no {order}. Fill it in, or drop the row.")
    labels = {}
    for task in map(column_name, tasks):
        with problems.noted():
            if task not in table:
                raise InputError(
                    f"{sheet.name} has no column {shown(task)}, which the config names in ranker.tasks. "
                    + suggest(task, table)
                )
            labels[task] = _read_labels(table[task])
    problems.raise_any()

    rows = pc.index_in(item_ids, items.ids)
    if unknown := rows.null_count:
        known = flags(rows.is_valid())
        first = int(known.argmin())
        found = (
            f"{table['item_id'].locate(first)}: {shown(item_ids[first].as_py())} is not in {items.name}. "
            f"{unknown:,} of {sheet.rows:,} events ({unknown / sheet.rows:.1%}) are for such items"
        )
        if unknown > MAX_UNKNOWN_SHARE * sheet.rows:
            raise InputError(
                f"{found}, and at most {MAX_UNKNOWN_SHARE:.0%} may be skipped. Check that both tables spell ids alike "
                f"(the catalog's first is {shown(items.ids[0].as_py())}), or remove those events."
            )
        log.warning("%s, and are skipped.", found)
        user_ids, rows, times = user_ids.filter(known), rows.filter(known), times[known]
        labels = {task: values[known] for task, values in labels.items()}

    users = user_ids.dictionary_encode()
    codes = users.indices.to_numpy()
    by_time = np.lexsort((times, codes))  # stable, so ties keep the file's order
    offsets = np.concatenate([[0], np.cumsum(np.bincount(codes), dtype=np.int64)])
    labels = {task: values[by_time] for task, values in labels.items()}
    timed = order == "timestamp"
    return Events(users.dictionary, offsets, rows.to_numpy()[by_time], times[by_time], sheet.name, timed, labels)


def _read_labels(column: Column) -> np.ndarray:
    attribute = read_attribute("", column)
    labels = row_numbers(attribute)
    bad = attribute.present & ~((labels >= 0) & (labels <= 1))
    column.refuse(bad, lambda _: "a label is true, false, or a number from 0 to 1. Leave it empty if it is unknown.")
    if not attribute.present.any():
        raise column.error("every label is empty. Fill them in, or take the column out of ranker.tasks.")
    if np.nanmin(labels) == 1 and not attribute.present.all():
        log.warning("%s, field %s: an empty label is unknown. Write 0 for no.", column.sheet.name, column.header)
    return labels.astype(np.float32)
