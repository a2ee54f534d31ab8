"""Reads one request from JSON's or Python's types into canonical form, and holds it to the rules of `checks`.

This runs for every request served, so each field has a short cut for the usual, valid case.
"""

import time as clock
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from silvergrace.errors import InputError
from silvergrace.limits import MAX_IDS, MAX_K, MAX_NAME, MAX_PROMPT, MAX_TEXT, MAX_USER_VALUES
from silvergrace.request import checks
from silvergrace.request.values import COLLECTIONS, plain, read_id, read_ids, read_key, read_text, read_vector, size_of
from silvergrace.rules.canonical import canonicalize, lower_ascii
from silvergrace.text.messages import shown, suggest
from silvergrace.text.times import MINUTE_DIGITS, to_seconds

DEFAULT_K, DEFAULT_MODE = 100, "hybrid"
MODES = tuple(checks.modes())


@dataclass(slots=True, eq=False)  # never changed, but a frozen one takes several times as long to make
class Request:
    """A checked request. Its fields are the names that a caller may send."""

    user_id: str | None
    history: list[str]  # oldest first
    user: dict[str, list[str]]  # folded names and canonical keys; a null attribute is left out
    filter: str  # not parsed yet; "" for none
    exclude: list[str]
    vector: np.ndarray | None  # float32 [D], finite
    k: int
    mode: str | None  # None for DEFAULT_MODE, or the nearest that the model has
    rank: bool
    cap: dict[str, int] | None  # column -> the most results that may share a value
    time: float  # Unix seconds
    prompt_ids: list[int] | None = None  # for a pretrained decoder, in place of its prompt
    candidates: list[str] | None = None  # None for the whole catalog
    fields: list[str] | None = None  # distinct, and as they were written
    exclude_campaigns: list[str] | None = None  # canonical keys
    exclude_advertisers: list[str] | None = None
    fractions: tuple[str, ...] = ()  # not for callers: the user's attributes that came as numbers such as 4.1


_SCALARS = {str, int, float, bool}
FIELDS = dict.fromkeys(field.name for field in fields(Request) if field.name != "fractions").keys()


def parse_request(raw: Mapping[str, Any]) -> Request:
    """Check a request as JSON or a Python caller gives it. A field that is null counts as absent."""
    if type(raw) is not dict and not isinstance(raw, Mapping):
        raise InputError(f'A request is an object such as {{"history": ["sku-4"], "k": 10}}, not {shown(raw)}.')
    for name in raw:
        if name not in FIELDS:
            raise InputError(f"unknown field {shown(name)}. {suggest(name, FIELDS)}")
    get = raw.get
    user_id = get("user_id")
    mode = _mode(get("mode"))
    candidates, names = get("candidates"), get("fields")
    campaigns, advertisers = get("exclude_campaigns"), get("exclude_advertisers")
    fractions: list[str] = []
    return Request(
        user_id=None if user_id is None else read_id(user_id, "user_id"),
        history=_ids(get("history"), "history"),
        user=_user(get("user"), fractions),
        filter=_filter(get("filter")),
        exclude=_ids(get("exclude"), "exclude", ordered=False),
        vector=read_vector(get("vector"), "vector"),
        k=_k(get("k")),
        mode=mode,
        rank=_rank(get("rank"), mode),
        cap=_cap(get("cap")),
        time=_time(get("time")),
        prompt_ids=_prompt_ids(get("prompt_ids")),
        candidates=None if candidates is None else _ids(candidates, "candidates", ordered=False),
        fields=None if names is None else _fields(names),
        exclude_campaigns=None if campaigns is None else _owners(campaigns, "exclude_campaigns"),
        exclude_advertisers=None if advertisers is None else _owners(advertisers, "exclude_advertisers"),
        fractions=tuple(fractions),
    )


def _are_plain(values: list[Any], lists: bool = False) -> bool:
    """Whether all are text that needs no more checking. A join finds out ten times sooner than a loop.

    With `lists`, text that may be a list in brackets needs more.
    """
    try:
        joined = "".join(values)
    except TypeError:
        return False
    if not joined.isascii() or (len(joined) > MAX_TEXT and max(map(len, values)) > MAX_TEXT):
        return False
    if lists and ("[" in joined or "{" in joined):
        return False
    # Each search reads many characters at a time, so these ten cost less than any one pass that tests them all.
    spaced = " " in joined or "\t" in joined or "\n" in joined or "\r" in joined or "\v" in joined or "\f" in joined
    spaced = spaced or "\x1c" in joined or "\x1d" in joined or "\x1e" in joined or "\x1f" in joined
    return not spaced or list(map(str.strip, values)) == values


def _within_length(texts: list[str], field: str) -> list[str]:
    if texts and len(longest := max(texts, key=len)) > MAX_TEXT:
        raise InputError(checks.long_text(shown(longest), field))
    return texts


def _ids(values: Any, field: str, ordered: bool = True) -> list[str]:
    if values is None:
        return []
    if type(values) is list and len(values) <= MAX_IDS and _are_plain(values):
        return values
    checks.check_id_count(size_of(values), field)
    if type(values) is list and set(map(type, values)) == {int} and max(max(values), -min(values)) < 2**64:
        return list(map(str, values))
    return _within_length(read_ids(values, field, ordered), field)


def _owners(values: Any, field: str) -> list[str]:
    """Ids of campaigns or advertisers. They are an attribute's values too, and are canonicalized as a pause's are."""
    ids = _ids(values, field, ordered=False)
    return ids if ids is values or "".join(ids).isascii() else [read_key(one, field) for one in ids]


