"""The module that an artifact holds."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.codec.collate import as_vector, collate
from silvergrace.layers.codec.requests import Codec, Encoded
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.items.source import SourceTable
from silvergrace.layers.items.texts import ItemTexts
from silvergrace.layers.pipeline import Pipeline
from silvergrace.layers.towers.item_encoder import ItemEncoder
from silvergrace.machine.torchscript import quiet_torchscript
from silvergrace.request.response import source_names


class Answer(NamedTuple):
    """One request's results, best first."""

    ids: list[str]
    scores: Tensor
    sources: list[str]


with quiet_torchscript():

    @torch.jit.interface
    class Opaque(nn.Module):
        """A pipeline behind an interface, through which TorchScript does not inline a call."""

        def forward(self, batch: Batch, stages: Stages) -> Found:  # type: ignore[empty-body]
            pass


@dataclass_layer
class Retriever(nn.Module):
    """A whole published model, whose `codec` works on text and whose `pipeline` works on tensors."""

    codec: Codec
    pipeline: Pipeline
    item_encoder: ItemEncoder | None  # for indexing items that come later
    texts: ItemTexts | None = None  # for explaining
    source: SourceTable | None = None  # for merging edits

    def codes(self) -> list[int]:
        """How many codes each level of the decoder has. A model without one has no level."""
        if self.codec.prompt is not None:
            return [len(tokens) for tokens in self.codec.prompt.lexicon.levels]
        return [] if self.pipeline.generator is None else self.pipeline.generator.decoder.weights.codes

    def forward(self, batch: Batch) -> Found:
        """The results of a batch, [B, the greatest k]."""
        decode, rank = bool((batch.decode > 0).any()), bool((batch.rank > 0).any())
        search = bool((batch.search > 0).any()) or not decode
        # TorchScript records the shapes of a function's first call, and then compiles fused GPU kernels for them. For
        # the pipeline that takes minutes, and again for each new shape. So its first call is one that does nothing.
        pipelines: list[Opaque] = [self.pipeline]  # type: ignore[list-item]
        pipeline = pipelines[int(decode) % len(pipelines)]  # a constant index would be seen through
        pipeline.forward(batch, Stages(0, False, False, False, False))
        cap = bool((batch.cap > 0).any())
        return pipeline.forward(batch, Stages(max(int(batch.k.max()), 1), decode, search, rank, cap))

    @torch.jit.export
    def recommend(
        self,
        history: list[str],
        user: dict[str, list[str]],
        k: int,
        mode: str,
        time: float,
        filter: str | None = None,
        exclude: list[str] | None = None,
        vector: Tensor | list[float] | None = None,
        cap: dict[str, int] | None = None,
        prompt_ids: list[int] | None = None,
    ) -> tuple[list[str], Tensor]:
        """One request's ids and scores. Every value of `user` is a list of text, and `time` is Unix seconds."""
        request = self.codec(history, user, k, mode, time, filter, exclude, as_vector(vector), True, cap, prompt_ids)
        answer = self.answer(request)
        return answer.ids, answer.scores

    @torch.jit.export
    def answer(self, request: Encoded) -> Answer:
        """All of a response, for a request from `codec`."""
        found = self.forward(self.tensors(request))
        count = int((found.rows[0] >= 0).sum())
        sources: list[int] = found.sources[0, :count].long().tolist()
        names = source_names()
        ids = self.codec.ids.read(found.rows[0, :count])
        return Answer(ids, found.scores[0, :count], [names[source] for source in sources])

    @torch.jit.export
    def tensors(self, request: Encoded) -> Batch:
        """A batch of one request from `codec`."""
        return collate([request], self.codec.width, [1, 1, 1], self.pipeline.cache.scales.device)
