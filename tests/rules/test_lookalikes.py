"""A rule that has been through a word processor means what it did, or is refused."""

import random
import sys
import unicodedata

import pyarrow as pa
import pytest

from silvergrace import InputError
from silvergrace.config import Config
from silvergrace.publish.tables import read_items
from silvergrace.publish.tables.targeting import compile_targeting
from silvergrace.rules.lookalikes import lookalike
from silvergrace.rules.parser import parse
from tests.random_rules import random_rule


@pytest.mark.parametrize("straight", "'\"")
def test_whichever_quotes_are_curled_the_rule_is_refused(straight):
    rng, pools = random.Random(0), {"country": ["US", "New York"], "tier": ["a", "b"]}
    opening, closing = "\u2018\u2019" if straight == "'" else "\u201c\u201d"
    for _ in range(300):
        text = random_rule(rng, 2, pools).text.replace("'", straight).replace('"', straight)
        first, *pieces = text.split(straight)
        quotes = [rng.choice([straight, closing if at % 2 else opening]) for at in range(len(pieces))]
        if set(quotes) - {straight}:
            with pytest.raises(InputError, match="curly quote"):
                parse(first + "".join(map(str.__add__, quotes, pieces)))


@pytest.mark.parametrize(
    "text",
    [
        "Kids\u2019 and Men\u2019s",
        "Rock \u2018n\u2019 roll",
        "\u201cYes\u201d, \u201cno\u201d",
        "18\u201324\u00a0\u2265",
    ],
)
def test_within_quotes_they_are_text(scripted, text):
    assert parse(f"a = '{text}'").tests[0].values == scripted(f"a = '{text}'").tests[0].values == [text]


def test_publishing_warns_of_them_within_quotes_and_refuses_them_outside(caplog):
    def compile_all(*rules):
        compile_targeting(read_items(pa.table({"item_id": range(len(rules)), "targeting": rules})), Config())

    compile_all("city = 'K\u00f6ln'", None)
    assert not caplog.messages
    compile_all(None, "city = 'K\u00f6ln'", "city != 'New\u00a0York'", "band = '18\u201324'")
    (warning,) = caplog.messages
    assert "row 4, field targeting: this rule holds U+00A0" in warning
    assert warning.endswith("Rows with such marks: 2.")
    with pytest.raises(InputError, match=r"(?s)row 3.*curly quote"):
        compile_all("a = 1", "country NOT IN ('US\u2019, \u2018CA')")


def test_the_other_quotes_keep_a_text_that_reads_as_two():
    assert parse('a = "b\u2019, \u2018c"').tests[0].values == ["b\u2019, \u2018c"]


def test_no_space_dash_or_quote_of_unicode_is_part_of_a_name():
    kinds = {"Zs", "Zl", "Zp", "Cc", "Pi", "Pf", "Pd"}
    odd = [one for one in map(chr, range(0x7F, sys.maxunicode // 8)) if unicodedata.category(one) in kinds]
    hyphens_of_scripts = "\u058a\u05be\u1400\u1806\u3030\u30a0\U00010ead"
    assert {one for one in odd if not lookalike(one)} <= set(hyphens_of_scripts)


@pytest.mark.parametrize(
    "name", ["n\u00ba", "\u0433\u043e\u0440\u043e\u0434", "\u0936\u0939\u0930\u094b\u0902", "\u30e6\u30fc\u30b6\u30fc"]
)
def test_names_may_be_in_any_script(scripted, name):
    assert parse(f"{name} = 1").tests[0].attribute == scripted(f"{name} = 1").tests[0].attribute == name
