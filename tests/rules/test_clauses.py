import random

from silvergrace.rules.clauses import read_clauses
from tests.random_rules import as_keys, random_rule, random_user, verdict


def test_verdicts_and_failures_agree_with_a_plain_evaluator():
    rng, seen = random.Random(0), set()
    for _ in range(500):
        rule, user = random_rule(rng), random_user(rng)
        clause, keys = read_clauses(rule.text), as_keys(user)
        seen.add(expected := verdict(rule, user))
        assert clause.verdict(keys) is expected, rule.text
        if not expected:
            failures = list(clause.failures(keys))
            assert all(one.text in rule.text for one in failures)
            verdicts = {read_clauses(one.text).verdict(keys) for one in failures}
            assert verdicts == {False} if expected is False else None in verdicts and True not in verdicts
    assert seen == {True, False, None}


def test_the_deepest_rule():
    clause = read_clauses(("a = 1 AND " + "NOT " * 31 + "(") * 32 + "FALSE" + ")" * 32)
    assert clause.verdict({"a": ["1"]}) is False
