"""The bodies of the catalog's routes."""

from typing import Any

from msgspec import Struct

MOST_LISTED = 1000  # ids in one list of a response

Ids = list[str | int] | None


class Named(Struct, forbid_unknown_fields=True):
    item_ids: Ids = None
    campaign_ids: Ids = None
    advertiser_ids: Ids = None


class Deletion(Struct, forbid_unknown_fields=True):
    item_ids: Ids = None


class Upsert(Struct, forbid_unknown_fields=True):
    items: list[dict[str, Any]]


class Changed(Struct):
    status: str


class Upserted(Changed):
    """By version, of those that cannot serve some of this batch."""

    withheld: dict[str, dict[str, str]]
    withheld_counts: dict[str, int]


class Standing(Struct):
    """Of one version."""

    catalog_as_of: str
    fresh_items: int
    withheld_count: int
    withheld: dict[str, str]  # the reason, by item


class Overview(Struct):
    paused: dict[str, list[str]]
    paused_counts: dict[str, int]
    versions: dict[str, Standing]


class Trial(Struct, forbid_unknown_fields=True):
    request: dict[str, Any]
    version: str | int | None = None


class Question(Trial, kw_only=True):
    item_id: str | int


class Explanation(Struct):
    reason: str
    detail: Any


class Preview(Struct):
    ids: list[str]
    scores: list[float]
    sources: list[str]
    mode: str
    model_version: str
    titles: list[str]
    ms: float
