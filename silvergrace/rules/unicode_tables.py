"""Unicode's tables as text, which TorchScript takes from a module as constants. They are made only when it asks.

Each entry is a line: a character, and then what it maps to.
"""

import functools
import unicodedata
from collections.abc import Callable

DECOMPOSITIONS: str  # but for Hangul, whose are computed
FOLDS: str
CLASSES: str  # of the marks, in digits

FIRST_SYLLABLE, SYLLABLES = 0xAC00, 11_172
_END = 0x30000  # no later character has a case, a decomposition or a class

_MAPS: dict[str, Callable[[str], str]] = {
    "DECOMPOSITIONS": functools.partial(unicodedata.normalize, "NFD"),
    "FOLDS": str.casefold,
    "CLASSES": lambda one: str(unicodedata.combining(one) or one),
}


@functools.cache
def __getattr__(name: str) -> str:
    if name not in _MAPS:
        raise AttributeError(name)
    every = [*map(chr, range(0x80, FIRST_SYLLABLE)), *map(chr, range(0xE000, _END))]
    return "".join(f"\n{one}{to}" for one, to in zip(every, map(_MAPS[name], every)) if to != one) + "\n"
