"""The column names that have a meaning, and how a header becomes a name."""

import re

from silvergrace.catalog.dumps import HEADER
from silvergrace.rules.canonical import lower_ascii

_IDS = {f"{owner}id": f"{owner}_id" for owner in ("item", "user", "campaign", "advertiser")}
_SPELLINGS = _IDS | {HEADER.replace("_", ""): HEADER}  # by the letters alone
CONTENT_COLUMNS = ("title", "text", "embedding", "sid")
LIMITS = ("targeting", "start", "end")  # on whom an item is served to, and when
RESERVED = ("item_id", *CONTENT_COLUMNS, *LIMITS)  # the rest are attributes
OWNERS = ("campaign_id", "advertiser_id")  # pauses name these, so they are read as ids


def column_name(header: str) -> str:
    name = lower_ascii(header.strip())
    return _SPELLINGS.get(re.sub(r"[ _-]", "", name), name)
