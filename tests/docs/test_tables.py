"""The manual's tables say what the code does."""

import dataclasses
import json
import re
from typing import get_args

import pytest

import silvergrace
from silvergrace import InputError, limits
from silvergrace.kernels.runtime.backend import Backend
from silvergrace.request.parsing import DEFAULT_K, MODES, Request, parse_request
from silvergrace.rules import parser
from silvergrace.rules.interpreter import passes
from silvergrace.serving import limits as host
from tests.docs.pages import table, text


def first_column(page, header):
    return {name for names, *_ in table(page, header) for name in names}


def is_true(rule, user):
    return passes(parser.parse(rule), parse_request({"user": user}).user)


def test_requests_and_responses():
    page = "docs/requests.md"
    assert first_column(page, "Field | Default") == {field.name for field in dataclasses.fields(Request)} - {
        "fractions"
    }
    assert first_column(page, "Field | Meaning") == {field.name for field in dataclasses.fields(silvergrace.Response)}
    assert first_column(page, "`mode` | Candidates") == set(MODES)
    assert f"| `k` | {DEFAULT_K} |" in text(page)


def test_the_manifest(demo):
    assert first_column("docs/artifact.md", "Key") == silvergrace.load(demo / "model.pt").manifest.keys()


def test_the_back_ends():
    assert first_column("docs/architecture.md", "`backend`") == set(get_args(Backend))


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


def test_the_limits():
    rows = table("docs/requests.md", "Limit | At most")
    stated = [[int(one.replace(",", "")) for one in re.findall(r"\d[\d,]*", " ".join(row[1:]))] for row in rows]
    assert stated == [
        [limits.MAX_JSON_BYTES / 2**20, host.BODY_BYTES / 2**20],
        [host.REQUESTS_IN_CALL],
        [limits.MAX_K],
        [limits.MAX_IDS, host.HISTORY],
        [limits.MAX_IDS, host.EXCLUDE],
        [limits.MAX_FIELDS, host.FIELD_VALUES, host._FIELD_WEIGHTS["title"], host._FIELD_WEIGHTS["end"]],
        [limits.MAX_USER_VALUES, host.USER_VALUES],
        [limits.MAX_WIDTH],
        [limits.MAX_PROMPT],
        [limits.MAX_NAME],
        [limits.MAX_TEXT],
        [limits.MAX_ACCENTS],
        [limits.MAX_RULE, host.FILTER, host.FILTERS_IN_CALL],
        [limits.MAX_DEPTH],
        [limits.MAX_TESTS],
        [limits.MAX_CIRCLES],
        [limits.MAX_VALUES],
        [limits.MAX_TOKENS],
        [limits.MAX_FORMULA],
        [limits.MAX_STEPS],
    ]
    assert len(rows) == sum(name.startswith("MAX_") for name in vars(limits)) + 2  # one twice, and one of the host's
