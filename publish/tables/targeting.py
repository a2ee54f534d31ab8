"""Compiles the `targeting` column, lists all its faults, and warns of rules that may not mean what they seem to."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.columns import Items
from silvergrace.catalog.reader.cells import TEXT, flags
from silvergrace.catalog.reader.letter_case import case_variants, warn_of_variants
from silvergrace.catalog.reader.problems import Problems
from silvergrace.config import Config
from silvergrace.errors import InputError
from silvergrace.indexing.eligibility import Rules, compile_rules
from silvergrace.indexing.strings import join_keys, strings_of
from silvergrace.layers.codec.strings import ValueTable
from silvergrace.layers.codec.user_keys import key_prefixes
from silvergrace.machine.parallel import in_processes
from silvergrace.publish.tables.columns import Users
from silvergrace.rules.characters import code_name
from silvergrace.rules.schema import parse_targeting
from silvergrace.text.messages import shown

_CHUNK = 50_000  # rules, which take about as long to parse as a process takes to start
log = logging.getLogger("silvergrace")

# Odd spaces, dashes, curly quotes and invisible marks, but not the joiners that some scripts are written with.
_MARK = "(?P<mark>[\u00a0\u00ad\u2000-\u200b\u200e-\u2015\u2018-\u201f\u2028-\u202f\u2060\u2212\ufeff])"


def compile_targeting(items: Items, config: Config) -> Rules:
    """Compiles the rules. The compiler stops at the first fault, so on failure they are all parsed again."""
    try:
        rules = compile_rules(items, config)
    except InputError:
        problems = Problems()
        header = items.locate(0, "targeting").rpartition(", field ")[2]
        note_bad_rules(problems, partial(_place, items), header, items.targeting, config)
        problems.raise_any(items.name)
        raise
    _warn_of_case(items.name, rules.values)
    _warn_of_lookalikes(items)
    return rules


def note_bad_rules(
    problems: Problems, place: Callable[[int], str], header: str, rules: pa.Array, config: Config
) -> None:
    encoded = rules.dictionary_encode()
    texts = encoded.dictionary
    starts = range(0, len(texts), _CHUNK)
    chunks = (texts[start : start + _CHUNK].to_pylist() for start in starts)
    checked = zip(starts, in_processes(partial(_check, config.user_attributes), chunks, len(starts)))
    messages = {start + index: message for start, found in checked for index, message in found.items()}
    codes = encoded.indices.fill_null(-1).to_numpy()
    rows = np.flatnonzero(np.isin(codes, list(messages)))
    problems.note_messages(place, header, zip(rows, map(messages.__getitem__, codes[rows])))


def _place(items: Items, row: int) -> str:
    return items.locate(row, "targeting").rpartition(", field ")[0]


def _check(declared: Mapping[str, str], texts: list[str]) -> dict[int, str]:
    messages = {}
    for index, text in enumerate(texts):
        try:
            parse_targeting(text, declared)
        except InputError as error:
            messages[index] = str(error)
    return messages


def _warn_of_lookalikes(items: Items) -> None:
    """Warns of what a word processor leaves within quotes, where the parser must take it for text."""
    if items.targeting is None:
        return
    rows = np.flatnonzero(~pc.string_is_ascii(items.targeting).fill_null(True).to_numpy(zero_copy_only=False))
    found = pc.extract_regex(items.targeting.take(rows), _MARK)
    rows = rows[found.is_valid().to_numpy(zero_copy_only=False)]
    if len(rows):
        log.warning(
            "%s: this rule holds %s, a curly quote, dash or space that matches only itself. If a plain one is meant, "
            "retype it. Rows with such marks: %s.",
            *(items.locate(int(rows[0]), "targeting"), code_name(ord(found.drop_null()[0]["mark"].as_py()))),
            f"{len(rows):,}",
        )


def _warn_of_case(name: str, values: ValueTable) -> None:
    keys = _keys(values)
    warn_of_variants(
        f"{name}: values in the targeting rules", case_variants(keys), lambda index: _test(keys[index].as_py())
    )


def warn_of_case_between(values: ValueTable, users: Users) -> None:
    """Warns of values that the rules name, and that the users hold only in another case."""
    named = _keys(values)
    exact = {name: one for name, one in users.attributes.items() if name not in users.kinds}
    parts = [join_keys(pa.scalar(key_prefixes(name).value, TEXT), one.values) for name, one in exact.items()]
    of_users = pa.concat_arrays([named[:0], *parts])
    named = named.filter(pc.invert(pc.is_in(named, of_users)))
    others = pc.index_in(pc.utf8_lower(named), pc.utf8_lower(of_users))
    found = np.flatnonzero(flags(others.is_valid()))
    pairs = np.column_stack([found, len(named) + others.drop_null().to_numpy()])
    keys = pa.concat_arrays([named, of_users])

    def describe(index: int) -> str:
        return f"{_test(keys[index].as_py())} ({'a rule' if index < len(named) else 'a user'})"

    warn_of_variants(f"{users.name}: its values and those in the targeting rules", pairs, describe)


def _keys(values: ValueTable) -> pa.Array:
    """What the rules name, each an attribute's prefix and a value, without their decomposed spellings."""
    return strings_of(values.table)[: values.table.size() - len(values.aliases)]


def _test(key: str) -> str:
    attribute, _, value = key.partition(key_prefixes("").value)
    return f"{attribute} = {shown(value)}"
