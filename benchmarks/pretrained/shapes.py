"""The models of the suite, and the batches that each is timed on."""

from typing import Any, NamedTuple

import numpy as np
import torch


class Case(NamedTuple):
    """One row of the suite."""

    name: str
    batch: int
    tokens: int  # of each prompt
    weights: str = "bfloat16"


class Shape(NamedTuple):
    """A model, whose vocabulary ends in the tokens of its levels."""

    name: str
    kind: str
    settings: dict[str, Any]
    first_token: int
    levels: int
    codes: int
    cases: tuple[Case, ...]  # `generate` is timed on the first

    def baseline(self) -> str:
        return f"{self.cases[0].name}_generate"

    def random_model(self, device: torch.device) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

        size = self.first_token + self.levels * self.codes
        config = AutoConfig.for_model(self.kind, vocab_size=size, **self.settings)
        family = AutoModelForSeq2SeqLM if self.kind == "t5" else AutoModelForCausalLM
        with device:  # a later cast would round the rotary frequencies too, which a checkpoint does not hold
            return family.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)

    def random_sids(self, count: int, device: torch.device) -> np.ndarray:
        """The tokens of each ad, int32 [N, L]. Codes follow Zipf's law, as in the other suites."""
        mass = (1 / torch.arange(1, self.codes + 1, device=device)).cumsum(0)
        codes = torch.searchsorted(mass[:-1] / mass[-1], torch.rand(count, self.levels, device=device))
        return (codes + self.first_token + self.codes * torch.arange(self.levels, device=device)).int().cpu().numpy()


class Size(NamedTuple):
    """The sizes of one run."""

    ads: int
    beam: int  # and k
    turns: int
    shapes: tuple[Shape, ...]


def _qwen(layers: int, width: int, heads: int, first_token: int, codes: int, tokens: int) -> Shape:
    settings = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    settings |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": width // heads}
    cases = Case("qwen_b1", 1, tokens), Case("qwen_b8", 8, tokens), Case("qwen_long_b1", 1, 5 * tokens)
    fp8 = Case("qwen_fp8_b8", 8, tokens, "fp8")
    return Shape("qwen", "qwen3", settings | {"tie_word_embeddings": True}, first_token, 3, codes, (*cases, fp8))


def _t5(layers: int, width: int, heads: int, codes: int) -> Shape:
    settings = {"num_layers": layers, "d_model": width, "d_ff": 8 * width, "num_heads": heads, "d_kv": width // 2}
    return Shape("t5", "t5", settings | {"decoder_start_token_id": 0}, 2, 4, codes, (Case("t5_b16", 16, 80),))


FULL = Size(10_000_000, 256, 20, (_t5(4, 128, 6, 256), _qwen(28, 2048, 16, 151_936, 8192, 1000)))
SMALL = Size(8000, 4, 1, (_t5(1, 16, 2, 16), _qwen(2, 32, 2, 100, 32, 10)))
