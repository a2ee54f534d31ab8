"""Holds a written file to a plain rule interpreter and to the eager module, before it replaces anything."""

import math
import random
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.errors import InputError
from silvergrace.layers.retriever import Retriever
from silvergrace.limits import EARTH_UNITS, MAX_NAME
from silvergrace.request.checks import is_seconds
from silvergrace.rules.canonical import canonicalize, has_accent_run
from silvergrace.rules.interpreter import passes
from silvergrace.rules.kinds import folded_kinds
from silvergrace.rules.lexer import tokenize
from silvergrace.rules.lookalikes import curly_quote_in
from silvergrace.rules.parser import parse
from silvergrace.rules.points import read_point
from silvergrace.rules.schema import parse_filter
from silvergrace.rules.values import number
from silvergrace.rules.versions import version_key

REQUESTS = 8
SAMPLED_ITEMS = 256
K = 20


class VerificationError(RuntimeError):
    """The file would give wrong answers. That is a fault of silvergrace or of the machine, not of the input."""


class _Probe(NamedTuple):
    """A request made up to be near the edge of one item's eligibility."""

    user: dict[str, list[str]]
    time: float
    filter: str
    exclude: list[str]


class _Catalog:
    """The items as the interpreter sees them, by their index in the table."""

    def __init__(self, items: Items, of_users: dict[str, str], of_items: dict[str, str]) -> None:
        self.items, self.user_types, self.item_types = items, of_users, of_items
        self.parse_rule, self.parse_filter = (
            cache(partial(parse, kinds=of_users)),
            cache(partial(parse, kinds=of_items)),
        )

    def id(self, item: int) -> str:
        return self.items.ids[item].as_py()

    def rule_text(self, item: int) -> str:
        return "" if self.items.targeting is None else self.items.targeting[item].as_py() or ""

    def attribute(self, item: int, name: str) -> list[str] | None:
        column = self.items.attributes[name]
        codes = column.codes[column.offsets[item] : column.offsets[item + 1]]
        return [column.values[code].as_py() for code in codes.tolist()] if column.present[item] else None

    def eligible(self, item: int, probe: _Probe) -> bool:
        wanted = self.parse_filter(probe.filter)
        held = {test.attribute: self.attribute(item, test.attribute) for test in wanted.tests}
        return (
            bool(self.items.start[item] <= probe.time < self.items.end[item])
            and passes(self.parse_rule(self.rule_text(item)), probe.user)
            and passes(wanted, {name: values for name, values in held.items() if values is not None})
            and self.id(item) not in probe.exclude
        )


def verify(loaded: Any, eager: Retriever, items: Items, order: Tensor, seed: int) -> None:
    """Checks the file, `loaded` by `torch.jit.load`, on made-up requests. Row r holds the item `order[r]`."""
    draw, catalog = (
        random.Random(seed),
        _Catalog(items, folded_kinds(eager.codec.declared), eager.codec.constraints.compiler.kinds),
    )
    rows = torch.tensor(draw.sample(range(len(order)), min(len(order), SAMPLED_ITEMS)))
    sample = order[rows].tolist()
    if loaded.codec.ids.read(rows) != [catalog.id(item) for item in sample]:
        raise VerificationError("the file's ids are not the catalog's")
    modes = ["ann"] if eager.pipeline.generator is None else ["hybrid", "ann", "generative"]
    untrained = eager.codec.features is None
    for turn, probe in enumerate(_probes(catalog, sample, draw)):
        mode = modes[turn % len(modes)] if eager.codec.searchable else "generative"
        history = [catalog.id(item) for item in sample[:turn]]
        given = (mode == "ann" or untrained) and eager.codec.own_encoder is None and eager.codec.searchable
        vector = torch.tensor([draw.gauss() for _ in range(eager.codec.width)]) if given else None
        arguments = history, probe.user, K, mode, probe.time, probe.filter, probe.exclude, vector, True
        encoded = eager.codec(*arguments)  # first, as it gives the clearer error if a user's own tokenizer fails
        request = loaded.codec(*arguments)

        expected = [catalog.eligible(item, probe) for item in sample]
        for flags in _eligible_rows(loaded, request):
            if flags[rows].tolist() != expected:
                raise VerificationError(f"the file and the rule interpreter disagree on who is eligible for {probe}")
        answer, other = loaded.answer(request), eager.answer(encoded)
        if not all(catalog.eligible(int(order[row]), probe) for row in eager.codec.ids.find(answer.ids)):
            raise VerificationError(f"the file returned an ineligible item for {probe}")
        most = min(K, int(flags.sum()))
        least = min(most, _guaranteed_results(eager)) if mode == "generative" else most
        if not least <= len(set(answer.ids)) == len(answer.ids) <= most:
            raise VerificationError(f"the file returned {len(answer.ids)} of {int(flags.sum())} eligible items")
        if answer.scores.shape != other.scores.shape or not torch.allclose(answer.scores, other.scores, 0.01, 0.01):
            raise VerificationError(f"the file and the eager module give different {mode} scores for {probe}")


