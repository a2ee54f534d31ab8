"""An item's upserts and deletes, kept by column, and how they merge with a version's table. This needs no torch.

The time of a publish says nothing of how old its table is. So each edited cell remembers what it replaced: a table
that still says one of those things does not know of the edit, and one that says anything else is newer.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from silvergrace.catalog.column_names import LIMITS, OWNERS
from silvergrace.catalog.feed import value_number
from silvergrace.catalog.rows import (
    CONTENT,
    PRESENCE,
    PRESENT,
    ItemContent,
    Row,
    Value,
    Values,
    content_value,
    is_place,
    other_point,
)
from silvergrace.live.times import VersionTimes

# In place of a digest: the table lacks the item; or a file of format 1 has no digest of its content; or it has folded
# an edit into the cell, and lost what the table said.
ABSENT, UNKNOWN, FOLDED_OVER = 0, 1, 2
NUMBER_MASK = 0x7FF8 << 48  # a number's digest is its bits but for these, so all other digests stand for a NaN
UNRECORDED: Value = ()  # as the content of an item whose file has no digests
MOST_REPLACED = 64  # of a cell: what the table held at its first edit, and the latest others
_STOPPING = (*LIMITS, *OWNERS)  # these decide who is served an ad, so they forget values only at a promotion


class Cell(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The last edit of one column of one item."""

    value: Value
    at: int  # Unix microseconds
    replaced: tuple[int, ...] = ()  # digests
    settled: int | None = None  # it is over for the version that was published then, and for all later ones


