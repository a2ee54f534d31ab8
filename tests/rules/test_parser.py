import math
import random
import re
import struct
import unicodedata

import pytest
import torch

from silvergrace import InputError
from silvergrace.rules.canonical import canonicalize
from silvergrace.rules.parser import Rule, parse
from tests.random_rules import random_rule
from tests.rule_cases import CASES, REFUSED


def assert_same(scripted, text):
    """Both parsers give one rule or one message. Returns whether it was a rule."""
    try:
        expected = parse(text)
    except InputError as error:
        with pytest.raises(torch.jit.Error, match=re.escape(str(error))):
            scripted(text)
        return False
    assert scripted(text) == expected, text
    return True


def test_not_is_pushed_down_to_the_tests():
    rule = parse("NOT (Age < 18 OR zone NOT IN ('b', 'a', 'b') AND TRUE) OR tier IS NULL")
    assert rule.postfix == ["test", "test", "false", "or", "and", "test", "or"]
    assert [test[:6] for test in rule.tests] == [
        ("range", "age", True, [], -math.inf, math.nextafter(18, 0)),
        ("in", "zone", False, ["b", "a"], 0.0, 0.0),
        ("present", "tier", True, [], 0.0, 0.0),
    ]


@pytest.mark.parametrize("text", ["", " \n"])
def test_blank_is_true(scripted, text):
    assert parse(text) == scripted(text) == Rule([], ["true"])


def test_a_literal_gets_the_key_of_its_value(scripted):
    rng = random.Random(0)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(300)] + [rng.uniform(-9, 9) for _ in range(99)]
    # From 2^53 to 2^64 a float is written as the integer that it is, not with repr's shortest digits.
    values = [value for value in floats if 1e-300 < abs(value) < 2**53 or 2**64 < abs(value) < 1e300]
    values += [0, -0.0, 7.0, 1e3, 1e23, -(2**63), 2**64 - 1, True]
    for value in values:
        assert (
            parse(f"x = {value}").tests[0].values == scripted(f"x = {value}").tests[0].values == [canonicalize(value)]
        )


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=lambda text: text[:30])
def test_refused(scripted, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(text)
    assert not assert_same(scripted, text)


def test_messages_count_characters_and_clip_long_tokens(scripted):
    text = "\u00e9\u00e9 = '\u6771' AND  b = " + "\u6771" * 500
    with pytest.raises(InputError) as caught:
        parse(text)
    assert str(caught.value) == "character 19 of the rule: text needs quotes: write '" + "\u6771" * 40 + "...'"
    assert not assert_same(scripted, text)


def test_rules_at_the_limits_are_whole(scripted):
    deep = "NOT (a = 1 OR b = 1 AND " * 32 + "c = 1" + ")" * 32
    wide = " OR ".join(f"a = {value}" for value in range(1000))
    long = f"a IN ({', '.join(map(str, range(100_000)))})"
    assert len(parse(deep).tests) == 65
    assert len(parse(wide).tests) == 1000
    assert parse(long).tests[0].values == [str(value) for value in range(100_000)]
    assert all(assert_same(scripted, text) for text in (deep, wide, long))


def test_the_limit_on_values_is_for_the_whole_rule():
    half = ", ".join(map(str, range(50_000)))
    for text in (f"a IN ({half}) OR b IN ({half}, 1)", f"a IN ({half}, {half}, {half})"):
        with pytest.raises(InputError, match="more than 100000 values"):
            parse(text)


def test_scripted_equals_eager(scripted):
    rng = random.Random(1)
    for text in [case[0] for case in CASES] + [random_rule(rng).text for _ in range(300)]:
        assert assert_same(scripted, unicodedata.normalize("NFC", text))


def test_scripted_keeps_accents_as_written(scripted):
    assert scripted("a = 'o\u0308'").tests[0].values == ["o\u0308"]
    assert parse("a = 'o\u0308'").tests[0].values == ["\u00f6"]