def _fields(names: Any) -> list[str]:
    checks.check_field_count(size_of(names))
    if not isinstance(listed := plain(names), list | tuple):
        raise InputError(f'field fields: expected a list of names such as ["bid"], not {shown(names)}.')
    return list(dict.fromkeys([_name(name, "fields") for name in listed]))


def _user(user: Any, fractions: list[str]) -> dict[str, list[str]]:
    if user is None:
        return {}
    if type(user) is not dict and not isinstance(user, Mapping):
        raise InputError(f'field user: expected an object such as {{"country": "US"}}, not {shown(user)}.')
    attributes: dict[str, list[str]] = {}
    written: dict[str, str] = {}
    count = len(user)  # an attribute counts as one value at least
    for name, value in user.items():
        kind = type(value)
        if kind not in _SCALARS:
            count += ((len(value) if kind is list else size_of(value)) or 1) - 1
        if count > MAX_USER_VALUES:
            checks.check_value_count(count)
        if type(name) is str and name.isascii() and len(name) <= MAX_NAME:
            folded = name.lower()
        else:
            folded = lower_ascii(_name(name, "user"))
        if written.setdefault(folded, name) != name:
            raise InputError(checks.repeated_name(shown(written[folded]), shown(name)))
        if kind is str and value.isascii() and len(value) <= MAX_TEXT and "[" not in value and "{" not in value:
            attributes[folded] = [value.strip()]
        elif kind is list and len(value) == 2 and _is_fraction(value[0]) and _is_fraction(value[1]):  # a location
            attributes[folded] = [canonicalize(value[0]), canonicalize(value[1])]
            fractions.append(folded)
        elif kind is list and _are_plain(value, True):
            attributes[folded] = value
        elif kind is int and value.bit_length() <= 64:
            attributes[folded] = [str(value)]
        elif (value := plain(value)) is not None:
            values = value if isinstance(value, COLLECTIONS) else (value,)
            keys = attributes[folded] = _keys(values, name)
            if "." in "".join(keys) and any("." in key and not isinstance(one, str) for key, one in zip(keys, values)):
                fractions.append(folded)
    return attributes


def _is_fraction(value: Any) -> bool:
    return type(value) is float and abs(value) < 2**53 and not value.is_integer()


def _name(name: Any, field: str) -> str:
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise InputError(checks.bad_name(shown(name), field))
    return read_text(name, field)


def _keys(values: Collection[Any], name: str) -> list[str]:
    field = f"user.{name[:80] if name.isprintable() else shown(name)}"
    _within_length([one for one in values if isinstance(one, str)], field)
    keys = [read_key(one, field) for one in values]
    for key in keys:
        checks.refuse_list(key, field)
    return keys


def _filter(text: Any) -> str:
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f'field filter: expected a rule as text, such as "price < 20", not {shown(text)}.')
    return read_text(text, "filter")


def _whole(number: Any) -> Any:
    """An integer for a whole float, as some JSON writers give 2 as 2.0."""
    number = plain(number)
    return int(number) if type(number) is float and number.is_integer() and abs(number) < 2**53 else number


def _prompt_ids(given: Any) -> list[int] | None:
    if given is None:
        return None
    if (size := size_of(given)) > MAX_PROMPT:
        raise InputError(f"field prompt_ids: a prompt has at most {MAX_PROMPT:,} tokens, and this has {size:,}.")
    if isinstance(ids := plain(given), list | tuple):
        ids = list(ids if set(map(type, ids)) == {int} else map(_whole, ids))
        if set(map(type, ids)) == {int} and min(ids) >= -(2**31) and max(ids) < 2**31:
            return ids
    raise InputError(f"field prompt_ids: expected a flat list of token ids, such as [1, 4093], not {shown(given)}.")


def _k(k: Any) -> int:
    if k is None:
        return DEFAULT_K
    k = k if type(k) is int else _whole(k)
    if type(k) is not int or not 1 <= k <= MAX_K:
        raise InputError(checks.bad_k(shown(k), MAX_K))
    return k


def _mode(mode: Any) -> str | None:
    if mode is None or (isinstance(mode, str) and mode in MODES):
        return mode
    raise InputError(checks.bad_mode(shown(mode), suggest(mode, MODES)))


def _rank(rank: Any, mode: str | None) -> bool:
    if rank is None:
        return True
    rank = rank if type(rank) is bool else plain(rank)
    if type(rank) is not bool:
        raise InputError(f"field rank: expected true or false, not {shown(rank)}.")
    checks.check_rank(rank, mode or "")
    return rank


def _cap(cap: Any) -> dict[str, int] | None:
    if cap is None:
        return None
    if isinstance(cap, Mapping):
        checks.check_cap_count(sum(most is not None for most in cap.values()))
        given = {_name(name, "cap"): _whole(most) for name, most in cap.items() if most is not None}
        if all(type(most) is int and abs(most) < 2**63 for most in given.values()):
            return given
    raise InputError(f'field cap: expected a column and an integer, such as {{"advertiser_id": 2}}, not {shown(cap)}.')


def _time(moment: Any) -> float:
    if moment is None:
        return clock.time()
    if type(moment) is float and abs(moment) < MINUTE_DIGITS[0]:
        return moment
    if isinstance(moment, np.datetime64):
        moment = moment.astype("datetime64[us]")  # which becomes a datetime, where nanoseconds become an integer
    try:
        return to_seconds(plain(moment))
    except InputError as error:
        raise InputError(f"field time: {error}") from None