class Edit(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that has been done to one item. A host's state holds these, so a field never changes its meaning."""

    cells: dict[str, Cell] = {}
    deleted: Cell | None = None  # its value is not null until `rest` has been written
    content: ItemContent | None = None  # of which `cells` has the digest
    # For a version whose table lacks the item: its row when it was last given content or deleted, where that differs
    # from `cells`.
    rest: Values = {}
    seen: int = 0  # when the newest default version that has met this edit was published
    whole_at: int = 0  # schema 1 replaced whole rows. Versions from before this time have null in all other columns.

    def stamps(self) -> list[Cell]:
        return [*self.cells.values(), *([self.deleted] if self.deleted else [])]

    def settled(self) -> int | None:
        """From which version on the whole edit is over, or None while some of it holds."""
        times = [cell.settled for cell in self.stamps() if cell.settled is not None]
        return max(times, default=0) if len(times) == len(self.stamps()) else None


class PublishedRow(Struct, frozen=True, array_like=True, gc=False):
    """What one version was published with, of one item. None where it lacks the item."""

    table: Values | None = None
    indexed: Values | None = None  # which differs from the table where edits were folded in
    folded: Edit | None = None  # those edits, for a host whose state lacks them


class Change(NamedTuple):
    """One item's new edit, with the place of its row in the user's call."""

    item_id: str
    edit: Edit
    number: int = -1
    has_content: bool = False  # whether that row asks for the item to be encoded


class HostEdits(NamedTuple):
    """One model's edits in a host's state, as they stood at one moment."""

    edits: dict[str, Edit]  # by item
    until: int  # when the last of them was written, in Unix microseconds
    read_at: int  # that moment, by the reader's clock


class ItemState(NamedTuple):
    """What only a loaded version knows of one item."""

    published: PublishedRow
    title: str
    withheld: str | None  # why
    texts: tuple[str, ...] = ()  # its columns of text
    lists: tuple[str, ...] = ()  # and of lists


class MergedItem(NamedTuple):
    """One item in one version, under its edits."""

    values: Values | None  # None where the version does not have it. A deleted item has its last ones.
    content: ItemContent | None  # unless the published vector serves
    deleted: bool
    held: list[str]  # the columns whose edits hold
    overridden: list[str]  # and those whose edits this version's table overrode

    @property
    def served(self) -> Values | None:
        return None if self.deleted else self.values


def digest(value: Value) -> int:
    if value and (number := value_number(value[:1])) is not None and len(set(value)) == 1:
        return struct.unpack("<q", struct.pack("<d", number))[0] ^ NUMBER_MASK
    # An export may list the same values in another order, which only a point's coordinates may not change.
    text = "null" if value is None else ascii(value if is_place(value) else sorted(set(value)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) + FOLDED_OVER + 1


def merge(edit: Edit, published: PublishedRow, version: VersionTimes) -> MergedItem:
    """What one version serves of an item, given its edit and what the version was published with."""
    if not edit.cells and edit.deleted is None:
        return MergedItem(published.indexed, None, False, [], [])
    cells, indexed, table = edit.cells, published.indexed, published.table
    held = [column for column, cell in cells.items() if _holds(cell, column, table, version)]
    deleted = edit.deleted is not None and (edit.deleted.at > version.after or not _is_over(edit.deleted, version))
    if table is None:
        values = _last_row(edit, version) if PRESENCE in held else None
        held = [] if values is None else list(cells)
    else:
        values = dict(table if indexed is None else indexed)
        if edit.whole_at > version.after:
            values = {column: values[column] for column in (CONTENT, PRESENCE)}
        values |= {column: table.get(column) for column in cells if column in values and column != CONTENT}
        values |= {column: _held_value(cells[column], column, table, version) for column in held}
    content = edit.content if CONTENT in held else None
    if values is not None and indexed is not None and content is not None:
        if values[CONTENT] == indexed[CONTENT] or cells[CONTENT].at <= version.folded_blindly:
            values[CONTENT], content = indexed[CONTENT], None
    if indexed is None and content is None and not deleted:
        values = None
    overridden = [column for column in cells.keys() - held if _is_overridden(cells[column], column, table, version)]
    return MergedItem(values, content, deleted, held, overridden)


def upserted(edit: Edit, row: Row, published: PublishedRow, version: VersionTimes, at: int) -> Edit:
    """The edit after an upsert under the default `version`. `row` has content if the item is new or deleted."""
    edit = _reopened(edit, published, version)
    before, table = merge(edit, published, version), published.table
    known = before.values if before.values is not None else _last_row(edit, version) if before.deleted else None
    changes, cells = dict(row.values), dict(edit.cells)
    if row.content is not None:
        changes |= {CONTENT: content_value(row.content.digest), PRESENCE: PRESENT}
    for column, value in changes.items():
        replaced = list(cells[column].replaced) if column in before.held else []
        if column == PRESENCE:
            replaced = [ABSENT] * (table is None)
        elif known is not None:
            replaced += [digest_in(values, column) for values in (table, known) if values is not None]
        cells[column] = Cell(value, at, latest_replaced(replaced, column in _STOPPING))
    if row.content is None:  # a delete that is over for this version still holds for earlier ones
        if edit.content is not None:
            earlier = {name: (known or {}).get(name) for name in row.attributes()} | dict(edit.content.attributes)
            edit = replace(edit, content=replace(edit.content, attributes=tuple(earlier.items())))
        return replace(edit, cells=cells, rest={name: one for name, one in edit.rest.items() if name not in changes})
    return _remembering(replace(edit, cells=cells, deleted=None, content=row.content), (known or {}) | changes)


def deleted(edit: Edit, published: PublishedRow | None, version: VersionTimes, at: int) -> Edit:
    """The edit after a delete under the default `version`. Without `published`, `settle` will remember the row."""
    if published is None:
        return replace(edit, deleted=Cell(PRESENT, at))
    edit = _reopened(edit, published, version)
    last = merge(edit, published, version).values
    return replace(edit if last is None else _remembering(edit, last), deleted=Cell(None, at))


def witnessed(edit: Edit, published: PublishedRow, version: VersionTimes) -> Edit:
    """The edit once it has met a version's table.

    What holds for that version replaces its table's values too, so a later table that repeats them is not newer.
    """
    table, cells = published.table, dict(edit.cells)
    for column, cell in cells.items():
        if not _holds(cell, column, table, version) or (table is None and column != PRESENCE):
            continue
        if cell.at <= version.folded_blindly:
            replaced = [*cell.replaced, FOLDED_OVER]
        elif column != PRESENCE:
            replaced = [*(one for one in cell.replaced if one != UNKNOWN), digest_in(table, column)]
        elif table is not None:  # it has been in a table, so it leaves with the next that lacks it
            cells[column] = replace(cell, settled=min(cell.settled or version.published, version.published))
            continue
        else:  # schema 1 did not record that the table lacked it
            replaced = [ABSENT] if not edit.seen or cell.at <= version.after else list(cell.replaced)
        cells[column] = replace(cell, replaced=latest_replaced(replaced, column in _STOPPING))
    return replace(edit, cells=cells)


def folded(edit: Edit, merged: MergedItem) -> Edit:
    """The part of an edit that holds, for the file into which that is folded."""
    values = merged.values or {}
    cells = {column: replace(edit.cells[column], value=values.get(column), settled=None) for column in merged.held}
    content = edit.content if CONTENT in cells else None
    kept = Edit(cells, edit.deleted if merged.deleted else None, content, edit.rest, edit.seen)
    return kept if merged.values is None or not (merged.deleted or PRESENCE in cells) else _remembering(kept, values)


def latest_edit(edits: Mapping[str, Edit], item_id: str, published: PublishedRow | None) -> Edit:
    """The item's edit among `edits`, else what the version has folded in, else an empty one."""
    return edits.get(item_id) or (published and published.folded) or Edit()


def awaits_settling(edit: Edit, version: VersionTimes) -> bool:
    """Whether `settle` may change the edit."""
    if edit.deleted is not None and edit.deleted.value is not None:
        return True
    if edit.seen > version.published:
        return any(cell.at <= version.after for cell in edit.stamps())
    return edit.seen < version.published


def settle(edit: Edit, published: PublishedRow, version: VersionTimes) -> Edit:
    """The edit once `version` is the default. What its table has settled is over for it and all later versions."""
    merged = merge(edit, published, version)

    def ended(cell: Cell, holds: bool) -> Cell:
        if holds or cell.at > version.after or (cell.settled is not None and cell.settled <= version.published):
            return cell
        return replace(cell, settled=version.published)

    cells = {column: ended(cell, column in merged.held) for column, cell in edit.cells.items()}
    is_newest = edit.seen <= version.published  # a rollback says nothing of the tables to come
    edit = replace(edit, cells=cells, deleted=edit.deleted and ended(edit.deleted, merged.deleted))
    if is_newest:
        edit = witnessed(edit, published, version)
        if edit.seen < version.published:  # the tables to come are exported later than this one
            cells = {
                column: replace(cell, replaced=latest_replaced(cell.replaced)) for column, cell in edit.cells.items()
            }
            edit = replace(edit, cells=cells, seen=version.published)
    if merged.deleted and edit.deleted is not None and (is_newest or edit.deleted.value is not None):
        edit = replace(edit, deleted=replace(edit.deleted, value=None))
        return edit if merged.values is None else _remembering(edit, merged.values)
    return edit


def _reopened(edit: Edit, published: PublishedRow, version: VersionTimes) -> Edit:
    """The edit as settled by the default `version`, for a further one. Versions skip one of which nothing is left."""
    if not edit.stamps():
        return Edit(seen=version.published)
    return settle(edit if edit.settled() is None else replace(edit, seen=version.published), published, version)


def _holds(cell: Cell, column: str, table: Values | None, version: VersionTimes) -> bool:
    if cell.at > version.after:
        return True
    if _is_over(cell, version):
        return False
    if (found := digest_in(table, column)) == digest(cell.value) and not other_point(
        cell.value, (table or {}).get(column)
    ):
        return False
    if found in cell.replaced or UNKNOWN in cell.replaced or (table is not None and column in version.lacks):
        return True
    # Such a cell holds where it did under format 1, which is in a further fold. A limit holds everywhere.
    return cell.replaced == (FOLDED_OVER,) and (version.folds or column in LIMITS)


def _held_value(cell: Cell, column: str, table: Values, version: VersionTimes) -> Value:
    """The value of a cell that holds. Where nothing tells if the table's limit or the edit's is newer, both apply."""
    ours, theirs = cell.value, table.get(column)
    if column not in LIMITS or cell.at > version.after or FOLDED_OVER not in cell.replaced or theirs is None:
        return ours
    if ours is None or column == "targeting":
        return theirs if ours is None else (f"({ours[0]}) AND ({theirs[0]})",)
    return (max if column == "start" else min)(ours, theirs, key=lambda value: float(value[0]))


def _is_over(cell: Cell, version: VersionTimes) -> bool:
    """Whether a cell that is older than the version has ended."""
    return version.as_of_given or (cell.settled is not None and cell.settled <= version.published)


def _is_overridden(cell: Cell, column: str, table: Values | None, version: VersionTimes) -> bool:
    """Whether it is this version's table that overrode a cell, which does not hold."""
    earlier = cell.settled is not None and cell.settled < version.published
    return not earlier and cell.at <= version.after and digest_in(table, column) != digest(cell.value)


def digest_in(table: Values | None, column: str) -> int:
    if table is None:
        return ABSENT
    return UNKNOWN if column == CONTENT and table.get(column) == UNRECORDED else digest(table.get(column))


def latest_replaced(digests: Sequence[int], every: bool = False) -> tuple[int, ...]:
    latest = [one for one in dict.fromkeys(digests[:0:-1]) if one != digests[0]][: None if every else MOST_REPLACED - 1]
    return (*digests[:1], *reversed(latest))


def _last_row(edit: Edit, version: VersionTimes) -> Values:
    later = {column: cell.value for column, cell in edit.cells.items() if cell.at > version.after}
    return {column: cell.value for column, cell in edit.cells.items()} | edit.rest | later


def _remembering(edit: Edit, row: Values) -> Edit:
    rest = {column: None for column, cell in edit.cells.items() if cell.value is not None} | row
    rest = {
        column: value
        for column, value in rest.items()
        if column not in (CONTENT, PRESENCE) and (column not in edit.cells or edit.cells[column].value != value)
    }
    return replace(edit, rest=rest)
