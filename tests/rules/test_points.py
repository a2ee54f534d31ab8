import pytest

from silvergrace import InputError
from silvergrace.limits import MAX_CIRCLES, MAX_TESTS
from silvergrace.rules.clauses import read_clauses
from silvergrace.rules.parser import parse


def circles(count):
    return " OR ".join(f"DISTANCE(home, {at % 90}, {at // 90}) <= 1" for at in range(count))


@pytest.mark.parametrize(
    ("rule", "home", "verdict"),
    [
        ("DISTANCE(home, 48.8566, 2.3522) <= 343.6", ["51.5074", "-0.1278"], True),
        ("DISTANCE(home, 48.8566, 2.3522) <= 343.5", ["51.5074", "-0.1278"], False),
        ("0 >= distance(home, 5, 5)", ["5", "5"], True),
        ("DISTANCE(home, 5, 5) < 0", ["5", "5"], False),
        ("DISTANCE(home, 5, 5) >= 0", ["5", "5"], True),
        ("DISTANCE(home, 0, 180) > 0", ["0", "-180"], False),
        ("DISTANCE(home, 90, 10) <= 0", ["90", "-75"], True),
        ("DISTANCE(home, 10, 10) < 1e9", ["-10", "-170"], True),
        *[("NOT DISTANCE(home, 5, 5) < 1", home, None) for home in ([], ["5"], ["5", "x"], ["95", "5"], ["5"] * 3)],
        ("distance < 5 AND distance IN (1, 2)", ["5", "5"], None),
    ],
)
def test_verdicts(rule, home, verdict):
    assert read_clauses(rule).verdict({"home": home}) is verdict


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("DISTANCE(home, 139.7, 35.7) <= 5", "character 16 of the rule: 139.7 is not a latitude"),
        ("DISTANCE(home, 0, 181) <= 5", "181 is not a longitude"),
        ("DISTANCE(home, 0, 0) <= -5", "-5 is not a distance"),
        ("DISTANCE(home, 0, 0) = 5", "compared by <, <=, > or >="),
        ("DISTANCE(home, 0, 0)", "not by the end of the rule"),
        ("DISTANCE(home, 0) <= 5", r"expected a comma but found \)"),
        ("DISTANCE(home, 0, 0, 0) <= 5", r"expected \) but found ,"),
        ("DISTANCE(home, 0, 0) <= 5km", "5km is not a number"),
        ("5 > DISTANCE(", "expected an attribute's name"),
    ],
)
def test_what_is_refused(rule, message):
    with pytest.raises(InputError, match=message):
        parse(rule)


def test_circles_have_a_limit_of_their_own():
    most = circles(MAX_CIRCLES) + " OR a = 1" * MAX_TESTS
    assert len(parse(most).tests) == MAX_CIRCLES + MAX_TESTS
    with pytest.raises(InputError, match=f"more than {MAX_CIRCLES} circles"):
        parse(circles(MAX_CIRCLES + 1))
