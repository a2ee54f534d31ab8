"""Cuts a rule into tokens, and words the parser's complaints about them.

A token is a piece of the rule as written: a quoted run, a bracket or comma, a run of `=<>!`, or a word, which is a run
of anything else. Every text can be cut, so all refusals are the parser's.

In TorchScript a string is UTF-8 bytes. Only ASCII ends a token, so both ways of counting cut in the same places.
"""

import re

import torch

_TOKEN = re.compile(
    r"""[^\s'"`()\[\],=<>!]+|[()\[\],]|[=<>!]+|(?:'[^']*+'?)++|(?:"[^"]*+"?)++|(?:`[^`]*+`?)++""", re.ASCII
)


def _spaces() -> str:
    # Computed, because torch.jit.load cannot read back a constant that holds a carriage return.
    return " " + "".join([chr(code) for code in range(9, 14)])


def tokenize(text: str) -> list[str]:
    """The tokens, and then "" for the end, so that the parser can always look at the next one."""
    if not torch.jit.is_scripting():
        return _TOKEN.findall(text) + [""]
    return scan(text)


def spans(text: str) -> list[tuple[int, int]]:
    """Where each token but the last lies in the text. It is not scriptable."""
    return [match.span() for match in _TOKEN.finditer(text)]


def scan(text: str) -> list[str]:
    """`tokenize` without a regular expression."""
    kinds = {"'": "quote", '"': "quote", "`": "quote"}
    for members, label in [(_spaces(), "space"), ("()[],", "mark"), ("=<>!", "operator")]:
        for member in list(members):
            kinds[member] = label
    characters = list(text)
    tokens: list[str] = []
    start = 0
    while start < len(characters):
        first = characters[start]
        kind = kinds.get(first, "word")
        end = start + 1
        if kind == "quote":
            inside = True
            while end < len(characters) and (inside or characters[end] == first):
                inside = inside != (characters[end] == first)
                end += 1
        elif kind != "mark":
            while end < len(characters) and kinds.get(characters[end], "word") == kind:
                end += 1
        if kind != "space":
            tokens.append("".join(characters[start:end]))
        start = end
    tokens.append("")
    return tokens


def _begins_character(unit: str) -> bool:
    return not torch.jit.is_scripting() or (ord(unit) & 0xC0) != 0x80


def show(token: str) -> str:
    """A token as a message quotes it."""
    if token == "":
        return "the end of the rule"
    kept: list[str] = []
    count = 0
    for unit in list(token[:200]):
        count += int(_begins_character(unit))
        if count > 40:
            return "".join(kept) + "..."
        kept.append(unit)
    return token


def lookalike(word: str) -> str:
    """What is wrong with a word that holds a word processor's quote or space; "" if it holds none."""
    for quote in ["\u2018", "\u2019", "\u201a", "\u201c", "\u201d", "\u201e"]:
        if word.find(quote) >= 0:
            return f"{quote} is a curly quote; retype it as a straight one (')"
    for space in ["\u00a0", "\u2009", "\u200b", "\u202f", "\u3000", "\ufeff"]:
        if word.find(space) >= 0:
            return "there is a non-breaking or invisible space here; retype it as a plain one"
    return ""


def complain(text: str, tokens: list[str], at: int, problem: str) -> str:
    """The message for a problem with `tokens[at]`. Positions are worked out only here, as most rules have none."""
    token = tokens[at]
    if token[:1] not in ["'", '"', "`"] and lookalike(token) != "":
        problem = lookalike(token)
    units, spaces = list(text), _spaces()
    start = 0
    for index in range(at + 1):
        while start < len(units) and spaces.find(units[start]) >= 0:
            start += 1
        if index < at:
            start += len(tokens[index])
    position = 1
    for unit in units[:start]:
        position += int(_begins_character(unit))
    return f"character {position} of the rule: {problem}"
