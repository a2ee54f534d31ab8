"""From a checked request to the integers that the Codec layer would give."""

from typing import cast

import numpy as np
import torch

from silvergrace.encoding.filters import FilterPrograms
from silvergrace.encoding.text_index import TextIndex
from silvergrace.encoding.users import UserEncoding
from silvergrace.layers.codec import Codec, Encoded
from silvergrace.request import Request


class RequestEncoding:
    """It reads the codec's buffers once, when it is made. Threads may share it."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.ids = TextIndex(codec.ids)
        self._users = UserEncoding(codec.constraints.values, codec.features)
        self.filters = FilterPrograms(codec.constraints.compiler)

    def encode(self, request: Request, lenient: bool = False, history: np.ndarray | None = None) -> Encoded:
        """The long lists are int32 arrays, which `Staging` copies without making an object of each element.

        With `lenient`, a column that the catalog lacks is null in every item. `history` replaces the history's rows.
        """
        vector = None if request.vector is None else torch.from_numpy(request.vector)
        decode, search, rank = self._codec.plan(request.k, request.mode or "hybrid", request.time, vector, request.rank)
        lacking = lenient and self._codec.wanted_cap(request.cap, request.k)[1] not in self.filters.names
        cap, cap_column = (0, 0) if lacking else self._codec.plan_cap(request.cap, request.k)
        history = self.ids.known(request.history) if history is None else history
        user = self._users.encode(request.user, request.time)
        return Encoded(
            request.k,
            decode,
            search,
            rank,
            cap,
            cap_column,
            vector,
            cast("list[int]", history[max(len(history) - self._codec.max_history, 0) :]),
            user.features,
            self._codec.tokens(request.history, request.user),
            cast("list[int]", self.ids.known(request.exclude)),
            cast("list[int]", user.values),
            user.number_slots,
            user.numbers,
            cast("list[int]", self.filters.program(request.filter, lenient)),
        )
