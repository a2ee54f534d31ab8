"""From a checked request to the integers that the Codec layer would give."""

from typing import NamedTuple, cast

import numpy as np
import torch

from silvergrace.layers.codec.requests import Codec, Encoded
from silvergrace.request.parsing import DEFAULT_MODE, Request
from silvergrace.runtime.encoding.filters import FilterPrograms
from silvergrace.runtime.encoding.prompts import FreshSids, PromptEncoding
from silvergrace.runtime.encoding.text_index import Keys, TextIndex, joined
from silvergrace.runtime.encoding.users import UserEncoding


class SharedEncoding(NamedTuple):
    """The part of a request's encoding that an index of upserted items can share."""

    history: np.ndarray  # rows
    exclude: Keys
    features: list[int]
    user: Keys


class RequestEncoding:
    """Encodes requests for one model. It reads the codec's buffers once, and threads may share it."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.ids = TextIndex(codec.ids)
        self._former_ids = None if codec.former_ids is None else TextIndex(codec.former_ids)
        self._first_former = codec.ids.size()
        self._users = UserEncoding(codec.constraints.values, codec.features)
        former = 0 if codec.former_ids is None else codec.former_ids.size()
        self._prompts = None if codec.prompt is None else PromptEncoding(codec.prompt, former)
        self.filters = FilterPrograms(codec.constraints.compiler)

    def history_rows(self, ids: Keys) -> np.ndarray:
        """Each id's row (int32), which may be a former item's, or -1."""
        rows = self.ids.find(ids)
        if self._former_ids is not None and rows.min(initial=0) < 0:
            self._former_ids.find_over(rows, ids, self._first_former)
        return rows

    def read(self, request: Request, history: np.ndarray) -> SharedEncoding:
        return SharedEncoding(history, joined(request.exclude), *self._users.read(request.user))

    def encode(
        self, request: Request, lenient: bool = False, shared: SharedEncoding | None = None, fresh: FreshSids = ()
    ) -> Encoded:
        """The request's integers. Long lists are int32 arrays, which `Staging` copies without an object for each.

        With `lenient`, a column that the catalog lacks is null in every item.
        """
        vector = None if request.vector is None else torch.from_numpy(request.vector)
        codec, cap = self._codec, request.cap
        if lenient and cap and codec.wanted_cap(cap, request.k)[1] not in self.filters.names:
            cap = None
        plan = codec.plan(request.k, request.mode or DEFAULT_MODE, vector, request.rank, cap)
        codec.check_prompt(request.prompt_ids)
        history, exclude, features, keys = shared or self.read(request, self._known(request.history))
        tokens = codec.tokens(request.history, request.user)
        if self._prompts is not None and plan[1]:
            tokens += self._prompts.encode(history, request.prompt_ids, fresh)
        return Encoded(
            *plan,
            cast("list[int]", history[max(len(history) - codec.max_history, 0) :]),
            features,
            tokens,
            cast("list[int]", self.ids.known(exclude)),
            *self._users.constrain(request.user, keys, request.time),
            cast("list[int]", self.filters.program(request.filter, lenient)),
        )

    def _known(self, history: list[str]) -> np.ndarray:
        if self._former_ids is None:
            return self.ids.known(history)
        rows = self.history_rows(joined(history))
        return rows[rows >= 0]
