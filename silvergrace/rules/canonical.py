"""Canonical keys and folded names. Unlike `values`, it is not scriptable."""

import math
import string
import unicodedata
from decimal import Decimal

from silvergrace.errors import InputError
from silvergrace.limits import MAX_ACCENTS

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def lower_ascii(name: str) -> str:
    return name.translate(_ASCII_LOWER)


def has_accent_run(text: str) -> bool:
    """Whether more than MAX_ACCENTS marks come in a row. Any such run covers one of the places that this tries."""
    for at in range(MAX_ACCENTS, len(text), MAX_ACCENTS + 1):
        if unicodedata.category(text[at])[0] == "M":
            kinds = "".join(map(unicodedata.category, text[at - MAX_ACCENTS : at + MAX_ACCENTS + 1]))[::2]
            if "M" * (MAX_ACCENTS + 1) in kinds:
                return True
    return False


def canonicalize(value: str | int | float | bool) -> str:
    """The canonical key: trimmed NFC text, `true` or `false`, or a number with no exponent and no idle zeros."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return format(Decimal(value), "f")  # str() refuses very long integers
    if not math.isfinite(value):
        raise InputError(f"{value} is not a finite number; use null for a value that is missing")
    if value.is_integer() and abs(value) <= 2**64:
        return str(int(value))
    text = repr(float(value))
    return format(Decimal(text), "f") if "e" in text else text
