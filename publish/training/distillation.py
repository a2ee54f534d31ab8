"""Distils the decoder from the finished dense head, as well as from the events.

An event names one SID among thousands, and the dense head has an opinion on all of them. So most of a position's target
is the head's best items. One of them is decoded, and at each level the target is all the codes that may follow.
"""

from typing import Any, NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from silvergrace.config import Config
from silvergrace.layers.generative.decoder import Decoder
from silvergrace.publish.training.batches import Group, encode_groups, lay_out
from silvergrace.publish.training.checkpoint import Checkpoint
from silvergrace.publish.training.frozen_towers import TEMPERATURE, FrozenTowers
from silvergrace.publish.training.histories import Spans, Validation
from silvergrace.publish.training.loop import Objective, Schedule, fit
from silvergrace.publish.training.teacher_forcing import forced_logits, request_logits

TEACHER_TOP_K = 64
SHARPNESS = 1.5  # of the targets, over the dense head's own: a beam is judged by its best few
EVENT_WEIGHT = 0.1
CPU_CELLS, GPU_CELLS = 1 << 25, 1 << 29  # dense scores in one step


class DistillationData(NamedTuple):
    """All that a decoder learns from and is validated on."""

    teacher: FrozenTowers
    sids: Tensor  # [N + former, L]
    windows: Spans
    validation: Validation

    def to(self, device: torch.device) -> "DistillationData":
        return self._replace(teacher=self.teacher.to(device), sids=self.sids.to(device))

    def decoder_inputs(self, requests: Validation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments of `request_logits` that score each request's target."""
        (states, last, _), history = self.teacher.encode(requests.histories)
        return states, (history >= 0).sum(1) + 1, last, self.sids[self.teacher.tensor(requests.targets), None]


class Student(Objective):
    """A decoder with its distillation loss."""

    def __init__(self, decoder: Decoder, data: DistillationData) -> None:
        super().__init__()
        self.decoder, self.data = decoder, data

    def batch(self, windows: Spans, random: Generator) -> list[Group]:
        return lay_out(windows, self.data.teacher.features, None, self.data.sids.is_cpu, random)[0]

    def forward(self, *groups: Group) -> Tensor:
        """The loss of the decoder at each of the groups' predictions."""
        teacher, sids, losses = self.data.teacher, self.data.sids, []
        with torch.no_grad(), torch.autocast(sids.device.type, enabled=False):  # in float32, as it is served
            encoded = encode_groups(teacher.encoder, groups, teacher.vectors)
        cells = (GPU_CELLS if sids.is_cuda else CPU_CELLS) / sum(len(group.targets) for group in groups)
        for group, (states, queries) in zip(groups, encoded):
            items, weights = _soft_targets(teacher, queries, group, int(cells * len(queries)))
            codes, places = sids[items], group.places()  # [R, targets, L]
            path = sids[items.gather(1, (weights / _exponential(weights)).argmax(1, keepdim=True))]
            # The padding's place is that of the first prediction, so the paths are added and not copied.
            paths = sids.new_zeros(states.shape[:2].numel(), path.size(2))
            paths.index_add_(0, places, path[:, 0] * (group.shares > 0)[:, None])
            visible = torch.arange(1, states.size(1) + 1, device=sids.device).expand(len(states), -1)
            levels = forced_logits(self.decoder, states, visible, states, paths.view(*visible.shape, -1))
            for level, logits in enumerate(levels):
                log_probs = logits.flatten(0, 1).index_select(0, places).float().log_softmax(1)
                loss = (log_probs.gather(1, codes[:, :, level]) * weights).sum(1) / weights.sum(1)
                losses.append(-(loss * group.shares).sum())
                weights = weights * (codes[:, :, level] == path[:, :, level])
        return torch.stack(losses).sum()

    @torch.no_grad()
    def validate(self, validation: Validation) -> tuple[float, dict[str, float]]:
        """Scores the decoder by the log-probability of the events' SIDs, with the sharpness taken out again."""
        total = 0.0
        for rows in validation.batches(1):
            states, lengths, last, sids = self.data.decoder_inputs(validation[rows])
            for logits, codes in zip(request_logits(self.decoder, states, lengths, last, sids), sids.split(1, 2)):
                total += float((logits / SHARPNESS).log_softmax(2).gather(2, codes).sum())
        return total, {"validation_loss": -total / len(validation)}


def fit_decoder(
    data: DistillationData,
    codes: list[int],
    config: Config,
    epochs: int,
    random: Generator,
    checkpoint: Checkpoint,
    start: Decoder | None = None,
) -> tuple[Decoder, dict[str, Any]]:
    """Trains a new decoder, or `start`. Such rich targets leave little to overfit, so it takes more, longer steps."""
    shape, towers = config.decoder, config.training
    decoder = start or Decoder(codes, shape.width, config.encoder.width, shape.heads, shape.layers, shape.feed_forward)
    student = Student(decoder.to(data.sids.device), data)
    schedule = Schedule("Decoder", epochs, towers.patience, -(-towers.batch_events // 2), 2 * towers.learning_rate)
    return decoder, fit(student, data.windows, data.validation, schedule, random, checkpoint)


@torch.no_grad()
def _soft_targets(teacher: FrozenTowers, queries: Tensor, group: Group, cells: int) -> tuple[Tensor, Tensor]:
    """Each row's target items, and weights that sum to 1. On a large catalog some rows have only their event."""
    count, events = min(TEACHER_TOP_K, teacher.catalog_size), group.targets
    items, weights = events[:, None].repeat(1, count + 1), queries.new_zeros(len(events), count + 1).float()
    rows = min(cells // teacher.catalog_size, len(events))
    scored = ((group.shares > 0) / _exponential(group.shares)).topk(rows, sorted=False).indices
    scores, best = teacher.scores(queries[scored]).topk(count, sorted=False)
    items[:, 1:].index_copy_(0, scored, best)
    weights[:, 1:].index_copy_(0, scored, (scores.float() * (SHARPNESS / TEMPERATURE)).softmax(1) * (1 - EVENT_WEIGHT))
    weights[:, 0] = 1 - weights.sum(1)
    return items, weights


def _exponential(like: Tensor) -> Tensor:
    """Noise to divide weights by, so that the greatest is a draw in proportion to them."""
    return torch.empty_like(like).exponential_().clamp_(min=1e-30)
