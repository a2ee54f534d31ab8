"""Text without its case, alike in Python and in TorchScript, which lower-cases only ASCII."""

import unicodedata

from silvergrace import limits
from silvergrace.machine import torchscript
from silvergrace.rules import unicode_tables
from silvergrace.rules.characters import characters, code_point


def caseless_key(text: str) -> str:
    """The key of Unicode's canonical caseless match: decomposed, and then folded in full, so that ß is ss."""
    if not torchscript.is_scripting():
        return text.lower() if text.isascii() else unicodedata.normalize("NFD", text).casefold()
    decomposed: list[str] = []
    for character in characters(text):
        decomposed += characters(_decomposed(character))
    return "".join([_mapped(unicode_tables.FOLDS, one, one.lower()) for one in _ordered(decomposed)])


def _mapped(table: str, character: str, default: str) -> str:
    start = table.find("\n" + character) if len(character) > 1 else -1
    return default if start < 0 else table[start + 1 + len(character) : table.find("\n", start + 1)]


def _decomposed(character: str) -> str:
    syllable = code_point(character) - unicode_tables.FIRST_SYLLABLE
    if not 0 <= syllable < unicode_tables.SYLLABLES:
        return _mapped(unicode_tables.DECOMPOSITIONS, character, character)
    letters = [0x1100 + syllable // 588, 0x1161 + syllable % 588 // 28, 0x11A7 + syllable % 28]
    written = [chr(0xE1) + chr(0x80 | (code >> 6) & 0x3F) + chr(0x80 | code & 0x3F) for code in letters]  # as UTF-8
    return "".join(written if syllable % 28 > 0 else written[:2])


def _ordered(decomposed: list[str]) -> list[str]:
    """The characters, with each run of marks sorted by class. No value may have a run of over MAX_ACCENTS."""
    ordered: list[str] = []
    classes: list[int] = []
    for character in decomposed:
        rank, place = int(_mapped(unicode_tables.CLASSES, character, "0")), len(ordered)
        for before in classes[-2 * limits.MAX_ACCENTS :][::-1]:
            if not 0 < rank < before:
                break
            place -= 1
        ordered.insert(place, character)
        classes.insert(place, rank)
    return ordered