def _guaranteed_results(module: Retriever) -> int:
    """How many results the decoder finds wherever that many items are eligible."""
    generator = module.pipeline.generator
    return 0 if generator is None or generator.matcher is not None else min(generator.widths)


def _eligible_rows(loaded: Any, request: Any) -> Iterator[Tensor]:
    """The eligible rows, as bool [N], by each of the file's eligibility indexes."""
    pipeline, batch = loaded.pipeline, loaded.tensors(request)
    constraints = batch.values, batch.number_slots, batch.numbers, batch.filter
    facts = pipeline.targeting(constraints)

    def bits(bitmap: Tensor, positions: Tensor) -> Tensor:
        return (bitmap[0, positions >> 5] >> (positions & 31) & 1).bool()

    rows = torch.arange(loaded.codec.ids.size(), device=facts.device)
    yield bits(pipeline.eligibility(facts, constraints, batch.exclude), rows)
    if pipeline.generator is not None:
        yield bits(
            pipeline.generator.eligible(facts, constraints, batch.exclude).words, pipeline.generator.trie.positions
        )


def _user_for(text: str, catalog: _Catalog, draw: random.Random) -> dict[str, list[str]]:
    """A user whose values are those that a rule names, or lie at its bounds."""
    user: dict[str, list[str]] = {}
    words = [token.strip("'\" ") for token in tokenize(text)] if "version" in catalog.user_types.values() else []
    for test in catalog.parse_rule(text).tests:
        if test.kind == "circle":
            user[test.attribute] = _near_border(test.circle, draw)
            continue
        bounds = [canonicalize(one) for one in (test.low, test.high) if test.kind == "range" and math.isfinite(one)]
        named = list(filter(version_key, words)) if test.form == "version" else list(map(canonicalize, test.values))
        anything = "true" if catalog.user_types.get(test.attribute) == "boolean" else "1"
        user[test.attribute] = [] if test.negated else [draw.choice(named or bounds or [anything])]
    return user


def _near_border(circle: list[int], draw: random.Random) -> list[str]:
    """A point a little inside or outside a circle, towards the equator."""
    x, y, z, radius = circle
    shift = math.copysign(2 * math.asin(radius / (2 * EARTH_UNITS)), z) * draw.choice([0.99, 1.01])
    north, east = math.degrees(math.atan2(z, math.hypot(x, y)) - shift), math.degrees(math.atan2(y, x))
    return [canonicalize(north), canonicalize(east)]


def _filter_for(name: str, values: list[str] | None, kind: str) -> str:
    """A test of a column that an item with these values passes."""
    column = _quote(name, "`")
    if kind in ("", "text", "number") and values and read_point(values):
        return f"DISTANCE({column}, {number(values[0]):.6f}, {number(values[1]):.6f}) <= 50"
    if not values or not _writable(values[0]):
        return f"{column} IS NULL"
    test = f"{column} {'>=' if kind == 'version' else '='} {_quote(values[0], chr(39))}"
    try:
        parse_filter(test, {name: kind} if kind else {})
    except InputError:  # a folded edit may be older than its column's type
        return f"{column} IS NOT NULL"
    return test


def _probes(catalog: _Catalog, sample: list[int], draw: random.Random) -> Iterator[_Probe]:
    for turn in range(REQUESTS):
        item = draw.choice(sample)
        user = _user_for(catalog.rule_text(draw.choice(sample)), catalog, draw)
        user |= _user_for(catalog.rule_text(item), catalog, draw)
        edges = [float(edge[item]) for edge in (catalog.items.start, catalog.items.end) if is_seconds(edge[item])]
        filter = ""
        if turn % 2 and catalog.items.attributes:
            name = draw.choice(list(catalog.items.attributes))
            test = _filter_for(name, catalog.attribute(item, name), catalog.item_types.get(name, ""))
            filter = f"{'NOT ' if turn % 4 == 1 else ''}{test}" if _writable(name) else ""
        yield _Probe(user, draw.choice(edges or [1.8e9]), filter, [catalog.id(other) for other in sample[1 : turn + 1]])


def _writable(text: str) -> bool:
    """Whether a rule is sure to take the text as a name or a value."""
    return len(text) <= MAX_NAME and not has_accent_run(text) and not curly_quote_in("'" + text)


def _quote(text: str, mark: str) -> str:
    return mark + text.replace(mark, mark * 2) + mark
