"""One request, checked and in canonical form. This runs for every request served, so the usual case comes first."""

import time as clock
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from silvergrace.errors import InputError
from silvergrace.messages import shown, suggest
from silvergrace.rules.spelling import lower_ascii, spell
from silvergrace.times import LAST_SECOND, to_seconds

DEFAULT_K = 100
MAX_K = 16_384
MODES = ("hybrid", "ann", "generative")

COLLECTIONS = (list, tuple, set, frozenset)


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    user_id: str | None
    history: list[str]  # oldest first
    user: dict[str, list[str]]  # folded names and canonical keys; a null attribute is left out
    filter: str  # not parsed yet; "" for none
    exclude: list[str]
    vector: np.ndarray | None  # float32 [D], finite
    k: int
    mode: str | None  # None leaves the choice to the model
    rank: bool
    cap: dict[str, int] | None  # column -> the most results that may share a value
    time: float  # Unix seconds


_FIELDS = dict.fromkeys(field.name for field in fields(Request)).keys()


def parse_request(raw: Mapping[str, Any]) -> Request:
    """Check a request as JSON or a Python caller gives it. A field that is null counts as absent."""
    if type(raw) is not dict and not isinstance(raw, Mapping):
        raise InputError(f'A request is an object such as {{"history": ["sku-4"], "k": 10}}, not {shown(raw)}.')
    for name in raw:
        if name not in _FIELDS:
            raise InputError(f"unknown field {shown(name)}. {suggest(str(name), _FIELDS)}")
    get = raw.get
    user_id = get("user_id")
    mode = _mode(get("mode"))
    return Request(
        user_id=None if user_id is None else read_id(user_id, "user_id"),
        history=read_ids(get("history"), "history"),
        user=_user(get("user")),
        filter=_filter(get("filter")),
        exclude=read_ids(get("exclude"), "exclude", ordered=False),
        vector=read_vector(get("vector"), "vector"),
        k=_k(get("k")),
        mode=mode,
        rank=_rank(get("rank"), mode),
        cap=_cap(get("cap")),
        time=_time(get("time")),
    )


def plain(value: Any) -> Any:
    """Python's own form of an array, a tensor or one of their scalars."""
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return value
    if str(dtype).endswith("float32"):  # 19.9 must stay 19.9, and not widen to 19.899999618530273
        return np.asarray(value.tolist(), np.float32).astype(str).astype(np.float64).tolist()
    return value.tolist() if hasattr(value, "tolist") else value


def read_text(text: str, field: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"field {field}: {shown(text)} holds half a surrogate pair. Send valid Unicode.") from None
    return text


def _all_ascii(values: list[Any]) -> bool:
    """Whether all are text that needs no more checking. A join finds out ten times sooner than a loop."""
    try:
        return "".join(values).isascii()
    except TypeError:
        return False


def read_id(value: Any, field: str) -> str:
    value = value if type(value) is str else plain(value)
    if isinstance(value, str):
        return read_text(value, field)
    if type(value) is int and value.bit_length() <= 256:
        return str(value)
    if type(value) is float and value.is_integer() and abs(value) < 2**53:  # beyond that, digits are already lost
        return str(int(value))
    raise InputError(f"field {field}: {shown(value)} is not an id. Write ids as text or as integers.")


def read_ids(values: Any, field: str, ordered: bool = True) -> list[str]:
    if values is None:
        return []
    if type(values) is list:
        if _all_ascii(values):
            return values
    else:
        values = plain(values)
        if not isinstance(values, list | tuple if ordered else COLLECTIONS):
            raise InputError(f'field {field}: expected a list of ids such as ["sku-4"], not {shown(values)}.')
    return [value if type(value) is str and value.isascii() else read_id(value, field) for value in values]


