"""The columns of the items table, or of an upsert."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import LIMITS, RESERVED, column_name
from silvergrace.catalog.columns import ContentColumns, Items
from silvergrace.catalog.digests import content_digests
from silvergrace.catalog.reader.attributes import read_attribute
from silvergrace.catalog.reader.cells import TEXT, is_list, nulled, without_nan
from silvergrace.catalog.reader.ids import note_repeats, read_key_column
from silvergrace.catalog.reader.near_misses import note_near_misses
from silvergrace.catalog.reader.table import Column, Sheet
from silvergrace.catalog.reader.times import read_flights
from silvergrace.catalog.reader.vectors import read_embedding, read_sids
from silvergrace.catalog.settings import Columns
from silvergrace.text.messages import shown

_COLUMNS_AT_ONCE = 6


def read_columns(
    table: Mapping[str, Column],
    settings: Columns,
    note_bad_rules: Callable[[pa.Array], None] | None = None,
    known: Collection[str] = (),
) -> Items:
    """Reads and checks every cell. Rules are not parsed, but `note_bad_rules` may list their faults beside any others.

    The attributes `known` have been accepted before, whatever their names look like.
    """
    key, sheet = table["item_id"], table["item_id"].sheet
    ordinary = {name: column for name, column in table.items() if name not in RESERVED}
    filled = {name: table[name] for name in RESERVED[1:] if name in table and not table[name].is_empty()}
    attempt = sheet.problems.attempt
    unknown = {name: column for name, column in ordinary.items() if name not in known and name not in settings.types()}
    attempt(note_near_misses, unknown, filled, set(map(column_name, settings.items)))
    ids = attempt(read_key_column, key, sheet.delimiter is not None)

    def item(row: int) -> str:
        return f"item {shown(ids[row].as_py())}" if ids is not None and ids[row].is_valid else "the item"

    with ThreadPoolExecutor(_COLUMNS_AT_ONCE) as pool:
        futures: list[Future[Any]] = [
            pool.submit(lambda: None if ids is None else note_repeats(key, ids)),
            pool.submit(read_content, filled, item, sheet),
            pool.submit(lambda: _targeting(table["targeting"]) if "targeting" in table else None),
            pool.submit(read_flights, filled, settings.date_order, sheet.rows, item),
            *(
                pool.submit(read_attribute, name, column, settings.types().get(name, ""))
                for name, column in ordinary.items()
            ),
        ]
        _, content, targeting, flights, *attributes = [attempt(future.result) for future in futures]
    if sheet.problems and targeting is not None and note_bad_rules is not None:
        note_bad_rules(targeting)
    sheet.raise_problems()

    (start, end), by_name = flights, dict(zip(ordinary, attributes))
    locate = _locator(sheet.place, {name: column.header for name, column in table.items()})
    text, embedding, sid, digests, tokens = content
    lacks = tuple(name for name in LIMITS if name not in table)
    return Items(
        ids, text, embedding, sid, targeting, start, end, by_name, sheet.name, locate, digests, {}, lacks, tokens
    )


def read_content(columns: Mapping[str, Column], item: Callable[[int], str], sheet: Sheet) -> ContentColumns:
    """Reads those of `CONTENT_COLUMNS` that are there. `item` names the item of a row, for messages."""
    attempt = sheet.problems.attempt
    text = attempt(_text, [columns[name] for name in ("title", "text") if name in columns])
    embedding = attempt(read_embedding, columns["embedding"], item) if "embedding" in columns else None
    sid, tokens = (attempt(read_sids, columns["sid"], item) if "sid" in columns else None) or (None, ())
    return ContentColumns(text, embedding, sid, content_digests(sheet.rows, text, embedding, sid, tokens), tokens)


def _locator(place: Callable[[int], str], headers: dict[str, str]) -> Callable[[int, str], str]:
    return lambda row, field: f"{place(row)}, field {headers.get(field, field)}"


def _text(columns: list[Column]) -> pa.LargeStringArray | None:
    """Each row's title and text, joined."""
    space = pa.scalar(" ", TEXT)
    parts = []
    for column in columns:
        cells = without_nan(column.read())
        try:
            text = pc.binary_join(cells.cast(pa.large_list(TEXT)), space) if is_list(cells) else cells.cast(TEXT)
        except pa.ArrowException:
            raise column.error(f"expected text, not {cells.type}. Write it as text, or leave it out.") from None
        parts.append(text.fill_null(""))
    return pc.ascii_trim_whitespace(pc.binary_join_element_wise(*parts, space)) if parts else None


def _targeting(column: Column) -> pa.LargeStringArray:
    cells = column.read()
    if pa.types.is_boolean(cells.type):  # TRUE and FALSE are rules, and a spreadsheet takes them for booleans
        cells = cells.cast(TEXT)
    if cells.type != TEXT:
        advice = "Write it as text, such as country = 'US'."
        column.note_cells(without_nan(cells).is_valid(), cells, "is not a rule.", advice)
        return pa.nulls(len(cells), TEXT)
    return nulled(cells, pc.utf8_is_space(cells))
