"""Reads one token as a name, a value or a bound. Each takes the rule, its tokens and the place of that one."""

import math
import re

from silvergrace import limits
from silvergrace.errors import InputError
from silvergrace.machine import torchscript
from silvergrace.rules.canonical import canonicalize, has_accent_run
from silvergrace.rules.characters import is_longer, trim
from silvergrace.rules.kinds import is_version, normal_form
from silvergrace.rules.lookalikes import curly_quote_in, lookalike, swallows_rule
from silvergrace.rules.messages import locate, show
from silvergrace.rules.values import fold, is_digits, number

_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,299}(?:\.[0-9]{0,299}[1-9])?")
_PLAIN_TEXTS = re.compile(r"'[ -&(-~]*+'(?:,'[ -&(-~]*+')*+")  # printable ASCII, with no quote inside


def is_value(token: str) -> bool:
    """Whether a token is meant as a value, well formed or not."""
    return token != "" and ("'\"+-.0123456789".find(token[:1]) >= 0 or fold(token) in ["true", "false", "null"])


def _is_name(word: str) -> bool:
    if word in ["", "and", "or", "not", "in", "between", "is"] or is_value(word):
        return False
    if not torchscript.is_scripting():
        if word.isascii():
            return word.isidentifier()
    return all([ord(unit) > 127 or unit.isalnum() or unit == "_" for unit in list(word)])


def _unquote(text: str, tokens: list[str], at: int) -> str:
    token = tokens[at]
    quote = token[:1]
    if token.count(quote) % 2 == 1:
        problem = f"this {quote} is never closed; to put one inside the quotes, write it twice"
        raise InputError(locate(text, tokens, at, problem))
    return token[1:-1].replace(quote + quote, quote)


def _read_name(text: str, tokens: list[str], at: int) -> str:
    """The folded name of an attribute."""
    token = tokens[at]
    if token.startswith("`") and token != "``":
        name = fold(_unquote(text, tokens, at))
    else:
        name = fold(token)
        if not _is_name(name) or lookalike(name) != "":
            problem = f"expected an attribute's name but found {show(token)}"
            if token not in ["", "(", ")", "[", "]", ","]:
                problem += "; a name that is not a plain word goes in `backticks`"
            raise InputError(locate(text, tokens, at, problem))
    if len(name) > limits.MAX_NAME and is_longer(name, limits.MAX_NAME):
        problem = f"this name has more than {limits.MAX_NAME} characters; shorten it"
        raise InputError(locate(text, tokens, at, problem, guess=False))
    return name


def _read_text(text: str, tokens: list[str], at: int) -> str:
    key, token = _unquote(text, tokens, at), tokens[at]
    if not torchscript.is_scripting():
        if key.isascii():
            return key.strip()
    if swallows_rule(token):
        other = "double" if token.startswith("'") else "single"
        problem = (
            f"{curly_quote_in(token)} is a curly quote, so {show(token)} is one text; retype its quotes as straight "
            f"ones, or if one text is meant, put it in {other} quotes"
        )
        raise InputError(locate(text, tokens, at, problem, guess=False))
    if not torchscript.is_scripting():
        if has_accent_run(key):
            problem = f"this text has more than {limits.MAX_ACCENTS} accents in a row; remove them"
            raise InputError(locate(text, tokens, at, problem, guess=False))
        return canonicalize(key)
    return trim(key)


def _canonical_number(token: str) -> str:
    """A SQL number as a canonical key; "" if it is none, or beyond 1e-307 to 1e308.

    This moves digits and never goes through a float, so that long integers stay exact.
    """
    sign = "-" if token.startswith("-") else ""
    mantissa, marker, exponent = fold(token[1:] if token[:1] in ["+", "-"] else token).partition("e")
    whole, _, fraction = mantissa.partition(".")
    power = exponent[1:] if exponent[:1] in ["+", "-"] else exponent
    if not is_digits(whole + fraction) or (marker != "" and (not is_digits(power) or len(power) > 9)):
        return ""
    digits = (whole + fraction).lstrip("0")
    if digits == "":
        return "0"
    point = len(digits) - len(fraction)
    if marker != "":
        point += -int(power) if exponent.startswith("-") else int(power)
    if point > 308 or point < -306:
        return ""
    digits = digits.rstrip("0")
    if point <= 0:
        return sign + "0." + digits.rjust(len(digits) - point, "0")
    if point >= len(digits):
        return sign + digits.ljust(point, "0")
    return sign + digits[:point] + "." + digits[point:]


