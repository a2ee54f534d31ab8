"""Folds names and reads numbers, alike in Python and in TorchScript."""

import math
import re
import unicodedata

from silvergrace.machine import torchscript
from silvergrace.rules.canonical import lower_ascii

_SHORT_DECIMAL = re.compile(r"-?[0-9]{1,300}(?:\.[0-9]{1,300})?")


def fold(name: str) -> str:
    """Lower-cases ASCII letters and no others, which is all that TorchScript can do."""
    if not torchscript.is_scripting():
        if not name.isascii():
            return lower_ascii(name)
    return name.lower()


def unicode_forms(key: str) -> list[str]:
    """The forms of a key that an artifact holds, as TorchScript cannot normalise what it is sent."""
    decomposed = unicodedata.normalize("NFD", key)
    return [key] if decomposed == key else [key, decomposed]


def is_digits(text: str) -> bool:
    """True for one or more of 0-9."""
    if not torchscript.is_scripting():
        if not text.isascii():
            return False
    return text.isdigit()


def number(text: str) -> float:
    """The float64 of text such as `-?digits[.digits]`, and NaN for any other text."""
    if not torchscript.is_scripting():
        if _SHORT_DECIMAL.fullmatch(text):
            return float(text)
    negative = text.startswith("-")
    whole, point, fraction = (text[1:] if negative else text).partition(".")
    if not is_digits(whole) or (point != "" and not is_digits(fraction)):
        return math.nan
    # TorchScript's float() raises at the ends of float64. A rule's bounds stop short of them, so these order alike.
    width = len(whole.lstrip("0"))
    significant = len(fraction.lstrip("0"))
    if width > 308:
        return -math.inf if negative else math.inf
    if width == 0 and significant > 0 and len(fraction) - significant >= 307:
        return -3e-308 if negative else 3e-308
    return float(text)