def _user(user: Any) -> dict[str, list[str]]:
    if user is None:
        return {}
    if type(user) is not dict and not isinstance(user, Mapping):
        raise InputError(f'field user: expected an object such as {{"country": "US"}}, not {shown(user)}.')
    attributes: dict[str, list[str]] = {}
    written: dict[str, str] = {}
    for name, value in user.items():
        if not isinstance(name, str):
            raise InputError(f"field user: an attribute's name must be text, not {shown(name)}.")
        folded = name.lower() if name.isascii() else lower_ascii(read_text(name, "user"))
        if written.setdefault(folded, name) != name:
            raise InputError(
                f"field user: {shown(written[folded])} and {shown(name)} are one attribute, as names ignore case. "
                "Keep one."
            )
        if type(value) is str and value.isascii():
            attributes[folded] = [value]
        elif type(value) is list and _all_ascii(value):
            attributes[folded] = value
        elif type(value) is int and value.bit_length() <= 64:
            attributes[folded] = [str(value)]
        elif (value := plain(value)) is not None:
            values = value if isinstance(value, COLLECTIONS) else (value,)
            attributes[folded] = [read_key(one, f"user.{name[:80]}") for one in values]
    return attributes


def read_key(value: Any, field: str) -> str:
    if type(value) is str and value.isascii():
        return value
    value = plain(value)
    if isinstance(value, str):
        return spell(read_text(value, field))
    if not isinstance(value, int | float):
        advice = "Leave it out of the list." if value is None else "Give text, a number, a boolean or a list of them."
        raise InputError(f"field {field}: {'null' if value is None else shown(value)} is not a value. {advice}")
    try:
        return spell(value)
    except ValueError:
        raise InputError(f"field {field}: {shown(value)} is not a usable number. Send null if it is unknown.") from None


def _filter(text: Any) -> str:
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f'field filter: expected a rule as text, such as "price < 20", not {shown(text)}.')
    return read_text(text, "filter") if text.strip() else ""


def read_vector(values: Any, field: str) -> np.ndarray | None:
    if values is None:
        return None
    if hasattr(values, "detach"):  # a tensor, perhaps on a GPU or in a type that numpy lacks
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        vector = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        vector = np.empty(0)
    has_booleans = type(values) is list and bool in set(map(type, values))
    if vector.ndim != 1 or not vector.size or vector.dtype.kind not in "fiu" or has_booleans:
        raise InputError(f"field {field}: expected a flat list of numbers, not {shown(values)}.")
    with np.errstate(over="ignore"):
        narrow = vector.astype(np.float32)
    finite = np.isfinite(narrow)
    if not finite.all():
        at = int(finite.argmin())
        raise InputError(f"field {field}: element {at} is {vector[at]}. Every element must be a finite float32.")
    return narrow


def _k(k: Any) -> int:
    if k is None:
        return DEFAULT_K
    k = plain(k)
    if type(k) is not int or not 1 <= k <= MAX_K:
        raise InputError(f"field k: expected an integer from 1 to {MAX_K:,}, not {shown(k)}.")
    return k


def _mode(mode: Any) -> str | None:
    if mode is None or (isinstance(mode, str) and mode in MODES):
        return mode
    raise InputError(f"field mode: {shown(mode)} is not a mode. {suggest(str(mode), MODES)}")


def _rank(rank: Any, mode: str | None) -> bool:
    if rank is None:
        return True
    rank = plain(rank)
    if type(rank) is not bool:
        raise InputError(f"field rank: expected true or false, not {shown(rank)}.")
    if not rank and mode == "hybrid":
        raise InputError(
            'field rank: only the ranker can merge the two retrievers of "hybrid". '
            'With "rank": false, set "mode" to "ann" or "generative".'
        )
    return rank


def _cap(cap: Any) -> dict[str, int] | None:
    if cap is None:
        return None
    if isinstance(cap, Mapping):
        given = {name: plain(most) for name, most in cap.items() if most is not None}
        if all(isinstance(name, str) and type(most) is int and abs(most) < 2**63 for name, most in given.items()):
            return {read_text(name, "cap"): most for name, most in given.items()}
    raise InputError(f'field cap: expected a column and an integer, such as {{"advertiser_id": 2}}, not {shown(cap)}.')


def _time(moment: Any) -> float:
    if moment is None:
        return clock.time()
    if type(moment) is float and abs(moment) <= LAST_SECOND:
        return moment
    if isinstance(moment, np.datetime64):
        moment = moment.astype("datetime64[us]")  # which becomes a datetime, where nanoseconds become an integer
    try:
        return to_seconds(plain(moment))
    except InputError as error:
        raise InputError(f"field time: {error}") from None
