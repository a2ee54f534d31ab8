"""One line of JSON Lines, from a table or a file of requests."""

import json
from collections import Counter
from typing import Any

from silvergrace.errors import InputError
from silvergrace.text.messages import shown


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):  # letting the last one win could drop a filter or a rule
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InputError(f"field {shown(name)} is given twice. Keep one.")
    return found


# The standard decoder reads NaN, which lets the check of that field name it.
_decoder = json.JSONDecoder(object_pairs_hook=_distinct)


def decode_object(line: bytes, advice: str = "Write one whole JSON object on each line.") -> dict[str, Any]:
    """Decodes one JSON object from valid UTF-8. The caller adds the place to a message."""
    if not isinstance(found := decode_value(line.decode(), advice), dict):
        raise InputError(f"expected an object, not {shown(found)}. {advice}")
    return found


def decode_value(text: str, advice: str) -> Any:
    try:
        return _decoder.decode(text.lstrip("\ufeff"))
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"this is not valid JSON ({error.msg}: character {error.pos + 1}). {advice}") from None
    except (ValueError, RecursionError):
        raise InputError("this JSON is nested too deeply, or has an integer of thousands of digits.") from None
