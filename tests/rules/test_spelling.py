"""Versions that are written as numbers, where no type is declared."""

import itertools

import pytest
import torch

from silvergrace import InputError
from silvergrace.rules.interpreter import passes
from silvergrace.rules.parser import parse
from silvergrace.rules.schema import parse_filter, parse_targeting
from tests.fuzzing import outcome


@pytest.mark.parametrize(
    "rule",
    [
        "app_version >= 4.10",
        "app_version >= 4.12",
        "appVersion < '4.20'",
        "4.10 = os",
        "`Min SDK` BETWEEN 3.9 AND 4.100",
        "a = 1 OR version_name NOT IN (4.9, 4.10)",
        "app_version < 4.9",
        "NOT app_version > 4.9",
    ],
)
def test_a_version_that_would_be_read_as_another_number_is_refused(scripted, rule):
    with pytest.raises(InputError, match=r'4\.\d+; declare .* = "version"') as caught:
        parse(rule)
    with pytest.raises(torch.jit.Error) as scripted_error:
        scripted(rule)
    assert str(caught.value) in str(scripted_error.value)
    (name,) = {test.attribute for test in parse(rule, stored=True).tests} - {"a"}
    assert parse(rule, {name: "number"}) == parse(rule, stored=True)


def test_no_order_that_is_accepted_passes_a_version_that_it_should_not():
    bounds, accepted = ["4", "4.0", "4.1", "4.9", "4.10", "4.12", "5", "5.2"], set()
    rules = [f"app {sign} {bound}" for sign in ("<", "<=", ">", ">=") for bound in bounds]
    rules += [f"app BETWEEN {low} AND {high}" for low, high in itertools.combinations(bounds, 2)]
    for text in [*rules, *(f"NOT {rule}" for rule in rules)]:
        if not isinstance(outcome(parse_targeting, text, {}), str):
            accepted.add(text)
            for version in [*bounds, "3.99", "4.2", "4.11", "4.95", "4.100", "4.10.1", "5.10"]:
                user = {"app": [version]}
                assert passes(parse(text), user) <= passes(parse(text, {"app": "version"}), user), (text, version)
    assert accepted >= {"app >= 4.9", "NOT app < 4.1", "app < 5", "app <= 4.0", "app BETWEEN 4.9 AND 5"}


@pytest.mark.parametrize("rule", ["client >= 4.10", "webview IN (4.9, 4.10)", "v < '4.20'", "min_chrome = 4.100"])
def test_targeting_is_refused_under_any_name_that_is_no_amount(rule):
    with pytest.raises(InputError, match=r'the number 4\.\d, so write that if it is meant; declare .* = "version"'):
        parse_targeting(rule, {})
    assert parse_targeting(rule, {rule.split()[0]: "number"}) == parse_targeting(rule, {}, stored=True)
    assert parse_filter(rule, {}) == parse(rule, stored=True)


@pytest.mark.parametrize(
    "rule",
    [
        *(
            f"{name} < 19.90"
            for name in ["price", "cost_per_conversion", "bid_ios", "price_v2", "cartTotal_value", "lat"]
        ),
        *["churn > 0.70", "north < 48.8560", "client < 4.12", "client >= 4.0", "client = '4.10'"],
        "app_version >= 4.0 AND app_version < 4.05 OR app_version = '4.10' OR app_version = 4.9",
    ],
)
def test_what_loses_nothing_is_accepted(rule):
    assert parse_targeting(rule, {}) == parse(rule, stored=True)
