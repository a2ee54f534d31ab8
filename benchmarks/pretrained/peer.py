"""What `transformers` makes of the same model: the time of its beam search, and its weights in FP8."""

import copy
import functools
from typing import Any

import numpy as np
import torch

from benchmarks.report import require
from benchmarks.timing import median_ms


def with_fp8_weights(model: Any) -> Any:
    """A copy of a causal model whose blocks have the weights that FP8 keeps, so that only their inputs differ."""
    rounded = copy.deepcopy(model)
    for layer in rounded.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.abs().amax(1, keepdim=True).float() / 448
            layer.weight.copy_((layer.weight / scales).to(torch.float8_e4m3fn).float() * scales)
    return rounded


def generate_ms(model: Any, prompts: list[list[int]], sids: np.ndarray, beam: int) -> float:
    """The time of `generate` for a batch. Each node's children are found once, so that the trie costs it a look-up."""
    inputs, levels = torch.tensor(prompts, device=model.device), sids.shape[1]
    ordered = np.asfortranarray(sids[np.lexsort(sids.T[::-1])])
    start = 1 if model.config.is_encoder_decoder else inputs.size(1)

    @functools.cache
    def children(prefix: tuple[int, ...]) -> list[int]:
        rows = ordered
        for level, token in enumerate(np.array(prefix, sids.dtype)):
            rows = rows[rows[:, level].searchsorted(token) : rows[:, level].searchsorted(token, "right")]
        return np.unique(rows[:, len(prefix)]).tolist() or [0]  # a beam that is only padding has none

    def generate(_: int) -> torch.Tensor:
        return model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            num_beams=beam,
            num_return_sequences=beam,
            max_new_tokens=levels,
            prefix_allowed_tokens_fn=lambda _, ids: children(tuple(ids[start:].tolist())),
        )

    best = generate(0)[0, start:].tolist()
    require(best[-1] in children(tuple(best[:-1])), "generate follows the trie")
    return median_ms(generate, 1)