def _read_value(text: str, tokens: list[str], at: int) -> str:
    """The key that `canonicalize` gives the same value. TorchScript leaves accents as they were written."""
    token = tokens[at]
    if token.startswith("'") or token.startswith('"'):
        return _read_text(text, tokens, at)
    if not torchscript.is_scripting():
        if _PLAIN_NUMBER.fullmatch(token):
            return token
    word = fold(token)
    if word == "true" or word == "false":
        return word
    key = _canonical_number(token)
    if key != "":
        return key
    if word == "null":
        problem = "a comparison with NULL is never true; write IS NULL or IS NOT NULL"
    elif _is_name(word):
        problem = f"text needs quotes: write '{show(token)}'"
    elif is_value(token):
        problem = f"{show(token)} is not a number that float64 can hold; if it is text, write '{show(token)}'"
        problem += _of_versions(token)
    else:
        problem = f"expected a number or text in 'quotes' but found {show(token)}"
    raise InputError(locate(text, tokens, at, problem))


@torchscript.interface
class _OpaqueOperands:
    """Keeps TorchScript from copying these readers into each operator, which slows a file's first calls by seconds."""

    def name(self, text: str, tokens: list[str], at: int) -> str:  # type: ignore[empty-body]
        pass

    def value(self, text: str, tokens: list[str], at: int) -> str:  # type: ignore[empty-body]
        pass


class _Operands:
    def __init__(self) -> None:
        pass

    def name(self, text: str, tokens: list[str], at: int) -> str:
        return _read_name(text, tokens, at)

    def value(self, text: str, tokens: list[str], at: int) -> str:
        return _read_value(text, tokens, at)


def _operands(anything: int) -> _OpaqueOperands:
    readers: list[_OpaqueOperands] = [_Operands()]  # type: ignore[list-item]
    return readers[anything % len(readers)]  # a constant index would be seen through


def read_name(text: str, tokens: list[str], at: int) -> str:
    if not torchscript.is_scripting():
        return _read_name(text, tokens, at)
    return _operands(at).name(text, tokens, at)


def read_value(text: str, tokens: list[str], at: int) -> str:
    if not torchscript.is_scripting():
        return _read_value(text, tokens, at)
    return _operands(at).value(text, tokens, at)


def read_key(text: str, tokens: list[str], at: int, form: str) -> str:
    """A value in the normal form of its attribute's type. A version is read as it is spelt, in quotes or not."""
    token = tokens[at]
    bare = form == "version" and not token.startswith("'") and not token.startswith('"')
    key = token if bare and is_value(token) else read_value(text, tokens, at)
    if form == "version" and not is_version(key):
        problem = f"{show(token)} is not a version; write one such as '4.10', '4.10.2' or '5.0-beta'"
        raise InputError(locate(text, tokens, at, problem))
    return key if form == "" else normal_form(key, form)


def read_plain_texts(tokens: list[str], at: int, closer: str, most: int) -> list[str]:
    """The keys of a list that has only plain texts, at most `most`, or else none. Such lists fill most catalogs."""
    try:
        listed = tokens[at : tokens.index(closer, at, at + 2 * max(most, 0))]
    except ValueError:
        return []
    return [token[1:-1].strip() for token in listed[::2]] if _PLAIN_TEXTS.fullmatch("".join(listed)) else []


def _of_versions(token: str) -> str:
    """Advice for what is no number, if it is a version of several parts."""
    advice = ', or to order versions, declare the attribute a "version" in the config'
    return advice if token.count(".") > 0 and is_version(token.strip("'\"")) else ""


def read_bound(text: str, tokens: list[str], at: int) -> float:
    """One side of an order comparison: a number, bare or in quotes."""
    bound = number(read_value(text, tokens, at))
    if math.isnan(bound):
        problem = f"only numbers have an order, and {show(tokens[at])} is not one; compare it with = or IN"
        raise InputError(locate(text, tokens, at, problem + _of_versions(tokens[at])))
    if math.isinf(bound) or 0.0 < abs(bound) < 1e-307:
        raise InputError(locate(text, tokens, at, f"{show(tokens[at])} is not a number that float64 can hold"))
    return bound
