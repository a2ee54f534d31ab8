"""Which of a model's tokens a Semantic ID may have, and which of those each level predicts."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

from silvergrace.catalog.columns import Items
from silvergrace.config import MAX_CODES
from silvergrace.errors import InputError
from silvergrace.indexing.strings import string_table
from silvergrace.layers.codec.prompt import SidLexicon
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary


def build_lexicon(tokenizer: Any | None, size: int, items: Items) -> SidLexicon:
    """The tokens that the items have, and those like them, which an upsert may bring.

    Such a token was added with the same options as one of theirs, or if it is an ordinary one, differs only by its
    numbers. `size` is that of the embeddings, which lack a token that was added to the tokenizer alone.
    """
    unnumbered = torch.zeros(0, 0, dtype=torch.int64)
    if tokenizer is None:
        return SidLexicon(None, torch.arange(size), unnumbered)
    added, vocabulary = tokenizer.added_tokens_decoder, tokenizer.get_vocab()

    def kind(token: int, name: str) -> object:
        one = added.get(token)
        return _pattern(name) if one is None else (one.lstrip, one.rstrip, one.normalized, one.single_word)

    numbers = [] if items.sid is None else pc.unique(items.sid.ravel()).to_pylist()
    kinds = {kind(vocabulary[name], name) for name in items.sid_tokens if name in vocabulary}
    kinds |= {kind(token, "") for token in numbers if token in added}
    names = {token: name for name, token in sorted(vocabulary.items()) if token < size and kind(token, name) in kinds}
    ids = sorted(names)
    return SidLexicon(string_table([names[token] for token in ids]), torch.tensor(ids, dtype=torch.int64), unnumbered)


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
    vocabulary.tokens, lexicon.levels = nn.Buffer(table), nn.Buffer(table.clone())
    vocabulary.code_of = nn.Buffer(
        codes.new_full([len(table), len(vocabulary.embeddings)], -1).scatter(1, table, codes)
    )
