"""The host's part of a pretrained decoder: from a request's history to its prompt, with no tokenizer."""

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.prompt_rules import PromptRules
from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class PromptTemplate(PromptRules, nn.Module):
    """The config's `prompt` as the tokenizer has it: the tokens around a history's Semantic IDs."""

    empty: list[int]  # the whole prompt of an empty history
    opening: list[int]
    between: list[int]
    closing: list[int]
    max_items: int
    start: list[int]  # the first tokens of `opening`, whose keys and values the decoder holds
    vocabulary: int
    longest: int  # of any prompt


@dataclass_layer
class SidLexicon(nn.Module):
    """The tokens that a Semantic ID may have, for reading tables and upserts. Without a tokenizer, that is all."""

    names: StringTable | None
    ids: Tensor  # int64, ascending: of each name, or else all
    levels: Tensor  # int64 [L, V], ascending: each code's token


@dataclass_layer
class PromptEncoder(nn.Module):
    """Makes each request's prompt."""

    template: PromptTemplate
    lexicon: SidLexicon
    sids: Tensor  # int32 [N, L]: the tokens of each row's item

    def forward(self, history: list[int], given: list[int] | None) -> list[int]:
        """The encoded prompt for the rows of a history, or for the ids that are `given` in its place."""
        if given is not None:
            return self.template.encode(given)
        rows: list[int] = []
        for row in history:
            if row < self.sids.size(0):  # a former item has no Semantic ID
                rows.append(row)
        newest = rows[max(len(rows) - self.template.max_items, 0) :]
        sids: list[list[int]] = []
        if len(newest) > 0:
            sids = torch.jit.annotate(
                list[list[int]], self.sids[torch.tensor(newest, device=self.sids.device)].long().tolist()
            )
        return self.template.encode(self.template.fill(sids))
