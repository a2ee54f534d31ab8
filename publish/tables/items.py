"""The items table."""

import dataclasses

import pyarrow as pa

from silvergrace.catalog.columns import Items
from silvergrace.catalog.reader.items import read_columns
from silvergrace.catalog.reader.table import find_columns, folded_names, note_unknown_column
from silvergrace.config import Config
from silvergrace.publish.tables.dumps import check_statuses, declared_by, is_dump, open_dump
from silvergrace.publish.tables.source import Source, open_sheet
from silvergrace.publish.tables.targeting import note_bad_rules


def read_items(source: Source, config: Config | None = None) -> Items:
    """Read and check the catalog. Its rules are parsed only to list their faults beside others."""
    settings = config or Config()
    renames = settings.columns.items
    if is_dump(sheet := open_sheet(source, "items", ["item_id"], renames)):
        table, dump = open_dump(sheet, settings)
        settings = declared_by(dump, settings)
    else:
        marks, dump = settings.columns.marks(renames), None
        table = find_columns(sheet, "items", ["item_id"], folded_names(renames), marks)

    def note_rules(rules: pa.Array) -> None:
        column = table["targeting"]
        note_bad_rules(column.sheet.problems, column.sheet.place, column.header, rules, settings)

    for name in sorted((config or Config()).item_types().keys() - table.keys()):  # its column would go without a type
        note_unknown_column(table["item_id"].sheet, name, "under [item_attributes]", table)
    items = read_columns(table, settings.item_columns(), note_rules, known=table if dump else ())
    if dump is None:
        check_statuses(items, settings)
    return dataclasses.replace(items, dump=dump)
