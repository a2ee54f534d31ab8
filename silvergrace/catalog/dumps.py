"""What tells a dump of a served catalog from any other items table, and what a publish has to know of it.

That is a column, and not the file's metadata, so that it survives pandas, SQL and CSV.

The column `silvergrace_dump` marks a dump and carries the declared types. An attribute named `status` becomes
`item_status`.
"""

from msgspec import Struct

HEADER, STATUS = "silvergrace_dump", "status"  # its two columns that are not the items'
PUBLISHED = ("serving", "out_of_flight")  # the statuses of the rows that a publish takes


class DumpHeader(Struct, frozen=True, omit_defaults=True):
    """The JSON in every cell of the column `HEADER`. Users keep dumps, so a field never changes its meaning."""

    model_version: str
    at: str  # when flights were judged
    weights: str = ""  # the `weights_digest` of the towers that made the vectors and SIDs, if any did
    renamed: dict[str, str] = {}  # the column of each attribute whose own name is taken
    # The settings that change what rules and filters mean, by the names that those use.
    user_attributes: dict[str, str] = {}
    item_attributes: dict[str, str] = {}
    lists: dict[str, str] = {}
