"""The rules of a request that hold for every model, for both `parse_request` and the `Codec` in a published file.

All of this is scriptable, and none of it imports torch. Python and TorchScript count and quote text in different ways,
so a rule about text is a message here, which takes the text already `quoted`. `codec/plan.py` has the rules that
depend on the model.
"""

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.text import times


def modes() -> list[str]:
    """The values of `mode`. This is a function, as TorchScript reads no global."""
    return ["hybrid", "ann", "generative"]


def check_id_count(count: int, field: str) -> None:
    if count > limits.MAX_IDS:
        raise InputError(f"field {field}: {_commas(count)} ids are too many. Send at most {_commas(limits.MAX_IDS)}.")


def check_field_count(count: int) -> None:
    if count > limits.MAX_FIELDS:
        raise InputError(f"field fields: {_commas(count)} names are too many. Send at most {limits.MAX_FIELDS}.")


def check_value_count(count: int) -> None:
    """Refuses a user with too many values. An attribute counts as one at least."""
    if count > limits.MAX_USER_VALUES:
        raise InputError(f"field user: it has more than {_commas(limits.MAX_USER_VALUES)} values. Send fewer.")


def check_cap_count(count: int) -> None:
    if count > 1:
        raise InputError(f"field cap: a request may cap one column, not {count}.")


def check_rank(rank: bool, mode: str) -> None:
    if mode == "hybrid" and not rank:
        raise InputError(
            'field rank: only the ranker can merge the two retrievers of "hybrid". '
            'With "rank": false, set "mode" to "ann" or "generative".'
        )


def bad_k(quoted: str, most: int) -> str:
    return f"field k: expected an integer from 1 to {_commas(most)}, not {quoted}."


def bad_mode(quoted: str, advice: str) -> str:
    return f"field mode: {quoted} is not a mode. {advice}"


def bad_name(quoted: str, field: str) -> str:
    return f"field {field}: a name must be text of at most {limits.MAX_NAME} characters, not {quoted}."


def repeated_name(quoted: str, other: str) -> str:
    return f"field user: {quoted} and {other} are one attribute, as names ignore case. Keep one."


def long_text(quoted: str, field: str) -> str:
    return f"field {field}: {quoted} has more than {_commas(limits.MAX_TEXT)} characters. Shorten it."


def is_seconds(count: float) -> bool:
    """Whether a count is plainly Unix seconds. `times.to_seconds` may read others as a finer unit or as a date."""
    is_day = times.DAY_DIGITS[0] <= count and count < times.DAY_DIGITS[1] and count == float(int(count))
    is_minute = times.MINUTE_DIGITS[0] <= count and count < times.MINUTE_DIGITS[1]
    return abs(count) <= times.LAST_SECOND and not is_day and not is_minute


def refuse_list(value: str, field: str) -> None:
    """Refuses a trimmed value that is an array of JSON, Python or PostgreSQL, as `NOT IN` would let its text pass."""
    if value.endswith("]") and value.startswith("[") and _is_json_array(value):
        wanted = value.replace("'", '"') if value[1:].lstrip().startswith("'") else value
    elif value.endswith("}") and value.startswith("{") and _is_postgres_array(value[1:-1]):
        pieces = ['"' + piece.strip(" '\"") + '"' for piece in value[1:-1].split(",")]
        wanted = "[]" if value[1:-1].strip() == "" else "[" + ", ".join(pieces) + "]"
    else:
        return
    advice = "the list " + wanted.replace("\n", " ") if len(wanted) <= 200 else "a list of its values"
    raise InputError(f"field {field}: this is text that spells a list. Send {advice}, and not text.")


def _is_json_array(text: str) -> bool:
    """Whether its first element is one of JSON or Python, so that `[Sale]` and `[2-pack]` are text."""
    blanks = " " + "".join([chr(code) for code in range(9, 14)])  # a saved file cannot hold a carriage return
    first = text.lstrip("[" + blanks).partition(",")[0].rstrip("]" + blanks)
    is_number = first.lstrip("-")[:1].isdigit() and first.strip("0123456789+-.eE") == ""
    return is_number or first in ["", "true", "false", "null"] or first[:1] in ['"', "'", "{"]


def _is_postgres_array(inner: str) -> bool:
    """Whether what is in the braces is a list, and not an object, a template or a GUID as Windows writes it."""
    is_guid = len(inner) == 36 and inner.count("-") == 4 and inner.strip("0123456789ABCDEF-") == ""
    return not is_guid and inner.find("{") < 0 and inner.find('":') < 0 and inner.find("':") < 0


def _commas(number: int) -> str:
    """A count with commas between its thousands, for which TorchScript has no format."""
    groups = ""
    while number >= 1000:
        number, groups = number // 1000, "," + str(number % 1000).zfill(3) + groups
    return str(number) + groups
