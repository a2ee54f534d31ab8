"""From a `sid` column to the tokens of a pretrained decoder, and to the codes by which its trie numbers them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from silvergrace.catalog.columns import Items
from silvergrace.config import MAX_LEVELS
from silvergrace.errors import InputError
from silvergrace.layers.codec.prompt import SidLexicon
from silvergrace.text.messages import shown

_EXAMPLE = 'such as ["<a_12>", "<b_3>", "<c_7>"]'


def find_tokens(lexicon: SidLexicon, written: Sequence[int | str]) -> list[int]:
    """The id of each token, which is written by its text or by its id, or -1 if it is not in the lexicon."""
    ids, texts = lexicon.ids.numpy(), [one for one in written if isinstance(one, str)]
    rows = dict(zip(texts, lexicon.names.find(texts))) if lexicon.names is not None else {}
    found = [rows.get(one, -1) if isinstance(one, str) else _place(ids, one) for one in written]
    return [int(ids[row]) if row >= 0 else -1 for row in found]


def token_ids(lexicon: SidLexicon, items: Items) -> np.ndarray:
    """The tokens of every item, int32 [N, L]."""
    if items.sid is None:
        raise InputError(f"{items.name}: your decoder needs a sid column with each item's tokens, {_EXAMPLE}.")
    levels, wanted = items.sid.shape[1], len(lexicon.levels)
    if levels != wanted if wanted else levels > MAX_LEVELS:
        raise InputError(f"{items.locate(0, 'sid')}: {levels} tokens. Give {wanted or f'at most {MAX_LEVELS}'}.")
    # By a table over every value that a cell can have, in which tokens come last, as they are numbered from -1 down.
    table = np.full(int(lexicon.ids.numpy().max(initial=0)) + 2, -1, np.int32)
    table[lexicon.ids.numpy()] = lexicon.ids.numpy()
    beyond = len(table) - 1
    table = np.append(table, np.array(find_tokens(lexicon, items.sid_tokens)[::-1], np.int32))
    tokens = table[items.sid.clip(max=beyond)]
    if (lacking := tokens < 0).any():
        row, level = divmod(int(lacking.argmax()), levels)
        cell = int(items.sid[row, level])
        fault = _unknown(lexicon, cell if cell >= 0 else items.sid_tokens[~cell])
        raise InputError(f"{items.locate(row, 'sid')}: {fault} Rows like it: {lacking.any(1).sum():,}.")
    return tokens


def codes_of(lexicon: SidLexicon, tokens: np.ndarray) -> Tensor:
    """The codes, int64 [N, L], of tokens that their levels have."""
    return torch.searchsorted(lexicon.levels, torch.from_numpy(tokens).T.long().contiguous()).T.contiguous()


def sid_fault(lexicon: SidLexicon, sid: Sequence[int | str]) -> str | None:
    """Why the decoder cannot serve an upserted item's SID, or None."""
    if len(sid) != len(lexicon.levels):
        return f"field sid: your decoder needs {len(lexicon.levels)} tokens, not {shown(list(sid))}."
    for level, (written, token) in enumerate(zip(sid, find_tokens(lexicon, sid))):
        if token < 0:
            return f"field sid: {_unknown(lexicon, written)}"
        if _place(lexicon.levels[level].numpy(), token) < 0:
            return (
                f"field sid: {shown(written)} is far from every token that the catalog has at level {level + 1}. "
                "Publish a catalog that has it there."
            )
    return None


def spelled(lexicon: SidLexicon, codes: list[int]) -> list[int] | list[str]:
    """A SID as a table would give it."""
    tokens = lexicon.levels[torch.arange(len(codes)), codes]
    return tokens.tolist() if lexicon.names is None else lexicon.names.read(torch.searchsorted(lexicon.ids, tokens))


def _place(ascending: np.ndarray, value: int) -> int:
    place = int(ascending.searchsorted(value))
    return place if place < len(ascending) and ascending[place] == value else -1


def _unknown(lexicon: SidLexicon, written: int | str) -> str:
    if lexicon.names is None:
        reason = "came without a tokenizer" if isinstance(written, str) else f"has no token {written}"
        return f"the decoder {reason}. Give token ids, from 0 to {len(lexicon.ids) - 1:,}."
    if isinstance(written, int):
        return f"{written} is not the id of a token that was added to the tokenizer. Give the tokens, {_EXAMPLE}."
    return (
        f"the decoder has no token {shown(written)} for Semantic IDs. Give those that it was trained on, which its "
        "tokenizer and its embeddings must both have."
    )
