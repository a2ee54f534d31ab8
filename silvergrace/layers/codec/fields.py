"""What the names in a request's `fields` mean, for both codecs, and their values where there is only torch."""

from typing import Any

from silvergrace.errors import InputError
from silvergrace.layers.codec.plan import quoted
from silvergrace.rules.characters import trim
from silvergrace.rules.messages import show
from silvergrace.rules.values import fold, is_digits


def reserved_fields() -> list[str]:
    """The columns that are no attributes, and that a response can have. Torch alone reads only the first."""
    return ["item_id", "title", "targeting", "start", "end"]


def field_name(written: str) -> str:
    return fold(trim(written))


def check_fields(names: list[str], columns: list[str], estimates: list[str], rank: bool, lenient: bool) -> bool:
    """Whether any name is one of the ranker's `estimates`. With `lenient`, a column may be lacking."""
    estimated = False
    for written in names:
        name = field_name(written)
        if name in estimates:
            estimated = True
            if not rank:
                raise InputError(f'field fields: {quoted(written)} comes from the ranker. Leave out "rank": false.')
            if name in columns and not lenient:
                raise InputError(
                    f"field fields: {quoted(written)} is both an estimate of the ranker's and a column. "
                    "Publish the column under another name."
                )
        elif not lenient and name not in columns and name not in reserved_fields():
            known = [show(one) for one in estimates + columns[:30]] + reserved_fields()
            raise InputError(
                f"field fields: {quoted(written)} is no column of the catalog, and no estimate of the model's. "
                f"Choose from: {', '.join(known)}{', ...' if len(columns) > 30 else '.'}"
            )
    return estimated


def typed_cells(keys: list[str], counts: list[int], as_text: bool, as_lists: bool = False) -> list[Any]:
    """What `typed_value` gives for cells that each hold so many of the `keys`, or are null for a count of -1."""
    cells: list[Any] = []
    first = 0
    for count in counts:
        values: list[Any] = []
        for key in keys[first : first + max(count, 0)]:
            values.append(_typed(key, as_text))
        first += len(values)
        if count < 0:
            cells.append(None)
        elif count == 1 and not as_lists:
            cells.append(values[0])
        else:
            cells.append(values)
    return cells


def _typed(key: str, as_text: bool) -> Any:
    """As `typed_key`. TorchScript cannot spell a float in the fewest digits, so any of up to 17 pass for those."""
    if as_text:
        return key
    if key == "true" or key == "false":
        return key == "true"
    whole, point, fraction = (key[1:] if key.startswith("-") else key).partition(".")
    if not is_digits(whole) or len(whole) > 15 or (whole.startswith("0") and whole != "0") or key == "-0":
        return key
    if point == "":
        return int(key)
    digits = len((whole + fraction).lstrip("0"))
    if not is_digits(fraction) or len(fraction) > 40 or fraction.endswith("0") or digits > 17:
        return key
    return float(key)
