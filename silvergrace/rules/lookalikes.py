"""What word processors put in place of a rule's quotes, spaces and signs. Taken as written, it would match others."""

from silvergrace.machine import torchscript
from silvergrace.rules.characters import characters, code_name, code_point
from silvergrace.rules.values import fold


def _curly(straight: str) -> list[str]:
    if straight == '"':
        return ["\u201c", "\u201d", "\u201e", "\u201f", "\u2033", "\u00ab", "\u00bb", "\uff02"]
    return ["\u2018", "\u2019", "\u201a", "\u201b", "\u2032", "\u2039", "\u203a", "\uff07", "\u00b4", "\u02bc"]


def _within(code: int, ranges: list[tuple[int, int]]) -> bool:
    return any([low <= code and code <= high for low, high in ranges])  # TorchScript chains no comparisons


def is_invisible(code: int) -> bool:
    """Whether it is a control, a space other than the plain one, or a mark that only steers the layout."""
    ranges = [(0, 0x1F), (0x7F, 0xA0), (0xAD, 0xAD), (0x34F, 0x34F), (0x61C, 0x61C), (0x115F, 0x1160), (0x1680, 0x1680)]
    ranges += [(0x180E, 0x180E), (0x2000, 0x200F), (0x2028, 0x202F), (0x205F, 0x206F), (0x3000, 0x3000)]
    ranges += [(0x3164, 0x3164), (0xD800, 0xDFFF), (0xFE00, 0xFE0F), (0xFEFF, 0xFEFF), (0xFFA0, 0xFFA0)]
    return _within(code, ranges + [(0xFFF0, 0xFFFC), (0xE0000, 0xE0FFF)])


def _is_sign(code: int) -> bool:
    """Whether it is punctuation or a symbol, by Unicode's blocks, as TorchScript knows no character's category."""
    ranges = [(0xA1, 0xBF), (0xD7, 0xD7), (0xF7, 0xF7), (0x2B9, 0x2FF), (0x2010, 0x2BFF), (0x2E00, 0x2E7F)]
    ranges += [(0x3001, 0x3004), (0x3008, 0x3020), (0xE000, 0xF8FF), (0xFE10, 0xFE6F), (0xFF00, 0xFF65)]
    return _within(code, ranges + [(0xFFE0, 0xFFFF), (0x1F000, 0x1FFFF)]) and code not in [0xAA, 0xB5, 0xBA]


def _fault(character: str) -> str:
    code = code_point(character)
    if code >= 0x20 and code < 0x7F:
        return ""
    if is_invisible(code):
        return f"{code_name(code)} is a non-breaking space or an invisible character; retype this with plain spaces"
    if not _is_sign(code):
        return ""
    if character in _curly("'") + _curly('"'):
        return f"{character} is a curly quote; retype it as a straight one (')"
    plain = {0x2264: "<=", 0x2265: ">=", 0x2260: "!=", 0x2212: "-"}.get(code, "")
    if _within(code, [(0x2010, 0x2015)]):
        plain = "-"
    elif _within(code, [(0xFF01, 0xFF5E)]):  # the full-width forms of ASCII
        plain = chr(code - 0xFEE0)
    if plain != "":
        return f"{character} ({code_name(code)}) only looks like {plain}; retype it so"
    return f"{character} ({code_name(code)}) has no meaning here; remove it, or quote the text or name that holds it"


def lookalike(word: str) -> str:
    """What is wrong with the first character that is allowed only within quotes; "" if there is none."""
    if not torchscript.is_scripting():
        if word.isascii() and word.isprintable():
            return ""
    for character in characters(word):
        fault = _fault(character)
        if fault != "":
            return fault
    return ""


def curly_quote_in(token: str) -> str:
    """A curly quote in a quoted token that may have been meant to close it; "" if there is none."""
    if token[:1] in ["'", '"']:
        for quote in _curly(token[:1]):
            if token.find(quote) >= 0:
                return quote
    return ""


def swallows_rule(token: str) -> bool:
    """Whether a quoted token reads as two, with some of the rule between curly quotes. An apostrophe does not."""
    mark = curly_quote_in(token)
    if mark == "":
        return False
    for quote in _curly(token[:1]):
        token = token.replace(quote, mark)
    for piece in token.split(mark)[1:-1]:
        spaced = "".join([" " if is_invisible(code_point(one)) else one for one in characters(piece)])
        words = " ".join(fold(spaced).split())
        follows = any([words.startswith(one) for one in [",", ")", "]", "=", "!=", "<>", "and ", "or ", "and(", "or("]])
        leads = any([words.endswith(one) for one in [",", "(", "[", "=", "<", ">", " and", " or", " not"]])
        if follows and leads:
            return True
    return False
