"""Refuses a version that is written as a number, where no type is declared. All of this is scriptable.

Only its name tells `app_version >= 4.10` from `price >= 4.10`. Where the name says neither, targeting is refused too:
nothing is known of the users' values, and the refusal comes at a publish or an upsert. A filter is not, as it comes
with a request, and `note_lost_spelling` has looked at its column.
"""

import math
import re

from silvergrace.errors import InputError
from silvergrace.machine import torchscript
from silvergrace.rules.comparisons import Test
from silvergrace.rules.messages import locate, show
from silvergrace.rules.values import is_digits, number
from silvergrace.rules.versions import names_a_version

_FRACTION = re.compile(r"[0-9]\.[0-9]")
_WORDS = re.compile(r"[a-z]+")
_AMOUNT_WORDS = re.compile(
    "(?:age|aov|arpu|avg|bid|cp[acim]|ctr|cvr|days|dist|eur|fee|gbp|height|hours|kg|km|lat|lng|lon|long|ltv|mean"
    "|miles|minutes|months|pct|rate|ratio|roas|seconds|share|size|stars|sum|tax|total|usd|width|years)s?"
    "|.*(?:amount|average|balance|budget|cost|discount|distance|duration|income|itude|length|margin|percent|price"
    "|probability|propensity|rating|revenue|salary|score|speed|spend|spent|temperature|value|weight).*"
)


def may_lose_spelling(text: str) -> bool:
    """A quick test, which is false of a rule that has no number with a fraction."""
    if not torchscript.is_scripting():
        return "." in text and _FRACTION.search(text) is not None
    return True


def names_an_amount(name: str) -> bool:
    """Whether a folded name is one such as `price`, `cart_total` or `lat`. It is not scriptable."""
    return any(map(_AMOUNT_WORDS.fullmatch, _WORDS.findall(name))) and not names_a_version(name)


def check_spelling(text: str, tokens: list[str], start: int, end: int, test: Test, of_users: bool) -> None:
    """Checks the test that `tokens[start:end]` spell, of an attribute that has no declared type."""
    is_range = test.kind == "range"
    if not is_range and test.kind != "in":
        return
    for at in range(start, end):
        if tokens[at].find(".") < 0:
            continue
        written = tokens[at].strip("'\" ") if is_range else tokens[at]  # text is equal as it is spelt
        whole, _, fraction = written.partition(".")
        if not is_digits(whole) or not is_digits(fraction) or fraction.rstrip("0") == "":
            continue
        name, problem = test.attribute, ""
        lost, read_as = (
            fraction.endswith("0"),
            f"{show(written)} would be read as the number {show(written.rstrip('0'))}",
        )
        if names_a_version(name):
            if lost or (is_range and len(fraction) > 1 and not fraction.startswith("0")):
                problem = read_as
            elif is_range and len(fraction) == 1 and _is_upper_bound(test, number(written)):
                problem = f"as a number, the later version {show(whole)}.10 would not be above {show(written)}"
        elif of_users and lost and whole != "0" and len(fraction) <= 3:
            if not torchscript.is_scripting():
                problem = "" if names_an_amount(name) else f"{read_as}, so write that if it is meant"
        if problem != "":
            problem += (
                f'; declare {show(name)} = "version" in the config, or "number" if it is one, '
                "under [user_attributes] or for a filter [item_attributes]"
            )
            raise InputError(locate(text, tokens, at, problem, guess=False))


def _is_upper_bound(test: Test, bound: float) -> bool:
    """Whether the test passes what is below this one of its bounds. A strict bound has moved to the next float."""
    edge = test.low if test.negated else test.high
    return not math.isinf(edge) and abs(edge - bound) <= 1e-15 * bound
