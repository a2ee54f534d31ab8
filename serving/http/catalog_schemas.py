"""The bodies of the catalog's routes."""

import itertools
from typing import Any

from msgspec import Struct

MOST_LISTED = 1000  # ids in one list of a response

Ids = list[str | int] | None


class Named(Struct, forbid_unknown_fields=True):
    """The items, campaigns and advertisers to pause or resume."""

    item_ids: Ids = None
    campaign_ids: Ids = None
    advertiser_ids: Ids = None


class Deletion(Struct, forbid_unknown_fields=True):
    """The items to delete."""

    item_ids: Ids = None


class Upsert(Struct, forbid_unknown_fields=True):
    """The rows to upsert."""

    items: list[dict[str, Any]]
    create: bool = True


class Changed(Struct):
    """The reply to a change."""

    status: str
    behind: list[str]  # the live replicas that have not applied it yet


class Paused(Changed):
    """The reply to a pause. Its counts are null while the default version restarts."""

    matched: int | None
    unmatched: dict[str, list[str]] | None


class Resumed(Changed):
    """The reply to a resume."""

    lifted: int
    unmatched: dict[str, list[str]]
    still_paused: int | None


class Upserted(Changed):
    """The reply to an upsert. What is withheld is by version, of those that cannot serve some of this batch."""

    created: int
    updated: int
    skipped: int
    withheld: dict[str, dict[str, str]]
    withheld_counts: dict[str, int]


class Item(Struct):
    """One item's row in the default version."""

    status: str
    item: dict[str, Any]
    edited: list[str]


class Items(Struct):
    """A page of the default version's items, in the order of their ids."""

    items: list[Item]
    count: int  # of all that match, on any page
    next: str | None  # the `after` of the next page, if there is one


class CatalogStatus(Struct):
    """The counts of one version's edited items, and those that it withholds."""

    catalog_as_of: str
    columns: list[str]
    fresh_items: int
    edits_held: int  # items with an edit that holds
    edits_overridden: int  # items with one that the version's table overrode
    withheld_count: int
    withheld: dict[str, str]  # the reason, by item

    @classmethod
    def of_parts(cls, shards: list["CatalogStatus"]) -> "CatalogStatus":
        return cls(
            shards[0].catalog_as_of,
            list(dict.fromkeys(column for shard in shards for column in shard.columns)),
            sum(shard.fresh_items for shard in shards),
            sum(shard.edits_held for shard in shards),
            sum(shard.edits_overridden for shard in shards),
            sum(shard.withheld_count for shard in shards),
            dict(itertools.islice((pair for shard in shards for pair in shard.withheld.items()), MOST_LISTED)),
        )


class Overview(Struct):
    """A model's pauses, and the status of each loaded version."""

    paused: dict[str, list[str]]
    paused_counts: dict[str, int]
    versions: dict[str, CatalogStatus]


class PreviewRequest(Struct, forbid_unknown_fields=True):
    """A request to preview."""

    request: dict[str, Any]
    version: str | int | None = None


class ExplainRequest(PreviewRequest, kw_only=True):
    """A request, and the item to explain."""

    item_id: str | int


class Explanation(Struct):
    """Why a request returns an item, or does not."""

    reason: str
    detail: Any


class Preview(Struct):
    """A response with its items' titles."""

    ids: list[str]
    scores: list[float]
    sources: list[str]
    mode: str
    model_version: str
    titles: list[str]
    ms: float
