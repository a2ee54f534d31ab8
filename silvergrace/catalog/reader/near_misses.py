"""Columns that were probably meant as `targeting`, `start` or `end`.

Taking one for an ordinary attribute would serve its ads to everyone, or for ever, with no sign that anything is wrong.
"""

import re
import time
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from silvergrace.catalog.column_names import column_name
from silvergrace.catalog.reader.cells import TEXT, matches, trimmed, without_nan
from silvergrace.catalog.reader.problems import Problems
from silvergrace.catalog.reader.table import Column
from silvergrace.catalog.reader.times import read_times

_SAMPLE_ROWS = 1000
_DAY, _NEAR = 86_400, 3 * 365 * 86_400  # seconds
_NO_FLIGHT_NAME = re.compile(r"creat|updat|modif|insert|ingest|export|(^|[^a-z])(id|added|loaded)($|[^a-z])")
_RULE_NAMES = {"target", "targets", "targetrule", "targetrules"}
_SYNONYMS = {
    "start": {"starts", "starting", "started", "begin", "begins", "from", "beginn", "debut", "inicio", "inizio"},
    "end": {"ends", "ending", "ended", "finish", "stop", "until", "to", "expires", "expiry", "expiration"}
    | {"expire", "expired", "deadline", "cutoff", "sunset", "through", "thru", "till", "ablauf", "bis", "fin", "fim"},
}
_TIME_WORDS = "(date|datum|time|datetime|timestamp|ts|dt|at|on|utc)"
_LIKE_A_TIME = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T, ].*)?|(19|20)\d{6}(\d{4}|\d{6})?|\d{10}(\d{3})*(\.\d+)?|\d(\.\d+)?e\+(9|1\d)"
    r"|(.{0,16}[^A-Za-z])?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]{0,6}[-/., ]+\d\d?.*"
)
_QUOTES = "'\"\u2018\u201c"
# A rule's first test. `id=5` is left out, as links are written so.
_LIKE_A_RULE = (
    r"(?i:[(\s]*(not[(\s]+)?[\w.`]+("
    rf"\s*([=!<>]=?|<>)\s*[{_QUOTES}].*"
    r"|(\s+=|\s*([=!]=|[<>]=?|<>))\s*(-?[\d.]+|true|false)[)\s]*((and|or)\b.*)?"
    rf"|\s+(not\s+)?(in\s*[(\[]\s*[-\d{_QUOTES}].*|between\s+-?[\d.]+\s+and\s.*)"
    r"|\s+is\s+(not\s+)?null\b.*)|[(\s]*(not[(\s]+)?distance\s*\(.*\)\s*[<>].*)"
)
_COUNT = r"\d{10,}(\.\d+)?|.*e\+.*"
_NO_TIME = r"\d\d?\.\d\d?\.\d|[03-9]\d{9,}(\.\d+)?"  # a version, and a barcode or a telephone number


def note_near_misses(ordinary: Mapping[str, Column], filled: Mapping[str, Column], configured: Container[str]) -> None:
    """Refuses near misses, but not the `configured` names. `filled` has the reserved columns that hold values."""
    for name, column in ordinary.items():
        sample = _sample(column)
        meant = _meant_as(name, column, sample, filled)
        if meant is None:
            if not column.sheet.is_upsert and name not in configured:
                _note_times_to_come(name, column, sample, [bound for bound in ("start", "end") if bound not in filled])
            continue
        harm = "to everyone" if meant == "targeting" else "outside their flights"
        if name in configured and name != column_name(column.header) and meant not in filled:
            column.sheet.problems.add(
                f"{column.sheet.name}, header, field {column.header}: the config's key columns.items.{name} looks like "
                f'a misspelt {meant}, which would serve ads {harm}. Write {meant} = "{column.header}", or give an '
                "ordinary attribute another name."
            )
        if column.sheet.is_upsert:
            rows = np.flatnonzero(~column.empty_cells() | column.is_empty())
            problem = f"this looks like a misspelt {meant}, and ignoring it would serve ads {harm}. Rename it."
            column.sheet.problems.note(column.sheet.place, column.header, meant, rows, problem)
        elif name not in configured:
            column.sheet.problems.add(
                f"{column.sheet.name}, header, field {column.header}: this looks like a misspelt {meant}, and ignoring "
                f"it would serve ads {harm}. Rename it, or say what it is under [columns.items] in the config: "
                f'{meant} = "{column.header}", or "{name}" = "{column.header}" for an ordinary attribute.'
            )


