"""What `transformers` makes of the same model: its scores, and the time of its beam search."""

import functools
from typing import Any

import numpy as np
import torch

from benchmarks.report import require
from benchmarks.timing import median_ms


@torch.inference_mode()
def log_probs(model: Any, prompt: list[int], sids: np.ndarray) -> np.ndarray:
    """The log-probability of each of the `sids` [n, L] after the prompt."""
    tokens = torch.tensor(sids, dtype=torch.int64, device=model.device)
    inputs = torch.tensor(prompt, device=model.device).repeat(len(tokens), 1)
    if model.config.is_encoder_decoder:
        logits = model(input_ids=inputs, labels=tokens).logits
    else:
        logits = model(torch.cat([inputs, tokens[:, :-1]], 1), logits_to_keep=tokens.size(1), use_cache=False).logits
    return logits.float().log_softmax(2).gather(2, tokens[:, :, None]).sum((1, 2)).cpu().numpy()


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
