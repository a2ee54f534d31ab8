import pytest

from silvergrace import InputError
from silvergrace.rules.schema import check_user, parse_targeting

DECLARED = {"Country": "text", "age": "number", "premium": "boolean"}


def test_what_fits_is_accepted():
    parse_targeting("country IN ('US', 1) AND age > 3 AND age != '7' AND premium = TRUE OR age IS NULL", DECLARED)
    check_user({"country": ["1"], "age": ["-3.5"], "premium": [], "undeclared": ["x"]}, DECLARED)


def test_nothing_is_checked_when_nothing_is_declared():
    parse_targeting("anything = 'x'", {})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("contry = 'US'", "did you mean country"),
        ("zzz IS NULL", "one of age, country, premium"),
        ("age IN (1, 'old')", "age is declared a number, and 'old'"),
        ("premium = 1", "premium is declared a boolean"),
        ("country > 3", "country is declared text"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rule, message):
    with pytest.raises(InputError, match=message):
        parse_targeting(rule, DECLARED)


@pytest.mark.parametrize("user", [{"age": ["31", "old"]}, {"premium": ["yes"]}])
def test_a_user_that_does_not_fit_is_refused(user):
    with pytest.raises(InputError, match=f"{next(iter(user))} is declared"):
        check_user(user, DECLARED)
