"""The manual's tables say what the code does."""

import dataclasses
import json
import re
from typing import get_args

import pytest

import silvergrace
from silvergrace import InputError, limits
from silvergrace.kernels.backend import Backend
from silvergrace.limits import MAX_K
from silvergrace.request import DEFAULT_K, MODES, Request, parse_request
from silvergrace.rules import parser
from silvergrace.rules.interpreter import passes
from tests.docs.pages import table, text


def first_column(page, header):
    return {name for names, *_ in table(page, header) for name in names}


def is_true(rule, user):
    return passes(parser.parse(rule), parse_request({"user": user}).user)


def test_requests_and_responses():
    page = "docs/requests.md"
    assert first_column(page, "Field | Default") == {field.name for field in dataclasses.fields(Request)}
    assert first_column(page, "Field | Meaning") == {field.name for field in dataclasses.fields(silvergrace.Response)}
    assert first_column(page, "`mode` | Candidates") == set(MODES)
    assert re.search(rf"\| `k` \| {DEFAULT_K} \| .* 1 to {MAX_K:,}\.", text(page))


def test_the_manifest(demo):
    assert first_column("docs/artifact.md", "Key") == silvergrace.load(demo / "model.pt").manifest.keys()


def test_the_back_ends():
    assert first_column("docs/contributing.md", "`backend`") == set(get_args(Backend))


@pytest.mark.parametrize(("rules", "equal", "unequal"), table("docs/rules.md", "Rule | Equals"))
def test_which_values_are_equal(rules, equal, unequal):
    (rule,) = rules
    verdicts = [is_true(rule, {rule.split()[0]: json.loads(value)}) for value in equal + unequal]
    assert verdicts == [True] * len(equal) + [False] * len(unequal)


@pytest.mark.parametrize("row", table("docs/rules.md", "`audience`"))
def test_lists_and_missing_attributes(row):
    (value,), *verdicts = row
    user = {"audience": json.loads(value)}
    for test, verdict in zip(["= 'buyers'", "!= 'buyers'", "IS NULL"], verdicts, strict=True):
        found = is_true(f"audience {test}", user), is_true(f"NOT audience {test}", user)
        assert found == (verdict == "true", verdict == "false")


@pytest.mark.parametrize(
    ("refused", "mended"), [row for row in table("docs/rules.md", "Refused") if type(row[0]) is list]
)
def test_what_is_refused(refused, mended):
    for rule in refused:
        with pytest.raises(InputError, match=r"character \d+"):
            parser.parse(rule)
    for rule in mended if type(mended) is list else []:
        parser.parse(rule)


def test_the_limits_of_a_rule():
    stated = [int(limit.replace(",", "")) for _, limit in table("docs/rules.md", "Limit in one rule")]
    assert stated == [limits.MAX_DEPTH, limits.MAX_TESTS, limits.MAX_VALUES]
