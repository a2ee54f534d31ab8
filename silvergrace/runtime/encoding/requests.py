"""From a checked request to the integers that the Codec layer would give, packed."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from silvergrace.layers.codec.fields import check_fields
from silvergrace.layers.codec.plan import plan, wanted_cap
from silvergrace.layers.codec.user_keys import split_values
from silvergrace.request.parsing import DEFAULT_MODE, Request
from silvergrace.rules.schema import check_fractions, check_user
from silvergrace.runtime.encoding.filters import CatalogFilters, FilterPrograms
from silvergrace.runtime.encoding.keys import Keys, joined
from silvergrace.runtime.encoding.owners import excluded_owners, without_owners
from silvergrace.runtime.encoding.packed import PackedRequest, pack
from silvergrace.runtime.encoding.parts import Part
from silvergrace.runtime.encoding.prompts import PromptEncoding
from silvergrace.runtime.encoding.text_index import TextIndex
from silvergrace.runtime.encoding.users import FeatureIds, UserValues, user_keys

if TYPE_CHECKING:
    from silvergrace.layers.codec.requests import Codec

_generations = itertools.count(1)


@dataclasses.dataclass(eq=False)
class FreshEncoding(Part):
    """The vocabulary of a segment of upserted items."""

    first: int  # its first row
    ids: TextIndex
    users: UserValues
    filters: FilterPrograms
    sids: np.ndarray  # its items' codes, [n, L]


class RequestEncoding(Part):
    """Encodes requests for a catalog as it stands between two edits. Threads may share it."""

    def __init__(self, codec: "Codec") -> None:
        """The encoding of the published catalog."""
        self._model, self._max_history = codec.abilities(), codec.max_history
        self._marks, self._declared = codec.marks, codec.declared
        self.estimates = codec.estimates
        self.ids = TextIndex(codec.ids)
        self._former_ids = [] if codec.former_ids is None else [(TextIndex(codec.former_ids), codec.ids.size())]
        self._users = UserValues(codec.constraints)
        self._features = None if codec.features is None else FeatureIds(codec.features)
        former = 0 if codec.former_ids is None else codec.former_ids.size()
        self._prompts = None if codec.prompt is None else PromptEncoding(codec.prompt, former)
        # A user's tokenizer is TorchScript, so no other process can use an encoding that has one.
        self.needs_torch = any(
            one is not None and one.scripted is not None for one in (codec.own_encoder, codec.own_ranker)
        )
        self._tokenize = codec.tokens if self.needs_torch else None
        self._cover(FilterPrograms(codec.constraints.compiler), ())

    def over(self, filters: FilterPrograms, fresh: Sequence[FreshEncoding]) -> "RequestEncoding":
        """The next generation: for a published segment that has these filters now, and for these fresh ones."""
        encoding = copy.copy(self)
        encoding._cover(filters, fresh)
        return encoding

    def history_rows(self, ids: Keys, gaps: bool = True) -> np.ndarray:
        """The newest row of each id (int32), which a deleted or former item has too. With `gaps`, others get -1."""
        rows, later = np.empty(ids.size, np.int32), self._later_ids
        count = self.ids.fill(rows, ids, 0, gaps or bool(later))
        for table, first in later if count < ids.size else later[len(self._former_ids) :]:  # no former id is published
            count = table.fill(rows, ids, first, gaps or table is not later[-1][0])
        return rows if gaps else rows[:count]

    def id_tables(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Of each segment, its first row and its ids' `packed` and `offsets`."""
        return [(0, *self.ids.strings()), *((one.first, *one.ids.strings()) for one in self.fresh)]

    def checked(self, request: Request) -> Request:
        """The request with its user's values split and checked as the model's config says, for `encode`."""
        if self._marks:
            request = dataclasses.replace(request, user=split_values(request.user, self._marks))
        if self._declared:
            check_user(request.user, self._declared)
            if request.fractions:
                check_fractions(request.fractions, self._declared)
        return request

    def encode(self, request: Request, lenient: bool = False) -> PackedRequest:
        """Raises InputError for what the model cannot answer. With `lenient`, a column that it lacks is null."""
        user, vector, given = request.user, request.vector, request.prompt_ids
        facts = None if vector is None else (True, len(vector), float(np.abs(vector).max()))
        mode = request.mode or DEFAULT_MODE
        decode, search, rank = plan(self._model, request.k, mode, facts, request.rank, given is not None)
        cap = self._cap(request, lenient) if request.cap else (0, 0)
        if self._prompts is not None and given is not None:
            self._prompts.template.check(given)
        history = self.history_rows(joined(request.history), gaps=False)
        exclude, keys = joined(request.exclude), user_keys(user)
        tokens = [] if self._tokenize is None else self._tokenize(request.history, user)
        if self._prompts is not None and decode:
            tokens += self._prompts.encode(history, given, [(one.first, one.sids) for one in self.fresh])
        programs, segments = self._filters.programs(request.filter, lenient), self._filters.segments
        estimates, wide, listed = False, False, None
        if request.fields:
            estimates = check_fields(request.fields, segments[-1].names, self.estimates, rank, lenient)
        if request.candidates is not None:
            wide, listed = True, joined(request.candidates)
        if request.exclude_campaigns or request.exclude_advertisers:
            owners = excluded_owners(request, None if lenient else segments[-1].names)
            wide, programs = True, [without_owners(*pair, owners) for pair in zip(programs, segments)]
        packed = pack(
            *(request.k, decode, search, rank, *cap, estimates, listed is not None, vector),
            history[max(len(history) - self._max_history, 0) :],
            None if self._features is None else self._features.find(user),
            tokens,
            self.ids.known(exclude),
            None if listed is None else self.ids.known(listed),
            *self._users.constrain(user, keys, request.time),
            programs[0],
        )
        packed.generation, packed.wide, packed.fields = self.generation, wide, request.fields
        for segment, program in zip(self.fresh, programs[1:]):
            values = segment.users.constrain(user, keys, request.time)
            lists = segment.ids.known(exclude), None if listed is None else segment.ids.known(listed)
            unused = 1, False, False, False, 0, 0, False, listed is not None, None, None, None, None
            part = pack(*unused, *lists, *values, program)
            part.wide, packed.fresh = wide, (*packed.fresh, part)
        return packed

    def _cover(self, filters: FilterPrograms, fresh: Sequence[FreshEncoding]) -> None:
        self.generation, self.filters, self.fresh = next(_generations), filters, fresh
        self._later_ids = [*self._former_ids, *((segment.ids, segment.first) for segment in fresh)]
        self._filters = CatalogFilters([filters, *(segment.filters for segment in fresh)])

    def _cap(self, request: Request, lenient: bool) -> tuple[int, int]:
        most, name = wanted_cap(request.cap, request.k)
        column = self._filters.cap_column(name, lenient)
        return (0, 0) if column is None else (most, column)
