"""What the generator is given for a batch, and the scores that it should make of that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.batches import on_device
from silvergrace.kernels.select.counting import Counted
from silvergrace.layers.eligibility.targeting import Constraints
from silvergrace.layers.generative.generator import Generator
from silvergrace.layers.pipeline import constraints_of
from silvergrace.layers.towers.encoder import Encoding
from silvergrace.publish.compression.unpacking import unpack
from silvergrace.publish.training.teacher_forcing import sequence_log_probs
from silvergrace.runtime.encoding.packed import PackedRequest
from silvergrace.runtime.executor import Executor


class Inputs(NamedTuple):
    """The arguments of `Generator.steps`."""

    encoding: Encoding
    lengths: Tensor
    bitmap: Counted
    constraints: Constraints


def generator_of(executor: Executor) -> Generator:
    assert executor.pipeline.generator is not None
    return executor.pipeline.generator


def inputs_of(executor: Executor, requests: Sequence[PackedRequest]) -> Inputs:
    pipeline, batch = executor.pipeline, on_device(executor, requests)
    constraints = constraints_of(batch)
    lengths = (batch.history >= 0).sum(1)
    assert pipeline.encoder is not None
    encoding = pipeline.encoder(pipeline.cache(batch.history), lengths, batch.features.long())
    bitmap = generator_of(executor).eligible(pipeline.targeting(constraints), constraints, batch.exclude)
    return Inputs(encoding, lengths, bitmap, constraints)


def forced_scores(executor: Executor, inputs: Inputs, request: int, sids: Tensor) -> np.ndarray:
    """The log-probabilities of whole `sids` [M, L] for one request, by the same weights in float32."""
    weights, one = unpack(generator_of(executor).decoder.weights), slice(request, request + 1)
    states, last = inputs.encoding.states[one].float(), inputs.encoding.last[one].float()
    return sequence_log_probs(weights, states, inputs.lengths[one] + 1, last, sids[None])[0].cpu().numpy()
