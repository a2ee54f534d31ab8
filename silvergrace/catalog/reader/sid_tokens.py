"""`sid` cells that spell a language model's tokens: `["<a_12>", "<b_3>"]`, or joined as `<a_12><b_3>`.

Only a model knows their ids, and an upsert may go to several. So the tokens are kept as text, and cells point at them.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silvergrace.catalog.reader.cells import TEXT, flags, is_list, matches, offsets_of, replaced, trimmed
from silvergrace.catalog.reader.table import Column

_APART = "\x1f"
_JOINED = r"[\[(]?\s*(<[^<>]+>[\s,;]*)+[\])]?"
_QUOTED = r"""[\[({]\s*["'].*["']\s*[\])}]"""


class TokenNumbers:
    """Numbers the tokens of a column's pieces in turn, from -1 down."""

    def __init__(self, column: Column, number: str, split: Callable[[pa.Array], pa.Array]) -> None:
        """`number` is the pattern of what is no token, and `split` makes lists of the text that holds only those."""
        self._column, self._number, self._split = column, number, split
        self.tokens: dict[str, int] = {}

    def __call__(self, cells: pa.Array) -> pa.Array | None:
        """The cells as lists of numbers, or None if they have no token. A number below 0 becomes null."""
        lists = self._lists_of(trimmed(cells)) if cells.type == TEXT else cells
        if lists is None or not is_list(lists) or (flat := self._column.plain(lists.flatten())).type != TEXT:
            return None
        offsets, flat = offsets_of(lists), trimmed(flat)
        lone = np.diff(offsets) == 1  # as text becomes, where other rows of an upsert or of JSON Lines have lists
        if lone.any() and (split := self._lists_of(flat.take(pa.array(offsets[:-1], mask=~lone)))) is not None:
            whole = pa.LargeListArray.from_arrays(offsets, flat, mask=lists.is_null())
            lists = pc.if_else(lone, split.cast(whole.type), whole)
            flat = trimmed(lists.flatten())
        coded = flat.dictionary_encode()
        numeric = flags(matches(coded.dictionary, self._number))
        if numeric.all():
            return None
        values = [
            self.tokens.setdefault(text, ~len(self.tokens)) if not is_number else float(text)
            for text, is_number in zip(coded.dictionary.to_pylist(), numeric)
        ]
        numbers = pa.array(values, pa.float64(), mask=numeric & (np.array(values) < 0)).take(coded.indices)
        return pa.LargeListArray.from_arrays(offsets_of(lists), numbers, mask=lists.is_null())

    def _lists_of(self, text: pa.Array) -> pa.Array | None:
        spaced = pc.replace_substring(text, self._column.mark, " ") if self._column.mark else text
        joined, quoted = matches(spaced, _JOINED), matches(text, _QUOTED)
        if not joined.true_count and not quoted.true_count:
            return None
        apart = replaced(pc.if_else(joined, spaced, text), joined, _joined_apart)
        apart = replaced(apart, quoted, _quoted_apart)
        others = pc.invert(pc.or_(joined, quoted))
        apart = replaced(apart, others, lambda some: pc.binary_join(self._split(some), pa.scalar(_APART, TEXT)))
        return pc.split_pattern(apart, _APART)


def _joined_apart(text: pa.Array) -> pa.Array:
    inner = pc.replace_substring_regex(text, r"^[^<]+|[^>]+$", "")
    return pc.replace_substring_regex(inner, r">[\s,;]*<", f">{_APART}<")


def _quoted_apart(text: pa.Array) -> pa.Array:
    inner = pc.replace_substring_regex(text, r"""^.\s*["']|["']\s*.$""", "")
    return pc.replace_substring_regex(inner, r"""["']\s*[,\s]\s*["']""", _APART)
