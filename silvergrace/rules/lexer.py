"""Cuts a rule into tokens.

A token is a piece of the rule as written: a quoted run, a bracket or comma, a run of `=<>!`, or a word, which is a run
of anything else. Every text can be cut, so only sizes are refused here.

In TorchScript a string is UTF-8 bytes. Only ASCII ends a token, so both ways of counting cut in the same places.
"""

import re
from itertools import islice

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.machine import torchscript
from silvergrace.rules.characters import is_longer, spaces
from silvergrace.rules.messages import locate

_TOKEN = re.compile(
    r"""[^\s'"`()\[\],=<>!]+|[()\[\],]|[=<>!]+|(?:'[^']*+'?)++|(?:"[^"]*+"?)++|(?:`[^`]*+`?)++""", re.ASCII
)


def tokenize(text: str) -> list[str]:
    """The tokens, and then "" for the end, so that the parser can always look at the next one.

    Of a rule with too many, it gives one more than the limit.
    """
    if not torchscript.is_scripting():
        if len(text) <= limits.MAX_TEXT:
            return _TOKEN.findall(text) + [""]
    if is_longer(text, limits.MAX_RULE):
        raise InputError(f"the rule has more than {limits.MAX_RULE} characters; test for a group, not for its members")
    tokens = _first_tokens(text, limits.MAX_TOKENS + 1)
    for at, token in enumerate(tokens):
        if len(token) > limits.MAX_TEXT and is_longer(token, limits.MAX_TEXT):
            problem = f"this word or text has more than {limits.MAX_TEXT} characters; shorten it, or close its quote"
            raise InputError(locate(text, tokens, at, problem, guess=False))
    tokens.append("")
    return tokens


def spans(text: str) -> list[tuple[int, int]]:
    """Where each token but the last lies in the text. It is not scriptable."""
    return [match.span() for match in _TOKEN.finditer(text)]


def _first_tokens(text: str, most: int) -> list[str]:
    if not torchscript.is_scripting():
        return [match[0] for match in islice(_TOKEN.finditer(text), most)]
    return scan(text, most)


def scan(text: str, most: int) -> list[str]:
    """The first tokens, without a regular expression. It stops early within one that is too long."""
    kinds = {"'": "quote", '"': "quote", "`": "quote"}
    for units_of_kind, label in [(spaces(), "space"), (list("()[],"), "mark"), (list("=<>!"), "operator")]:
        for one in units_of_kind:
            kinds[one] = label
    tokens: list[str] = []
    units: list[str] = []  # of the token that is being read
    kind, quote, inside = "space", "", False
    # In blocks, as TorchScript takes 100 bytes for each entry of a list of units, and copies a string to index it.
    for start in range(0, len(text), limits.MAX_TEXT):
        if len(tokens) >= most or len(units) > 4 * limits.MAX_TEXT:
            break
        for unit in list(text[start : start + limits.MAX_TEXT]):
            if kind == "quote" and (inside or unit == quote):
                inside = inside != (unit == quote)
            else:
                last, kind = kind, kinds.get(unit, "word")
                if kind != last or kind == "mark" or kind == "quote":
                    quote, inside = unit, True
                    if last != "space":
                        tokens.append("".join(units))
                        units.clear()
            if kind != "space":
                units.append(unit)
    if kind != "space":
        tokens.append("".join(units))
    return tokens[:most]
