"""The module that an artifact holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from silvergrace.layers.codec.batch import Batch, Found, Stages
from silvergrace.layers.codec.collate import as_vector, collate
from silvergrace.layers.codec.fields import field_name, typed_cells
from silvergrace.layers.codec.filter_rules import FilterColumn
from silvergrace.layers.codec.requests import Codec, Encoded
from silvergrace.layers.codec.strings import join_slices
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.items.log_record import LogRecord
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
    record: LogRecord | None = None  # for refreshing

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
        pipeline.forward(batch, Stages(0, False, False, False, False, False, 0, False))
        k, cap, named = max(int(batch.k.max()), 1), bool((batch.cap > 0).any()), batch.has_candidates > 0
        beam, estimates = 0, bool((batch.estimates > 0).any())
        for row in (named & (batch.search <= 0)).nonzero()[:, 0]:
            count = int((batch.candidates[row] >= 0).sum())
            beam = max(beam, self.pipeline.beam_for(count, int(batch.k[row]), bool(batch.cap[row] > 0)))
        return pipeline.forward(batch, Stages(k, decode, search, rank, cap, bool(named.any()), beam, estimates))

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
        candidates: list[str] | None = None,
        fields: list[str] | None = None,
        exclude_campaigns: list[str] | None = None,
        exclude_advertisers: list[str] | None = None,
    ) -> tuple[list[str], Tensor] | tuple[list[str], Tensor, dict[str, list[Any]]]:
        """One request's ids and scores, and its `fields` if it names any.

        Every value of `user` is a list of text, and `time` is Unix seconds.
        """
        request = self.codec(
            history, user, k, mode, time, filter, exclude, as_vector(vector), True, cap, prompt_ids, candidates, fields,
            exclude_campaigns, exclude_advertisers,
        )  # fmt: skip
        rows, scores, _ = self._alone(request)
        if fields is None:
            return self.codec.ids.read(rows), scores
        return self.codec.ids.read(rows), _plain(scores), self.read_fields(fields, rows, scores)

    @torch.jit.export
    def answer(self, request: Encoded) -> Answer:
        """All of a response but its fields, for a request from `codec`."""
        rows, scores, codes = self._alone(request)
        sources: list[int] = codes.long().tolist()
        names = source_names()
        return Answer(self.codec.ids.read(rows), _plain(scores), [names[source] for source in sources])

    @torch.jit.export
    def read_fields(self, names: list[str], rows: Tensor, scores: Tensor) -> dict[str, list[Any]]:
        """A response's `fields`, from its request's part of what `forward` gave, without the padding."""
        fields: dict[str, list[Any]] = {}
        for written in names:
            name = field_name(written)
            values: list[Any] = []
            if name in self.codec.estimates:
                chances: list[float] = scores[:, 1 + self.codec.estimates.index(name)].double().tolist()
                for chance in chances:  # as TorchScript takes no list of floats for a list of anything
                    values.append(chance)
            elif name in self.codec.constraints.compiler.names:
                values = self._read_column(name, rows)
            else:  # of the rest, the codec takes only item_id
                values = typed_cells(self.codec.ids.read(rows), [1] * rows.size(0), True)
            fields[written] = values
        return fields

    def _read_column(self, name: str, rows: Tensor) -> list[Any]:
        index, bloom = self.codec.constraints.compiler.names.index(name), self.pipeline.eligibility.bloom
        rows = rows.to(bloom.cells.device, torch.int64)
        column: FilterColumn = self.codec.constraints.compiler._read_column(index)
        cells = self.pipeline.eligibility.cells_at([column.spelt], rows)[0].long()
        counts, lists = (cells >= 0).long(), -2 - cells[cells < -1]
        listed, _ = join_slices(bloom.list_codes, bloom.list_offsets, lists)
        counts[cells < -1] = bloom.list_offsets[lists + 1] - bloom.list_offsets[lists]
        codes = cells.repeat_interleave(counts)
        codes[codes < 0] = listed
        if column.present > 0:
            counts.masked_fill_((bloom.planes[column.present][rows >> 5] >> (rows & 31)) & 1 == 0, -1)
        texts = self.codec.constraints.compiler.values.table.read(codes + column.first)
        lengths: list[int] = counts.tolist()
        as_text = name in self.codec.constraints.compiler.texts
        return typed_cells([text.partition("=")[2] for text in texts], lengths, as_text, column.lists > 0)

    def _alone(self, request: Encoded) -> Found:
        """One request's results, without the batch's dimension or any padding."""
        found = self.forward(self.tensors(request))
        count = int((found.rows[0] >= 0).sum())
        return Found(found.rows[0, :count], found.scores[0, :count], found.sources[0, :count])

    @torch.jit.export
    def tensors(self, request: Encoded) -> Batch:
        """A batch of one request from `codec`."""
        return collate([request], self.codec.width, [1, 1, 1], self.pipeline.cache.scales.device)


def _plain(scores: Tensor) -> Tensor:
    """One request's scores, without any estimates."""
    return scores if scores.dim() == 1 else scores[:, 0]
