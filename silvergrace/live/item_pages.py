"""What a listing of the catalog asks for, and a page of its answer. This does not import torch."""

import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from silvergrace.errors import InputError
from silvergrace.live.edits import ItemState
from silvergrace.rules.parser import Rule
from silvergrace.rules.schema import parse_filter
from silvergrace.text.messages import shown, suggest

STATUSES = ("serving", "out_of_flight", "paused", "withheld", "deleted")  # an item has the last that is true of it
SERVING, OUT_OF_FLIGHT, PAUSED, WITHHELD, DELETED, UNLISTED = range(6)
ID = "item_id"  # which a listing's filter may test, though it is no attribute
PARAMETERS = ("filter", "status", "limit", "after", "id")
DEFAULT_LIMIT, MAX_LIMIT = 100, 1000


class PageQuery(Struct):
    """Asks for the first `limit` items by id, of those after the id `after` that have a status and pass a filter."""

    filter: str
    statuses: list[int]
    limit: int
    after: str
    item_id: str  # the only one that may match, or "" for any
    time: float  # at which flights are judged
    kinds: dict[str, str]  # the columns' declared types

    @classmethod
    def of(cls, parameters: Mapping[str, str], kinds: Mapping[str, str] | None = None) -> "PageQuery":
        """Checks a URL's parameters. One that is empty counts as absent."""
        text, status, limit, after, item_id = (parameters.get(name, "").strip() for name in PARAMETERS)
        names = [name.strip() for name in status.split(",")] if status else STATUSES
        for name in names:
            if name not in STATUSES:
                raise InputError(f"parameter status: {shown(name)} is not a status. {suggest(name, STATUSES)}")
        if limit and not (limit.isascii() and limit.isdigit() and len(limit) < 10 and int(limit) <= MAX_LIMIT):
            raise InputError(f"parameter limit: expected an integer from 0 to {MAX_LIMIT:,}, not {shown(limit)}.")
        statuses = sorted(set(map(STATUSES.index, names)))
        query = cls(text, statuses, int(limit or DEFAULT_LIMIT), after, item_id, time.time(), dict(kinds or {}))
        if not all(one.isascii() or one.encode(errors="ignore").decode() == one for one in (text, after, item_id)):
            raise InputError("the parameters are not UTF-8. Percent-encode their UTF-8.")
        query.rule()
        return query

    def rule(self) -> Rule:
        try:
            rule = parse_filter(self.filter or "true", self.kinds)
        except InputError as error:
            raise InputError(f"parameter filter: {error}") from None
        if any(test.attribute == ID and test.kind not in ("in", "present") for test in rule.tests):
            raise InputError(f"parameter filter: ids are text, so test {ID} with =, != or IN.")
        return rule


class ItemPage(Struct):
    """What a catalog, or one shard of it, has for a `PageQuery`."""

    count: int  # of all the items that match, on any page
    items: list[tuple[str, ItemState]]
    more: bool  # whether any comes after those
    columns: list[str]  # that some item has, though it may be a deleted one

    @classmethod
    def of_parts(cls, parts: Sequence["ItemPage"], limit: int) -> "ItemPage":
        items = sorted({id: state for part in parts for id, state in part.items}.items(), key=lambda pair: pair[0])
        more = len(items) > limit or any(part.more for part in parts)
        columns = list(dict.fromkeys(name for part in parts for name in part.columns))
        return cls(sum(part.count for part in parts), items[:limit], more, columns)

    def check(self, query: PageQuery) -> None:
        """Refuses a filter on a column that no item has. Each shard took it for null, as another might have it."""
        for test in query.rule().tests:
            if test.attribute not in (names := [ID, *self.columns]):
                advice = suggest(test.attribute, names)
                raise InputError(f"parameter filter: the catalog has no column {shown(test.attribute)}. {advice}")
