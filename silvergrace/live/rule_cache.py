"""A fresh segment's rules, kept compiled. Parsing takes most of a build's time, so an upsert parses only its own."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from silvergrace.errors import InputError
from silvergrace.indexing.eligibility import Rules
from silvergrace.indexing.merging import merge_chunks
from silvergrace.indexing.rule_compiler import BadRuleError, Chunk, compile_chunk
from silvergrace.rules.schema import parse_targeting

PAGE, THIN_PAGE = 1024, 128  # rules


class _Page(NamedTuple):
    texts: list[str]
    chunk: Chunk


class RuleCache:
    """Distinct rules, compiled in pages. It never changes: each method gives another."""

    def __init__(self, declared: Mapping[str, str], pages: Sequence[_Page] = ()) -> None:
        self._declared, self._pages = declared, pages
        self._places = {text: at for at, text in enumerate(text for page in pages for text in page.texts)}

    def adding(self, texts: Sequence[str]) -> tuple["RuleCache", dict[str, str]]:
        """A cache with these rules too, and what is wrong with each that it leaves out."""
        new = [text for text in dict.fromkeys(texts) if text not in self._places]
        faults = {}
        try:
            pages = self._compile(new)
        except BadRuleError:
            faults = {text: fault for text in new if (fault := self._fault(text))}
            pages = self._compile([text for text in new if text not in faults])
        return RuleCache(self._declared, [*self._pages, *pages]), faults

    def places(self, texts: Sequence[str]) -> np.ndarray:
        """The place of each rule (int32). `adding` moves none."""
        return np.fromiter(map(self._places.__getitem__, texts), np.int32, len(texts))

    def keeping(self, places: np.ndarray) -> tuple["RuleCache", np.ndarray]:
        """Compiles anew the pages that are thin or mostly unused, so that its size follows the rules in use.

        Also returns where the rules at `places` are in the new cache.
        """
        in_use = np.bincount(places, minlength=len(self._places)) > 0
        texts = list(itertools.compress(self._places, in_use.tolist()))
        used, kept, loose, thin = set(texts), [], [], []
        for page in self._pages:
            live = [text for text in page.texts if text in used]
            if 2 * len(live) < len(page.texts):
                loose += live
            elif len(page.texts) < THIN_PAGE:
                thin.append(page)
            else:
                kept.append(page)
        if len(thin) > 1:
            loose, thin = loose + [text for page in thin for text in page.texts if text in used], []
        cache = RuleCache(self._declared, [*kept, *thin, *self._compile(loose)])
        return cache, cache.places(texts)[in_use.cumsum()[places] - 1]

    def rules(self, rule_of: np.ndarray) -> Rules:
        """The compiled rules of items whose rules are at these places."""
        blank = np.array([not text for text in self._places])
        return Rules(*merge_chunks([page.chunk for page in self._pages]), rule_of, blank)

    def _compile(self, texts: list[str]) -> list[_Page]:
        parts = [texts[first : first + PAGE] for first in range(0, len(texts), PAGE)]
        return [_Page(part, compile_chunk(pa.array(part, pa.large_string()), self._declared, True)) for part in parts]

    def _fault(self, text: str) -> str | None:
        try:
            parse_targeting(text, self._declared, stored=True)
        except InputError as error:
            return str(error)
        return None
