"""What `transformers` makes of Semantic IDs, by whole forward passes. A served decoder is held to this."""

from typing import Any

import torch
from torch import Tensor, nn

from silvergrace.kernels.transformer.scaled_rows import to_fp8

_FP8 = torch.empty(0, dtype=torch.float8_e4m3fn)


@torch.no_grad()
def log_probs(model: Any, prompt: list[int], sids: Any) -> Tensor:
    """The log-probability [n, L] of each token of the `sids` [n, L] after the ids `prompt`."""
    sids = torch.as_tensor(sids, dtype=torch.int64, device=model.device)
    inputs = torch.tensor(prompt, device=model.device).repeat(len(sids), 1)
    if model.config.is_encoder_decoder:
        if (start := getattr(model.config, "decoder_start_token_id", None)) is None:
            start = model.generation_config.decoder_start_token_id
        before = nn.functional.pad(sids[:, :-1], (1, 0), value=start)
        logits = model(input_ids=inputs, decoder_input_ids=before, use_cache=False).logits
    else:
        logits = model(torch.cat([inputs, sids[:, :-1]], 1), logits_to_keep=sids.size(1), use_cache=False).logits
    return logits.float().log_softmax(2).gather(2, sids[:, :, None])[:, :, 0]


@torch.no_grad()
def round_like(model: Any, decoder: dict[str, Any]) -> None:
    """Makes a float32 model round about as a served one does on its device, by the manifest's entry of the `decoder`.

    Its scores then show how far rounding moves them. They are not the served ones, as one bit can tip a later rounding.
    """
    if decoder["precision"] == "bfloat16":
        working = torch.float32 if model.device.type == "cpu" else torch.bfloat16
        for weight in model.parameters():  # and not the rotary frequencies
            weight.data = weight.bfloat16().to(working)
    if decoder["weights"] == "fp8":
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer is not model.lm_head:
                layer.weight.copy_(_through_fp8(layer.weight))
                layer.register_forward_pre_hook(lambda _, inputs: _through_fp8(inputs[0]))


def _through_fp8(x: Tensor) -> Tensor:
    codes, scales = to_fp8(x.flatten(0, -2), _FP8)
    return (codes.float() * scales).to(x.dtype).reshape(x.shape)
