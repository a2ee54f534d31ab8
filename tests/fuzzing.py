"""What the fuzzers share. They are short and always alike, unless SILVERGRACE_FUZZ multiplies their examples."""

import math
import os
import sys

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from silvergrace import InputError
from silvergrace.rules.lexer import tokenize
from tests.random_rules import POOLS, TYPED, random_rule

ODD = [
    *"\0\r\n\v\x1c\x7f\x85\\{}%#_.-+'\"`",
    *"\u00a0\u2003\u200b\u200e\u2028\u00ad\ufeff",  # spaces, and what cannot be seen
    *"\u2018\u2019\u201c\u201d\u2013\u2212\u2265\uff08\uff1d",  # what word processors put in
    *"\u0663\uff11\u00b2\u0131\u0130\u212a\u00df\u00e9\u0301\u6771\U0001f600",  # digits, cases and widths
]
NUMERALS = [
    *["0", "-0", "7", "007", "-0.50", ".5", "5.", "+1", "1e3", "1_0", "0x1F", "1e", "1.2.3", "nan", "inf", "1j"],
    *["1e307", "1e308", "1e-307", "1e-308", "1e999999999", "0e9999999999", "9007199254740993", "9" * 308, "9" * 309],
    *["0." + "0" * 306 + "1", "0." + "0" * 400 + "1", "1" + "0" * 400 + "e-400", "3.4e38", "3.5e38"],
    *["4.10", "v4.10", "4.10.0", "4.10-beta", "4.10-", "4..1", "4.10+", "1." * 200 + "1", "90.1", "-180", "20015.2"],
]
RULE_PIECES = [
    *[
        "a",
        "age",
        "Country",
        "codes",
        "`home town`",
        "`a``b`",
        "'US'",
        '"t"',
        "''",
        "'a''b'",
        "'21'",
        "'a\u2019, \u2018b'",
    ],
    *[
        "AND",
        "or",
        "Not",
        "IN",
        "between",
        "IS",
        "null",
        "TRUE",
        "false",
        "DISTANCE",
        "distance(",
        "app",
        "city",
        "home",
    ],
    *["=", "==", "!=", "<>", "<", ">=", "!", "(", ")", "[", "]", ",", " "],
]

SURROGATES = st.sampled_from("\ud800\udfff")
NUMBERS = (
    st.integers()
    | st.floats()
    | st.sampled_from([2**53 + 1, 2**63, -(2**64), 10**308, 10**400, sys.float_info.max, 5e-324, math.nan, 2.0])
)
_CHARACTERS = st.sampled_from(ODD) | st.integers(0, 0xD7FF).map(chr) | st.integers(0xE000, sys.maxunicode).map(chr)
TEXTS = st.lists(_CHARACTERS, max_size=8).map("".join)  # valid Unicode


def fuzz(examples):
    scale = int(os.environ.get("SILVERGRACE_FUZZ", 1))
    checks = list(HealthCheck)
    return settings(
        max_examples=examples * scale,
        derandomize=scale == 1,
        database=None,
        deadline=None,
        suppress_health_check=checks,
    )


@st.composite
def damaged(draw, wholes, pieces):
    """A text from `wholes`, which are lists of tokens, with a few of its tokens or characters replaced."""
    tokens = list(draw(wholes))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(tokens)))
        tokens[at : at + draw(st.integers(0, 1))] = draw(st.lists(pieces, max_size=2))
    text = draw(st.sampled_from([" ", " ", " ", ""])).join(tokens)
    if draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(pieces) + text[at + draw(st.integers(0, 1)) :]
    return text


def _rules():
    pieces = st.sampled_from(RULE_PIECES) | st.sampled_from(NUMERALS) | st.sampled_from(ODD) | TEXTS
    quoted = (st.sampled_from(NUMERALS) | TEXTS).map("'{}'".format)
    valid = st.randoms(use_true_random=True).map(
        lambda rng: tokenize(random_rule(rng, rng.randint(0, 2), rng.choice([POOLS, TYPED])).text)
    )
    tests = st.tuples(
        st.sampled_from(["age", "score", "zip", "codes", "app", "city", "DISTANCE(home, 0, 180)"]),
        st.sampled_from(["=", "!=", "<", ">=", "BETWEEN -1 AND"]),
        st.sampled_from(NUMERALS) | quoted,
    )
    return damaged(st.one_of(valid, tests, st.lists(pieces, max_size=12)), pieces | quoted)


RULES = _rules()


def outcome(function, *arguments):
    """The result, or else the message. No error but an InputError is caught, and its message must be fit to show."""
    try:
        return function(*arguments)
    except InputError as error:
        message = str(error)
    assert not any(map(_breaks_a_line, message)), ascii(message)
    assert 0 < len(message) < 1000
    return message


def _breaks_a_line(character):
    return character < " " or character in "\x7f\x85\u2028\u2029" or "\ud800" <= character <= "\udfff"
