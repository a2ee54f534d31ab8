"""The types `version` and `caseless`, in Python and in TorchScript."""

import itertools
import random
import sys
import unicodedata

import pytest
import torch

from silvergrace import InputError
from silvergrace.rules.interpreter import passes
from silvergrace.rules.kinds import normal_form
from silvergrace.rules.parser import parse
from silvergrace.rules.schema import check_user, parse_targeting
from silvergrace.rules.versions import version_key
from tests.scripting import reloaded

KINDS = {"app": "version", "city": "caseless"}
ASCENDING = [
    ["0", "0.0", "v0"],
    ["0.0.1"],
    ["4", "4.0.0", "04"],
    ["4.1"],
    ["4.9"],
    ["4.10-7"],
    ["4.10-alpha", "4.10.0-ALPHA+1"],
    ["4.10-alpha.1"],
    ["4.10-alphabet"],
    ["4.10-beta9"],
    ["4.10-beta10", "4.10-beta.10"],
    ["4.10", "4.10.0", "V4.10", "4.010", "4.10+build.77"],
    ["4.10" + ".0" * 100 + ".1"],
    ["4.10.1"],
    [f"4.{2**64}"],
    [f"4.{2**64 + 1}"],
    ["4." + "9" * 200],
    ["10"],
]


class Normalizer(torch.nn.Module):
    def forward(self, keys: list[str], kind: str) -> list[str]:
        return [normal_form(key, kind) for key in keys]


@pytest.fixture(scope="module")
def scripted_forms():
    return reloaded(Normalizer())


def test_versions_sort_by_their_numbers(scripted_forms):
    keys = [{version_key(one) for one in equal} for equal in ASCENDING]
    assert all(len(equal) == 1 for equal in keys)
    assert all("" < min(one) < min(other) for one, other in itertools.pairwise(keys))
    every = list(itertools.chain(*ASCENDING))
    assert scripted_forms(every, "version") == list(map(version_key, every))


@pytest.mark.parametrize(
    "text", ["", "v", "4.", ".4", "4..1", "-4", "4.x", "4.10-", "4.10+", "4 1", "\u0664", "1" * 257]
)
def test_what_is_no_version_is_refused(text):
    with pytest.raises(InputError, match="app is declared a version"):
        check_user({"app": ["4", text]}, KINDS)
    with pytest.raises(InputError, match="is not a version"):
        parse(f"app >= '{text}'", KINDS)


def test_a_declared_version_is_read_as_it_is_spelt_with_or_without_quotes():
    for rule in ["app >= 4.10", "'4.10' <= app", "app IN (4.10, 5)", "app BETWEEN 4.9.1 AND 4.10.0", "NOT app < 4.10"]:
        verdicts = [passes(parse(rule, KINDS), {"app": [version]}) for version in ("4.1", "4.9", "4.10")]
        assert verdicts == [False, False, True], rule


@pytest.mark.parametrize(
    ("rule", "declared", "message"),
    [
        ("app_version >= '4.10.2'", {}, 'declare the attribute a "version"'),
        ("app_version >= 4.10.2", {}, 'declare the attribute a "version"'),
        ("app BETWEEN 4.10 AND 4.9", KINDS, "the bounds are reversed"),
        ("app_version BETWEEN 4.9 AND 4.10", {}, 'declare app_version = "version"'),
        ("app = -4", KINDS, "not a version"),
        ("city > 3", KINDS, "city is declared caseless, which has no order"),
        ("DISTANCE(app, 1, 2) < 3", KINDS, "declare it a number"),
    ],
)
def test_what_does_not_fit_its_type_is_refused(rule, declared, message):
    with pytest.raises(InputError, match=message):
        parse_targeting(rule, declared)


def test_torchscript_ignores_case_as_unicode_does(scripted_forms):
    every = [chr(code) for code in range(32, sys.maxunicode // 8) if not 0xD800 <= code <= 0xDFFF]
    cased = [one for one in every if one.casefold() != one or one.upper() != one]
    marks = [one for one in every if unicodedata.combining(one)]
    rng = random.Random(0)
    others = rng.sample([one for one in every if unicodedata.normalize("NFD", one) != one], 200)
    texts = ["".join(cased[at : at + 50]) for at in range(0, len(cased), 50)] + ["\U0002f800", "\u1f80\u0323", "a\nB"]
    texts += ["".join([one, rng.choice(cased), *rng.sample(marks, 3)]) for one in others]
    expected = [unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold()) for text in texts]
    assert [normal_form(text, "caseless") for text in texts] == expected
    assert scripted_forms(texts, "caseless") == expected
