"""Which clauses of a targeting rule or a filter failed, and on what values, once the kernels have refused an item."""

import math
from collections.abc import Mapping
from typing import Any

from silvergrace.explain.item import IndexedItem
from silvergrace.explain.wording import LONGEST_TEXT, MOST_LISTED, Explanation, cut, listed, value
from silvergrace.rules.clauses import Attributes, Clause, read_clauses
from silvergrace.rules.comparisons import Test
from silvergrace.rules.points import read_point
from silvergrace.rules.values import number
from silvergrace.rules.versions import version_key

_VERDICTS = {False: "false", None: "unknown"}


def targeting_failure(item: IndexedItem, user: Attributes) -> Explanation:
    rule = read_clauses(item.segment.read_rule(item.position), item.segment.constraints.kinds)
    verdict, (why, clauses) = _VERDICTS[rule.verdict(user)], _failures(rule, user, "user")
    lead = "No branch of the item's targeting is true" if rule.kind == "or" else f"The item's targeting is {verdict}"
    detail = f"{lead} for this user: {why}."
    if verdict == "unknown":
        detail += " A rule that cannot be decided does not serve."
    return {"reason": f"targeting_{verdict}", "detail": detail, "clauses": clauses}


def filter_failure(attributes: dict[str, list[str] | None], text: str, kinds: dict[str, str]) -> Explanation:
    rule = read_clauses(text, kinds)
    read = {name: attributes.get(name) for name in {test.attribute for test in rule.tests()}}
    why, clauses = _failures(rule, {name: keys for name, keys in read.items() if keys is not None}, "item")
    lead = "passes no branch of" if rule.kind == "or" else "does not pass"
    return {"reason": "filtered", "detail": f"The item {lead} the request's filter: {why}.", "clauses": clauses}


def _failures(rule: Clause, attributes: Attributes, owner: str) -> tuple[str, list[dict[str, Any]]]:
    """The clauses that failed, in words and as facts."""
    assert rule.verdict(attributes) is not True, "the index and the rule interpreter disagree"
    failed = list({clause.text: clause for clause in rule.failures(attributes)}.values())
    words, facts = [], []
    for clause in failed[:MOST_LISTED]:
        text, verdict = _quoted(clause), _VERDICTS[clause.verdict(attributes)]
        ordered = _names(clause)
        states = [_state(name, attributes, owner, test, verdict == "unknown") for name, test in ordered.items()]
        words.append(f"{text} is {verdict}" + (f", as {listed(states)}" if states else ""))
        values = {
            cut(name): list(map(cut, attributes[name][:MOST_LISTED])) if name in attributes else None
            for name in list(ordered)[:MOST_LISTED]
        }
        facts.append({"clause": text, "verdict": verdict, "values": values})
    if len(failed) > MOST_LISTED:
        words.append(f"and {len(failed) - MOST_LISTED:,} more")
    return "; ".join(words), facts


def _names(clause: Clause) -> Mapping[str, Test]:
    """The attributes that a clause reads, and the first test of each that needs a kind of value, or else any."""
    tests = clause.tests()
    needy = {test.attribute: test for test in reversed(tests) if test.kind not in ("in", "present")}
    return {test.attribute: test for test in tests} | needy


def _quoted(clause: Clause) -> str:
    if len(clause.text) <= LONGEST_TEXT:
        return clause.text
    count = sum(len(test.values) for test in clause.tests())
    if count <= MOST_LISTED:
        return cut(clause.text)
    whole, comma, _ = clause.text[:LONGEST_TEXT].rpartition(",")  # half a postcode would read as another
    return f"{whole + ', ...' if comma else cut(clause.text)} [{count:,} values]"


def _state(name: str, attributes: Attributes, owner: str, test: Test, is_unknown: bool) -> str:
    keys = attributes.get(name)
    if keys is None:
        return f"the {owner} has no {cut(name)}"
    words = value(keys[0]) if len(keys) == 1 else f"[{listed(list(map(value, keys)), last=', ')}]" if keys else "empty"
    if is_unknown and test.kind == "range" and any(math.isnan(number(key)) for key in keys):
        words += " (not a number)" if len(keys) == 1 else " (not all numbers)"
    elif is_unknown and test.kind == "versions" and not all(map(version_key, keys)):
        words += " (not a version)" if len(keys) == 1 else " (not all versions)"
    elif test.kind == "circle" and not read_point(list(keys)):
        words += " (not a latitude and a longitude)"
    return f"the {owner}'s {cut(name)} is {words}"
