"""Retrieval from end to end, as tensors. Shapes are static, and on the Triton back end nothing waits for the host."""

import torch
from torch import Tensor, nn

from silvergrace import limits
from silvergrace.kernels.decode.beams import Beams
from silvergrace.kernels.eligibility.admission import Admission
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.select.budgets import scale_counts
from silvergrace.kernels.select.cap import over_cap
from silvergrace.kernels.select.fusion import fuse_ranks
from silvergrace.kernels.select.merge import interleave, merge
from silvergrace.kernels.select.results import of_results, pick_results
from silvergrace.kernels.select.top_k import Top
from silvergrace.layers.ann.cache import Cached, EmbeddingCache
from silvergrace.layers.ann.ivf import InvertedLists
from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.codec.plan import cap_scale
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.eligibility.index import Candidates, Eligibility
from silvergrace.layers.eligibility.targeting import Constraints, Targeting
from silvergrace.layers.generative.beam_decoder import prompt_of
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.layers.generative.generator import Generator
from silvergrace.layers.ranking.boost import Boost
from silvergrace.layers.ranking.ranker import Ranker
from silvergrace.layers.ranking.tasks import TaskHeads
from silvergrace.layers.ranking.value import ValueModel
from silvergrace.layers.towers.custom import CustomPart, state_of
from silvergrace.layers.towers.encoder import Encoding, UserEncoder
from silvergrace.layers.trace import Budgets, Trace, User


def constraints_of(batch: Batch) -> Constraints:
    return Constraints(batch.values, batch.number_slots, batch.numbers, batch.filter)


def candidates_of(batch: Batch, named: bool) -> Candidates | None:
    """The batch's lists of candidates, if some request has `named` any."""
    return Candidates(batch.has_candidates, batch.candidates) if named else None


