"""Holds a written file to a plain rule interpreter and to the eager module, before it replaces anything."""

import math
import random
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.layers.retriever import Retriever
from silvergrace.limits import MAX_NAME
from silvergrace.request.checks import is_seconds
from silvergrace.rules.canonical import canonicalize, has_accent_run
from silvergrace.rules.interpreter import passes
from silvergrace.rules.lookalikes import curly_quote_in
from silvergrace.rules.parser import Rule, parse
from silvergrace.rules.values import fold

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

    def __init__(self, items: Items) -> None:
        self.items = items
        self.parse = cache(parse)

    def id(self, item: int) -> str:
        return self.items.ids[item].as_py()

    def rule(self, item: int) -> Rule:
        return self.parse("" if self.items.targeting is None else self.items.targeting[item].as_py() or "")

    def attribute(self, item: int, name: str) -> list[str] | None:
        column = self.items.attributes[name]
        codes = column.codes[column.offsets[item] : column.offsets[item + 1]]
        return [column.values[code].as_py() for code in codes.tolist()] if column.present[item] else None

    def eligible(self, item: int, probe: _Probe) -> bool:
        wanted = self.parse(probe.filter)
        held = {test.attribute: self.attribute(item, test.attribute) for test in wanted.tests}
        return (
            bool(self.items.start[item] <= probe.time < self.items.end[item])
            and passes(self.rule(item), probe.user)
            and passes(wanted, {name: values for name, values in held.items() if values is not None})
            and self.id(item) not in probe.exclude
        )


def verify(loaded: Any, eager: Retriever, items: Items, order: Tensor, seed: int) -> None:
    """Checks the file, `loaded` by `torch.jit.load`, on made-up requests. Row r holds the item `order[r]`."""
    draw, catalog = random.Random(seed), _Catalog(items)
    rows = torch.tensor(draw.sample(range(len(order)), min(len(order), SAMPLED_ITEMS)))
    sample = order[rows].tolist()
    if loaded.codec.ids.read(rows) != [catalog.id(item) for item in sample]:
        raise VerificationError("the file's ids are not the catalog's")
    modes = ["ann"] if eager.pipeline.generator is None else ["hybrid", "ann", "generative"]
    untrained = eager.codec.features is None
    for turn, probe in enumerate(_probes(catalog, sample, eager.codec.declared, draw)):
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


def _probes(catalog: _Catalog, sample: list[int], declared: dict[str, str], draw: random.Random) -> Iterator[_Probe]:
    booleans = {fold(name) for name, kind in declared.items() if kind == "boolean"}
    for turn in range(REQUESTS):
        item = draw.choice(sample)
        user: dict[str, list[str]] = {}
        for test in catalog.rule(draw.choice(sample)).tests + catalog.rule(item).tests:
            bounds = [
                canonicalize(bound) for bound in (test.low, test.high) if test.kind == "range" and math.isfinite(bound)
            ]
            anything = "true" if test.attribute in booleans else "1"
            user[test.attribute] = [] if test.negated else [draw.choice(test.values or bounds or [anything])]
        edges = [float(edge[item]) for edge in (catalog.items.start, catalog.items.end) if is_seconds(edge[item])]
        filter = ""
        if turn % 2 and catalog.items.attributes:
            name = draw.choice(list(catalog.items.attributes))
            values = catalog.attribute(item, name)
            wanted = f"= {_quote(values[0], chr(39))}" if values and _writable(values[0]) else "IS NULL"
            filter = f"{'NOT ' if turn % 4 == 1 else ''}{_quote(name, '`')} {wanted}" if _writable(name) else ""
        yield _Probe(user, draw.choice(edges or [1.8e9]), filter, [catalog.id(other) for other in sample[1 : turn + 1]])


def _writable(text: str) -> bool:
    """Whether a rule is sure to take the text as a name or a value."""
    return len(text) <= MAX_NAME and not has_accent_run(text) and not curly_quote_in("'" + text)


def _quote(text: str, mark: str) -> str:
    return mark + text.replace(mark, mark * 2) + mark
