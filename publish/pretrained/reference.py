"""What `transformers` makes of Semantic IDs, by whole forward passes. A served decoder is held to this."""

from typing import Any

import torch
from torch import Tensor

TOLERANCE = {"float32": 0.01, "bfloat16": 0.25, "fp8": 1.5}  # of a score, by the type of the weights


@torch.no_grad()
def log_probs(model: Any, prompt: list[int], sids: Any) -> Tensor:
    """The log-probability [n, L] of each token of the `sids` [n, L] after the ids `prompt`."""
    sids = torch.as_tensor(sids, dtype=torch.int64, device=model.device)
    inputs = torch.tensor(prompt, device=model.device).repeat(len(sids), 1)
    if model.config.is_encoder_decoder:
        logits = model(input_ids=inputs, labels=sids.contiguous()).logits
    else:
        logits = model(torch.cat([inputs, sids[:, :-1]], 1), logits_to_keep=sids.size(1), use_cache=False).logits
    return logits.float().log_softmax(2).gather(2, sids[:, :, None])[:, :, 0]


def tolerance(decoder: dict[str, Any]) -> float:
    """How far a score may be from the reference's, for a manifest's entry of a decoder."""
    return TOLERANCE["fp8" if decoder["weights"] == "fp8" else decoder["precision"]]
