"""Which of a model's tokens a Semantic ID may have, and which of those each level predicts."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import nn

from silvergrace.config import MAX_CODES
from silvergrace.errors import InputError
from silvergrace.indexing.strings import string_table
from silvergrace.layers.codec.prompt import SidLexicon
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary


def build_lexicon(tokenizer: Any | None, size: int, written: Collection[str]) -> SidLexicon:
    """The added tokens, and any that differ only by their numbers from those `written` in a table.

    `size` is that of the embeddings, which lack a token that was added to the tokenizer alone.
    """
    if tokenizer is None:
        return SidLexicon(None, torch.arange(size))
    added, patterns = tokenizer.get_added_vocab(), set(map(_pattern, written))
    names = {
        token: name
        for name, token in sorted(tokenizer.get_vocab().items())
        if token < size and (name in added or _pattern(name) in patterns)
    }
    ids = sorted(names)
    return SidLexicon(string_table([names[token] for token in ids]), torch.tensor(ids, dtype=torch.int64))


def _pattern(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def choose_codes(vocabulary: TokenVocabulary, lexicon: SidLexicon, used: list[np.ndarray]) -> None:
    """Numbers each level's tokens: those `used`, and for upserts as many more as there may be, the nearest by id."""
    ids, levels = lexicon.ids.numpy(), []
    for level, tokens in enumerate(used, 1):
        if len(tokens) > MAX_CODES:
            raise InputError(f"field sid: level {level} has {len(tokens):,} tokens, and the limit is {MAX_CODES:,}.")
        distances = np.where(np.isin(ids, tokens), -1, abs(ids - np.median(tokens)))
        levels.append(np.sort(ids[distances.argsort(kind="stable")[:MAX_CODES]]))
    table = torch.from_numpy(np.stack(levels))
    codes = torch.arange(table.size(1), dtype=torch.int32).expand_as(table)
    vocabulary.tokens = nn.Buffer(table)
    vocabulary.code_of = nn.Buffer(
        codes.new_full([len(table), len(vocabulary.embeddings)], -1).scatter(1, table, codes)
    )
