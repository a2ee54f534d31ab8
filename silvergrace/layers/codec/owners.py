"""How excluded campaigns and advertisers become the last tests of a request's filter, for both codecs."""

from silvergrace.errors import InputError
from silvergrace.kernels.eligibility import bloom_program as layout


def owner_fields() -> list[tuple[str, str]]:
    """Each field of a request, and the column whose values it names."""
    return [("exclude_campaigns", "campaign_id"), ("exclude_advertisers", "advertiser_id")]


def check_owner_column(field: str, column: str, columns: list[str]) -> None:
    if column not in columns:
        raise InputError(
            f"field {field}: the catalog has no column {column}, so this would exclude nothing. "
            "Exclude the items by their ids, or publish a table that has the column."
        )


def exclusion_header(is_first: bool, column: int, count: int, least: int, greatest: int) -> list[int]:
    """What comes before `count` sorted codes, in the test that an item has none of them.

    Unlike `NOT IN`, it passes a null: its known items are those of plane 0, which has all that can be served.
    """
    return [layout.SEARCH, layout.PUSH if is_first else layout.AND, 0, column, 0, 0, count, least, greatest]


def excluding(program: list[int], column: int, codes: list[int]) -> list[int]:
    """The program, for only the items that have none of these codes."""
    if len(codes) == 0:
        return program
    codes = sorted(codes)
    code = program[1:] + exclusion_header(len(program) == 0, column, len(codes), codes[0], codes[-1]) + codes
    return [1 + len(code)] + code
