"""Reads a dump of a served catalog as an items table. Its names and values are final, and its paused ads stay out."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.column_names import LIMITS, RESERVED, column_name
from silvergrace.catalog.columns import Items
from silvergrace.catalog.dumps import HEADER, PUBLISHED, STATUS, DumpHeader
from silvergrace.catalog.reader.cells import TEXT, flags, trimmed
from silvergrace.catalog.reader.table import Column, Sheet, find_columns, place_among
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.live.item_pages import STATUSES


def is_dump(sheet: Sheet) -> bool:
    return HEADER in map(column_name, sheet.headers)


def open_dump(sheet: Sheet, config: Config) -> tuple[dict[str, Column], DumpHeader]:
    """The items' columns by our names, with the rows that were not stopped."""
    names = set(map(column_name, sheet.headers))
    # The config's mapping is for the tables that the model came from, unless a column has been renamed since.
    pairs = ((column_name(ours), column_name(theirs)) for ours, theirs in config.columns.items.items())
    renames = {ours: theirs for ours, theirs in pairs if ours not in names and theirs in names}
    table = find_columns(sheet, "items", ["item_id", STATUS, *LIMITS], renames, {})
    header, kept = _read_header(table.pop(HEADER)), _published_rows(table.pop(STATUS), table)
    if not kept.all():
        rows = np.flatnonzero(kept)
        if not len(rows):
            raise InputError(f"{sheet.name}: every item of this dump is stopped. Set the {STATUS} of some to serving.")
        sheet = _filtered(sheet, kept, rows)
    originals = {column: name for name, column in header.renamed.items()}
    marks = config.columns.marks(config.columns.items)
    marks = {name: mark for name, mark in marks.items() if sheet.delimiter or mark != header.lists.get(name)}
    whole = None if sheet.delimiter else ""  # typed cells are split already, and text that is left is text
    columns = {originals.get(name, name): column.position for name, column in table.items()}
    return {
        name: Column(sheet, position, None if name in RESERVED else marks.get(name, whole))
        for name, position in columns.items()
    }, header


def declared_by(dump: DumpHeader | None, config: Config) -> Config:
    """The config with what the dump's model had declared, wherever it says nothing itself."""
    if dump is None:
        return config

    def joined(theirs: Mapping[str, str], ours: Mapping[str, str], taken: Mapping[str, str] = {}) -> Any:
        known = {*map(column_name, ours), *taken}
        return {name: setting for name, setting in theirs.items() if column_name(name) not in known} | dict(ours)

    columns = config.columns
    lists = joined(dump.lists, columns.lists, columns.marks(columns.users))
    return dataclasses.replace(
        config,
        columns=dataclasses.replace(columns, lists=lists),
        user_attributes=joined(dump.user_attributes, config.user_attributes),
        item_attributes=joined(dump.item_attributes, config.item_attributes, config.item_types()),
    )


def check_statuses(items: Items, config: Config) -> None:
    """Refuses what looks like a dump that has lost its header, whose paused ads would serve."""
    column = items.attributes.get(STATUS)
    if column is None or len(column.values) > len(STATUSES) or STATUS in map(column_name, config.columns.items):
        return
    if set(STATUSES) >= (found := set(column.values.to_pylist())) and (stopped := found - set(PUBLISHED)):
        raise InputError(
            f"{items.name}, field {STATUS}: this is an ordinary attribute, so its {' and '.join(sorted(stopped))} "
            f"items would be served. Remove those rows, or keep the column {HEADER} of a dump. To serve them, write "
            f'{STATUS} = "{STATUS}" under [columns.items] in the config.'
        )


def _read_header(column: Column) -> DumpHeader:
    """The header that the rows share. An added row may have none, and one of another dump may differ in time."""
    texts = {text for chunk in column.sheet.chunks(column.position) for text in chunk.unique().to_pylist() if text}
    try:
        headers = [msgspec.json.decode(text, type=DumpHeader) for text in sorted(texts)]
    except (msgspec.DecodeError, TypeError):
        headers = []
    undated = [msgspec.structs.replace(one, model_version="", at="") for one in headers]
    if not headers or any(one != undated[0] for one in undated):
        raise column.error("its cells are not those of one dump, or of dumps of like models. Dump the catalog again.")
    return headers[0]


def _published_rows(status: Column, table: Mapping[str, Column]) -> np.ndarray:
    cells = trimmed(status.read().cast(TEXT))
    known = pc.is_in(cells, pa.array(STATUSES, TEXT))
    status.note_cells(pc.invert(known), cells, "is not a status.", "Write serving, or paused to leave the item out.")
    status.sheet.raise_problems()
    kept = flags(pc.is_in(cells, pa.array(PUBLISHED, TEXT)))
    if stopped := len(kept) - int(kept.sum()):
        status.warn(
            f"stopped items are left out, {stopped:,} of {len(kept):,}, so no resume brings them back. To keep them "
            "for a host that holds their pauses, set their status to serving."
        )
    bounds = [table[name].read() for name in ("start", "end")]
    if bounds[0].type == bounds[1].type and pa.types.is_timestamp(bounds[0].type):
        # An edit of one bound, over a later table's other, can leave no flight at all.
        kept = kept & ~(flags(pc.greater_equal(*bounds)) & flags(pc.equal(cells, "out_of_flight")))
    return kept


def _filtered(sheet: Sheet, kept: np.ndarray, rows: np.ndarray) -> Sheet:
    def among(chunks: Any) -> Any:
        def filtered(position: int) -> Iterator[pa.Array]:
            start = 0
            for chunk in chunks(position):
                mask, start = kept[start : start + len(chunk)], start + len(chunk)
                if mask.any():
                    yield chunk.filter(mask)

        return chunks and filtered

    return dataclasses.replace(
        sheet,
        rows=len(rows),
        chunks=among(sheet.chunks),
        verbatim_chunks=among(sheet.verbatim_chunks),
        place=place_among(sheet.place, rows),
        rounded={position: flagged[kept] for position, flagged in sheet.rounded.items()},
    )