def _note_times_to_come(name: str, column: Column, sample: pa.Array, missing: list[str]) -> None:
    """Refuses times that may be a flight's bounds. The cells decide, as no list has every language's word.

    Times that have all passed are left alone: as starts they would limit nothing, and as ends leave nothing to serve.
    """
    if not missing or _NO_FLIGHT_NAME.search(name) or not _mostly(sample, _LIKE_A_TIME) or _mostly(sample, _NO_TIME):
        return
    unchecked = replace(column, sheet=replace(column.sheet, problems=Problems()))
    ahead = np.concatenate([*read_times([unchecked], "dmy"), *read_times([unchecked], "mdy")]) - time.time()
    ahead = ahead[~np.isnan(ahead)]
    are_codes = _mostly(sample, _COUNT) and 2 * (abs(ahead) < _NEAR).sum() <= len(ahead)
    if (ahead > _DAY).any() and not are_codes:
        mappings = " or ".join(f'{bound} = "{column.header}"' for bound in missing)
        column.sheet.problems.add(
            f"{column.sheet.name}, header, field {column.header}: this holds times that are yet to come, and the "
            f"catalog has no {' or '.join(missing)}, so ignoring it could serve ads outside their flights. Say what it "
            f'is under [columns.items] in the config: {mappings}, or "{name}" = "{column.header}" for an ordinary '
            "attribute."
        )


def _sample(column: Column) -> pa.Array:
    """A column's first values, as text. There are none unless it could hold rules or times."""
    sample = next(filter(len, (without_nan(cells).drop_null() for cells in column.chunks())), None)
    if sample is None or not (sample.type == TEXT or _is_count_or_time(sample.type)):
        return pa.array([], TEXT)
    return trimmed(sample[:_SAMPLE_ROWS].cast(TEXT))


def _mostly(sample: pa.Array, pattern: str) -> bool:
    return 2 * matches(sample, pattern).true_count > len(sample)


def _is_count_or_time(kind: pa.DataType) -> bool:
    return str(kind).startswith(("int", "uint", "float", "double", "decimal", "date", "timestamp"))


def _meant_as(name: str, column: Column, sample: pa.Array, filled: Mapping[str, Column]) -> str | None:
    """`targeting`, `start` or `end`, if the ordinary column `name` was probably meant as that."""

    def fills_gap(meant: str) -> bool:
        """Whether its cells look like that column's, in a row where that one is empty."""
        if not _mostly(sample, _LIKE_A_RULE if meant == "targeting" else _LIKE_A_TIME):
            return False
        return meant not in filled or bool((filled[meant].empty_cells() & ~column.empty_cells()).any())

    words = re.findall(r"[a-z]+", name)
    letters = "".join(words)
    # Two typos are allowed only after the right first letter, which spares "marketing".
    if _edit_distance(letters, "targeting") <= (2 if letters.startswith("t") else 1):
        return "targeting"
    if "targeting" not in filled and (letters in _RULE_NAMES or re.search("targett?ing", letters)):
        return "targeting"
    if fills_gap("targeting"):
        return "targeting"
    for bound, synonyms in _SYNONYMS.items():
        swapped = sorted(letters) == sorted(bound) and _edit_distance(letters, bound) <= 1
        sure = swapped or re.fullmatch(f"(flight)?{bound}s?{_TIME_WORDS}+|flight{bound}", letters)
        # "stars" and "high_end" are ordinary names, so for the rest the cells decide.
        stems = {*words, re.sub(f"{_TIME_WORDS}+$", "", letters)}
        near = "id" not in words and any(stem in synonyms or _edit_distance(stem, bound) <= 1 for stem in stems)
        if (sure and bound not in filled) or ((sure or near) and fills_gap(bound)):
            return bound
    return None


def _edit_distance(typed: str, word: str) -> int:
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