@dataclass_layer
class Pipeline(nn.Module):
    """Takes a batch of encoded requests through eligibility, retrieval and ranking.

    A catalog of vectors alone has no encoder, generator or ranker, unless the user brings their own.
    A request has a budget of `candidates_per_result * k` candidates, and at least `min_candidates`. In the hybrid mode
    the decoder may fill all but `ann_share` of it, and the search fills the rest, from `vectors` queries.
    """

    targeting: Targeting
    eligibility: Eligibility
    cache: EmbeddingCache
    lists: InvertedLists
    encoder: UserEncoder | None
    generator: Generator | None
    ranker: Ranker | None
    candidates_per_result: int
    min_candidates: int
    ann_share: float
    rescore: bool
    own_encoder: CustomPart | None = None
    own_ranker: CustomPart | None = None
    tasks: TaskHeads | None = None
    value: ValueModel | None = None
    vectors: int = 1
    boost: Boost | None = None
    prompt_column: int = -1  # where a pretrained decoder's prompt starts in a batch's tokens, or -1
    searchable: bool = True  # false where such a decoder came without vectors, and the cache holds zeros

    def forward(self, batch: Batch, stages: Stages) -> Found:
        """Each request's best items, [B, stages.k]."""
        if stages.k == 0:
            nothing = batch.k.new_empty([batch.k.size(0), 0])
            return Found(nothing, nothing, nothing)
        return self.results(self.trace(batch, stages), stages)

    def results(self, trace: Trace, stages: Stages) -> Found:
        """The trace's results, with their estimates if those are wanted."""
        found, estimates = trace.results, trace.estimates
        if estimates is None or not stages.estimates:
            return found
        chances = of_results(estimates[:, :, 1:], trace.candidates.rows, found.rows)
        return Found(found.rows, torch.cat([found.scores.unsqueeze(2), chances], 2), found.sources)

    def trace(self, batch: Batch, stages: Stages) -> Trace:
        constraints, only = constraints_of(batch), candidates_of(batch, stages.candidates)
        user = self._encode(batch, self.vectors == 1 and not (stages.decode and self.prompt_column < 0))
        budgets, facts = self.budgets(batch, stages), self.targeting(constraints)
        items, query = self.cache.int8(), user.encoding.query
        boosts, steering = self.steering(batch, query)
        queries = self.cache.quantize(steering)
        searches: list[Top] = []
        searched: Top | None = None
        if stages.search:
            admission = self.eligibility.admission(facts, constraints, batch.exclude, only)
            main = self.lists(items, steering, queries, admission, budgets.searched, budgets.most, boosts)
            searches, searched = [main], main
            if self.vectors > 1 and stages.rank:
                others = self._search_further(batch, user, admission, budgets, boosts)
                # `main` had the whole budget, so the count holds.
                searches, searched = [main] + others, interleave(main, others, budgets.searched)
        levels: list[Beams] = []
        decoded: Top | None = None
        prompt: Prompt | None = None
        planes: Tensor | None = None
        if self.generator is not None:
            if stages.decode:
                eligible = self.generator.eligible(facts, constraints, batch.exclude, only)
                given, steers = self._prompt(batch, user), boosts if self.steers_beam() else None
                prompt, planes = given, None if steers is None else steers.planes
                levels = self.generator.steps(given, eligible, constraints, budgets.decoded, planes, stages.beam)
                decoded = self.generator.expand(
                    levels[-1], eligible, items, queries, budgets.decoded, budgets.most, steers
                )
                if self.boost is not None:
                    if steers is not None:
                        trend = self.boost.trend_of(decoded.indices)
                        decoded = Top(torch.add(decoded.scores, trend, alpha=self.boost.beam_gain), decoded.indices)
        found = _candidates(decoded, searched, budgets.whole)
        scores, estimates = self._score(batch, stages, user, found)
        if decoded is not None and searched is not None and self.ranker is None:
            unranked = ((batch.decode > 0) & (batch.search > 0) & (batch.rank <= 0))[:, None]
            scores = torch.where(unranked, fuse_ranks(found.rows, [decoded.indices, searched.indices]), scores)
        scored = Found(found.rows, scores, found.sources)
        kept = scored.rows
        if stages.cap:
            groups = self.eligibility.groups(batch.cap_column, kept)
            kept = kept.masked_fill(over_cap(groups, scored.scores, batch.cap), -1)
        rescored = stages.rank or (self.rescore and stages.search)
        ordered = not (rescored or stages.cap or (stages.decode and (stages.search or boosts is not None)))
        rows, scores, sources = pick_results(kept, scored.scores, scored.sources, batch.k, stages.k, ordered)
        offset = self.cache.offset(query)
        if offset is not None:  # last, as a large one would round different scores to the same
            offset = offset.masked_fill((batch.rank > 0) | (batch.decode > 0), 0.0)[:, None]
            scores, scored = scores + offset, Found(scored.rows, scored.scores + offset, scored.sources)
        results = Found(rows, scores, sources)
        return Trace(
            user, budgets, searches, levels, decoded, scored, kept, results, boosts, steering, prompt, planes, estimates
        )

    def steers_beam(self) -> bool:
        """Whether boosts reach the decoder. A pretrained one has learned popularity itself, so no trend does."""
        trended = False
        if self.boost is not None:
            trended = self.boost.trend is not None
        return self.prompt_column < 0 or not trended

    def steering(self, batch: Batch, query: Tensor) -> tuple[Boosts | None, Tensor]:
        """The requests' boosts, and the queries to search with."""
        boosts: Boosts | None = None
        if self.boost is not None:
            boosts, query = self.boost(batch.rank), self.boost.search_query(query, batch.rank)
        return boosts, query

    def budgets(self, batch: Batch, stages: Stages) -> Budgets:
        most = min(max(stages.k * self.candidates_per_result, self.min_candidates), self.cache.size())
        whole = scale_counts(batch.k, self.candidates_per_result, min(self.min_candidates, most), most)
        if stages.cap:
            most = min(most * cap_scale(), self.cache.size())
            whole = torch.where(batch.cap > 0, (whole * cap_scale()).clamp(max=most), whole)
        if not stages.decode or not stages.search:  # the batch has one mode
            return Budgets(most, whole, whole, whole)
        searched = whole * batch.search
        return Budgets(most, whole, searched, (whole - (searched * self.ann_share).ceil().int()) * batch.decode)

    def beam_for(self, candidates: int, k: int, cap: bool) -> int:
        """The `Stages.beam` of a request that decodes so many `candidates`, and has no search to find the rest."""
        budget = max(k * self.candidates_per_result, self.min_candidates) * (cap_scale() if cap else 1)
        beam = 16
        while beam < min([candidates, budget, limits.MAX_K]):
            beam *= 2
        return beam

    def _history(self, batch: Batch) -> Tensor:
        """The history's vectors [B, T, D]. Only this and the next read its items, which a shard holds elsewhere."""
        return self.cache(batch.history)

    def _describe_history(self, batch: Batch, vectors: Tensor) -> Cached:
        return self.cache.describe(batch.history, vectors)

    def _encode(self, batch: Batch, last_only: bool = False) -> User:
        """The requests' encodings. Only our decoder and further interests read more states than the last."""
        if self.encoder is not None:
            history, lengths = self._history(batch), (batch.history >= 0).sum(1)
            encoded = self.encoder(history, lengths, batch.features.long(), last_only)
            query = torch.where(batch.has_vector[:, None] > 0, batch.vector, encoded.query)
            return User(history, lengths, Encoding(encoded.states, encoded.last, query))
        else:
            history, query = batch.vector[:, None, :], batch.vector
            if self.own_encoder is not None:
                history = self._history(batch)
                query = self.own_encoder.encode(batch, history)
            return User(history, batch.k, Encoding(query, query if self.ranker is None else state_of(query), query))

    def _prompt(self, batch: Batch, user: User) -> Prompt:
        if self.prompt_column < 0:
            return prompt_of(user.encoding, user.lengths)
        # As `PromptTemplate.encode` gives it. A request that has no prompt reads one token.
        tokens = batch.tokens[:, self.prompt_column :]
        ids = tokens.long().clamp(min=0)
        return Prompt(ids[:, 1:], (tokens[:, 1:] >= 0).sum(1).clamp(min=1), ids[:, :1])

    def _search_further(
        self, batch: Batch, user: User, admission: Admission, budgets: Budgets, boosts: Boosts | None
    ) -> list[Top]:
        """What each of the user's earlier interests finds."""
        count = self.vectors - 1
        # Only a ranker can compare the finds of different queries, and a request's own vector replaces them all.
        shares = (budgets.searched + count - 1) // count * ((batch.rank > 0) & (batch.has_vector <= 0))
        size = (budgets.most + count - 1) // count
        others: list[Top] = []
        if self.encoder is not None:
            for part in range(count, 0, -1):
                query = self.encoder.earlier_query(user.encoding.states, user.lengths, part, self.vectors)
                codes = self.cache.quantize(query)
                others.append(self.lists(self.cache.int8(), query, codes, admission, shares, size, boosts))
        return others

    def _score(self, batch: Batch, stages: Stages, user: User, found: Found) -> tuple[Tensor, Tensor | None]:
        """The ranker's scores or a formula's values where asked for, else the retriever's own; and any estimates."""
        scores = found.scores
        estimates: Tensor | None = None
        vectors = self.cache(found.rows) if stages.rank else None
        rescore = self.rescore and stages.search
        trend: Tensor | None = None
        if self.boost is not None:
            if rescore or stages.rank:
                trend = self.boost.trend_of(found.rows)
        if rescore:
            dense = self.cache.scores(found.rows, user.encoding.query, vectors)
            scores = torch.where(batch.decode[:, None] > 0, scores, dense if trend is None else dense + trend)
        if vectors is not None:
            ranked = self._rank(batch, user, found, vectors, trend)
            if self.tasks is not None:
                if stages.estimates or self.value is not None:
                    candidates = self.cache.describe(found.rows, vectors)
                    estimates = self.tasks(ranked, user.encoding.last, batch.features.long(), candidates)
            if self.value is not None:
                ranked = self.value(ranked[:, :, None] if estimates is None else estimates, found.rows)
            scores = torch.where(batch.rank[:, None] > 0, ranked, scores)
        return scores, estimates

    def _rank(self, batch: Batch, user: User, found: Found, vectors: Tensor, trend: Tensor | None) -> Tensor:
        """The `score` of a formula: the ranker's, or else the dot product."""
        scores, encoding = found.scores, user.encoding
        if self.own_ranker is not None:
            scores = self.own_ranker.rank(batch, self._history(batch), encoding.query, vectors, trend)
        elif self.ranker is not None:
            history = self._describe_history(batch, user.history)
            scores = self.ranker(encoding.last, encoding.query, history, self.cache.describe(found.rows, vectors))
            if trend is not None:
                scores = scores + trend
        elif self.value is not None and self.searchable:
            scores = (vectors @ encoding.query[:, :, None])[:, :, 0]
        return scores


def _candidates(decoded: Top | None, searched: Top | None, budgets: Tensor) -> Found:
    """Eligible rows [B, C], in the retriever's own order and with its scores."""
    if decoded is None:
        assert searched is not None, "a request must search where there is no decoder"
        return Found(searched.indices, searched.scores, torch.ones_like(searched.indices, dtype=torch.int8))
    if searched is None:
        return Found(decoded.indices, decoded.scores, torch.full_like(decoded.indices, 2, dtype=torch.int8))
    both, sources = merge(decoded, searched, budgets)
    return Found(both.indices, both.scores, sources)
