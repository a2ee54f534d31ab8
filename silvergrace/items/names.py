"""What the name of a column means."""

import re
from collections.abc import Callable, Container

from silvergrace.rules.spelling import lower_ascii

_IDS = {f"{owner}id": f"{owner}_id" for owner in ("item", "user", "campaign", "advertiser")}
RESERVED = ("item_id", "text", "title", "embedding", "sid", "targeting", "start", "end")  # the rest are attributes
OWNERS = ("campaign_id", "advertiser_id")  # pauses name these, so they are read as ids
_RULE_NAMES = {"target", "targets", "targetrule", "targetrules"}
_SYNONYMS = {
    "start": {"starts", "starting", "begin", "begins", "from"},
    "end": {"ends", "ending", "stop", "until", "to", "expires", "expiry", "expiration"},
}
_TIME_WORDS = "(date|time|datetime|timestamp|ts|dt|at|on|utc)"
LIKE_A_TIME = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T, ].*)?|(19|20)\d{6}(\d{4}|\d{6})?|\d{10}(\d{3})*(\.\d+)?|\d(\.\d+)?e\+(9|1\d)"
    r"|(.{0,16}[^A-Za-z])?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]{0,6}[-/., ]+\d\d?.*"
)


def column_name(header: str) -> str:
    name = lower_ascii(header.strip())
    return _IDS.get(re.sub(r"[ _-]", "", name), name)


def meant_as(name: str, columns: Container[str], holds_times: Callable[[], bool]) -> str | None:
    """`targeting`, `start` or `end`, if the ordinary column `name` was probably meant as that."""
    words = re.findall(r"[a-z]+", name)
    letters = "".join(words)
    # Two slips are allowed only after the right first letter, which spares "marketing".
    if _slips(letters, "targeting") <= (2 if letters.startswith("t") else 1):
        return "targeting"
    if "targeting" not in columns and (letters in _RULE_NAMES or re.search("targett?ing", letters)):
        return "targeting"
    for bound, synonyms in _SYNONYMS.items():
        if bound in columns:
            continue
        if sorted(letters) == sorted(bound) and _slips(letters, bound) <= 1:
            return bound
        if re.fullmatch(f"(flight)?{bound}s?{_TIME_WORDS}+|flight{bound}", letters):
            return bound
        # "stars" and "high_end" are ordinary names, so for the rest the cells decide.
        stems = {*words, re.sub(f"{_TIME_WORDS}+$", "", letters)}
        if "id" not in words and any(stem in synonyms or _slips(stem, bound) <= 1 for stem in stems):
            if holds_times():
                return bound
    return None


def _slips(typed: str, word: str) -> int:
    """The fewest letters to add, drop, change or swap with a neighbour, to turn one into the other."""
    before: list[int] = []
    above = list(range(len(word) + 1))
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, wanted in enumerate(word, 1):
            cost = min(above[j] + 1, row[-1] + 1, above[j - 1] + (letter != wanted))
            if i > 1 and j > 1 and letter == word[j - 2] and typed[i - 2] == wanted:
                cost = min(cost, before[j - 2] + 1)
            row.append(cost)
        before, above = above, row
    return above[-1]
