"""The fast form of `PromptEncoder`, which also reads upserted items."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from silvergrace.layers.codec.prompt_rules import PromptRules
from silvergrace.runtime.encoding.parts import Part

if TYPE_CHECKING:
    from silvergrace.layers.codec.prompt import PromptEncoder

FreshSids = Sequence[tuple[int, np.ndarray]]  # of each fresh segment, its first row and its items' codes [n, L]


class PromptEncoding(Part):
    """Makes prompts for one model. `former` rows, which have no Semantic ID, come before the fresh ones."""

    def __init__(self, encoder: "PromptEncoder", former: int) -> None:
        self.template = PromptRules()
        vars(self.template).update({name: getattr(encoder.template, name) for name in PromptRules.__annotations__})
        self._sids, self._levels = encoder.sids.numpy(), encoder.lexicon.levels.numpy()
        self._first_fresh = len(self._sids) + former

    def encode(self, history: np.ndarray, given: list[int] | None, fresh: FreshSids) -> list[int]:
        template = self.template
        if given is not None:
            return template.encode(given)
        if self._first_fresh > len(self._sids):
            history = history[(history < len(self._sids)) | (history >= self._first_fresh)]
        rows = history[-template.max_items :]
        sids = self._sids.take(rows, 0, mode="clip")
        for first, codes in fresh:
            at = np.flatnonzero((rows >= first) & (rows < first + len(codes)))
            sids[at] = self._levels[np.arange(len(self._levels)), codes[rows[at] - first]]
        return template.encode(template.fill(sids.tolist()))
