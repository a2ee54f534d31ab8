"""Where each retriever lost an eligible item, from the trace of a batch of one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvergrace.explain.item import IndexedItem
from silvergrace.explain.wording import against, counted, finite
from silvergrace.indexing.sid_tokens import spelled
from silvergrace.kernels.decode.beams import Beams, root_beams
from silvergrace.kernels.quant.int8 import boosts_at, dot_reference
from silvergrace.layers.generative.generator import Generator
from silvergrace.layers.trace import Trace


class Miss(NamedTuple):
    """Why one retriever did not make an item a candidate."""

    words: str
    facts: dict[str, Any]


def place_of(rows: Tensor, row: int) -> int | None:
    """Where `row` is in the first of `rows` [B, any], or None."""
    return _first(rows[0] == row)


def search_miss(item: IndexedItem, trace: Trace) -> Miss:
    for search in trace.searches:
        if (place := place_of(search.indices, item.row)) is not None:
            budget = counted(int(trace.budgets.whole[0]), "candidate")
            words = f"the ANN search found it at rank {place + 1:,}, but the budget of {budget} was spent on others"
            return Miss(words, {"cause": "budget", "rank": place + 1})
    main, query, wanted = trace.searches[0], trace.steering, int(trace.budgets.searched[0])
    row, cutoff = main.indices.new_full([1, 1], item.row), float(main.scores[0, wanted - 1])
    further = any(search.indices[0, 0] >= 0 for search in trace.searches[1:])
    others = ", and no search for the user's earlier interests found it" if further else ""
    pipeline = item.snapshot.module.pipeline
    if (lists := item.segment.lists) is None:
        kind, score = "score", float(item.snapshot.executor.pipeline.cache.centred(row)[0, 0] @ query[0])
        score += 0 if trace.boosts is None else float(boosts_at(trace.boosts, row))
    else:
        codes = pipeline.cache.quantize(query)
        kind, score = "Int8 score", float(dot_reference(pipeline.cache.int8(), row, codes, trace.boosts))
        if score > cutoff:  # so the search would have kept it
            nearness, home = lists.nearness(query, codes, trace.boosts)[0], int((lists.starts <= item.row).sum()) - 1
            rank = 1 + int((nearness > nearness[home]).sum() + (nearness[:home] == nearness[home]).sum())
            words = f"the ANN search did not probe its list, which ranks {rank:,} of {len(nearness):,} for this query"
            return Miss(words + others, {"cause": "list", "rank": rank})
    if (offset := pipeline.cache.offset(query)) is not None:
        score, cutoff = score + float(offset), cutoff + float(offset)
    kind += "" if trace.boosts is None else " with its boost"
    words = f"the ANN search keeps {counted(wanted, 'candidate')}, and its {kind} is {against(score, cutoff)}"
    return Miss(words + others, {"cause": "score", "score": finite(score), "cutoff": finite(cutoff)})


def decoder_miss(item: IndexedItem, trace: Trace) -> Miss:
    generator = item.snapshot.module.pipeline.generator
    assert generator is not None
    assert trace.decoded is not None
    if not (budget := int(trace.budgets.decoded[0])):  # so there may be no beams
        return Miss("the decoder has no share of the budget", {"cause": "budget", "rank": None})
    levels = trace.levels
    sid, siblings = _sid(item, len(generator.trie.positions), trace.decoded.indices[0].cpu().numpy())
    prompt, beam = item.snapshot.module.codec.prompt, 0
    named = sid if prompt is None else spelled(prompt.lexicon, sid)
    for level, (beams, code) in enumerate(zip(levels, sid)):
        alive = beams.scores[0] > -torch.inf
        if (child := _first(alive & (beams.parents[0] == beam) & (beams.codes[0] == code))) is None:
            score, cutoff = _prefix_score(generator, trace, levels, level, beam, code), float(beams.scores[0, -1])
            if trace.planes is not None:
                lifts = _lifts(item, trace, level)
                score += float(lifts[beam, code])
                cutoff += float(lifts[beams.parents[0, -1], beams.codes[0, -1]])
            words = (
                f"the decoder's beam of {len(alive):,} lost its Semantic ID {named} at level {level + 1} of "
                f"{len(sid)}, where its prefix scored {against(score, cutoff)}"
            )
            return Miss(words, {"cause": "beam", "level": level + 1, "score": finite(score), "cutoff": finite(cutoff)})
        beam = child
    words = f"the decoder reached its Semantic ID {named} at rank {beam + 1:,}, but "
    if siblings >= generator.items_per_sid:
        words += f"that ID's share of {counted(siblings, 'candidate')} went to items that match the user better"
        return Miss(words, {"cause": "share", "rank": beam + 1})
    words += f"its budget of {counted(budget, 'candidate')} was spent before the item's turn"
    return Miss(words, {"cause": "budget", "rank": beam + 1})


def _lifts(item: IndexedItem, trace: Trace, level: int) -> Tensor:
    """What boosts added to the score of each child, by beam and code, in the step at that level."""
    generator = item.snapshot.executor.pipeline.generator
    assert generator is not None
    assert trace.planes is not None
    before = trace.levels[level - 1] if level else root_beams(1, trace.steering.device)
    return generator.trie.child_lifts(before, trace.planes, item.snapshot.module.codes()[level])[0]


def _first(flags: Tensor) -> int | None:
    return next(iter(flags.nonzero()[:1, 0].tolist()), None)


def _sid(item: IndexedItem, published: int, decoded: np.ndarray) -> tuple[list[int], int]:
    """The item's SID, and how many of the `decoded` rows have it too.

    Those before the row `published` count apart from the rest, as each trie gives a SID its own share.
    """
    others = decoded[(decoded >= 0) & ((decoded < published) == (item.row < published))]
    sid, *sids = item.snapshot.read(np.append(item.row, others), lambda segment, at: segment.read_sids(at))
    return sid, sids.count(sid)


def _prefix_score(generator: Generator, trace: Trace, levels: list[Beams], level: int, beam: int, code: int) -> float:
    """The score of a prefix that the beam dropped. No step keeps that, so the decoder goes down the beams again."""
    decoder, slots = generator.decoder, sum(beams.scores.size(1) for beams in levels[:-1])
    state = decoder.prefill(trace.prompt, slots)
    for beams in [root_beams(1, trace.user.lengths.device), *levels[:level]]:
        logits, state = decoder.step(state, beams.parents, beams.codes)
    before = float(levels[level - 1].scores[0, beam]) if level else 0.0
    return before + float(logits[0, beam].float().log_softmax(0)[code])
