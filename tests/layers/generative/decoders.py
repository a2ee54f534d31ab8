"""Every implementation of `StepDecoder`, each with a plain way to score whole Semantic IDs.

To hold another to the contract, give `IMPLEMENTATIONS` a function from the levels' vocabularies to its `Case`.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from silvergrace.layers.generative.decoder import Decoder
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.publish.compression.packing import Format, build_beam_decoder, pack
from silvergrace.publish.compression.unpacking import unpack
from silvergrace.publish.pretrained import reference
from silvergrace.publish.training.teacher_forcing import forced_logits
from tests import checkpoints

WIDTH = 16


class Case(NamedTuple):
    decoder: nn.Module
    random_inputs: Callable[[int, int], Tensor]  # those of a prompt, from B and S
    log_probs: Callable[[Prompt, Tensor], Tensor]  # of each code of the SIDs [B, M, L], not by the decoder's methods
    tolerance: float = 1e-4
    bfloat16: bool = False  # which Triton's interpreter cannot run
    one_pass: bool = True  # whether `verify` runs any kernel as `step` does not
    random_last: Callable[[int], Tensor] = lambda batch: torch.randn(batch, WIDTH)


def ours(codes, format=None):
    weights = Decoder(codes, WIDTH, WIDTH, heads=2, layers=2, feed_forward=32).requires_grad_(False)
    layers = [path for path, layer in weights.named_modules() if isinstance(layer, nn.Linear)]
    decoder = build_beam_decoder(pack(weights, dict.fromkeys(layers, format)) if format else weights, "float32")
    plain = unpack(decoder.weights)

    def log_probs(prompt, sids):
        each = [one[:, None].expand(-1, sids.size(1), *one.shape[1:]) for one in (prompt.lengths, prompt.last)]
        levels = zip(forced_logits(plain, prompt.inputs, *each, sids), sids.split(1, 2))
        return torch.cat([logits.log_softmax(2).gather(2, code) for logits, code in levels], 2)

    return Case(
        decoder,
        lambda batch, states: torch.randn(batch, states, WIDTH),
        log_probs,
        *((0.05, True) if format else ()),
    )


class Hidden(NamedTuple):
    vectors: Tensor  # [B, M, E]
    level: int


class RecurrentDecoder(nn.Module):
    """A tiny language model that shares no code with our decoder.

    It reads token ids, and the codes of each level are scattered over a larger vocabulary.
    """

    def __init__(self, codes, vocabulary=50):
        super().__init__()
        self.embeddings, self.head = nn.Buffer(torch.randn(vocabulary, 8)), nn.Buffer(torch.randn(8, vocabulary))
        self.mix = nn.Buffer(torch.randn(8, 8))
        self.tokens = nn.Buffer(torch.stack([torch.randperm(vocabulary) for _ in codes]))  # a level's codes come first
        self.codes = codes

    def prefill(self, prompt: Prompt, rows: int) -> Hidden:
        real = torch.arange(prompt.inputs.size(1), device=self.mix.device) < prompt.lengths[:, None]
        return Hidden((self.embeddings[prompt.inputs] * real[:, :, None]).sum(1, keepdim=True).tanh(), 0)

    def step(self, state: Hidden, parents: Tensor, codes: Tensor) -> tuple[Tensor, Hidden]:
        vectors, level = state
        if level > 0:
            inherited = vectors.gather(1, parents[:, :, None].expand(-1, -1, vectors.size(2)))
            vectors = (inherited @ self.mix + self.embeddings[self.tokens[level - 1][codes]]).tanh()
        logits, count = vectors @ self.head[:, self.tokens[level]], self.codes[level]
        rest = logits[:, :, count:].logsumexp(2, keepdim=True)
        return torch.cat([logits[:, :, :count], rest], 2), Hidden(vectors, level + 1)

    def verify(self, state: Hidden, parents: list[Tensor], codes: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for level in range(len(codes)):
            logits, state = self.step(state, parents[level], codes[level])
            found.append(logits)
        return found


def recurrent(codes):
    decoder = RecurrentDecoder(codes)
    embeddings, head, mix, tokens = decoder.embeddings, decoder.head, decoder.mix, decoder.tokens

    def log_probs(prompt, sids):
        read = [embeddings[ids[:length]].sum(0) for ids, length in zip(prompt.inputs, prompt.lengths)]
        vectors, found = torch.stack(read).tanh()[:, None].expand(-1, sids.size(1), -1), []
        for level, code in enumerate(sids.unbind(2)):
            found.append((vectors @ head).log_softmax(2).gather(2, tokens[level][code][:, :, None]))
            vectors = (vectors @ mix + embeddings[tokens[level][code]]).tanh()
        return torch.cat(found, 2)

    return Case(decoder, lambda batch, states: torch.randint(len(embeddings), (batch, states)), log_probs)


def pretrained(codes, name):
    """A tiny checkpoint, whose levels share some of their tokens. A causal one has a fixed start."""
    model, start = checkpoints.tiny_model(name), [7, 8, 9]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        decoder = checkpoints.read_decoder(folder, [np.arange(count) * 3 + 20 + count for count in codes], start)
    tokens = decoder.vocabulary.tokens

    def log_probs(prompt, sids):
        starts = [[] if model.config.is_encoder_decoder else start[:shared] for shared in prompt.last[:, 0]]
        whole = [first + ids[:length].tolist() for first, ids, length in zip(starts, *prompt[:2])]
        chosen = tokens.cpu()[torch.arange(len(codes)), sids]
        return torch.stack([reference.log_probs(model, *one) for one in zip(whole, chosen)])

    return Case(
        decoder,
        lambda batch, states: torch.randint(model.config.vocab_size, (batch, states)),
        log_probs,
        one_pass=False,
        random_last=lambda batch: torch.arange(batch)[:, None] * 3 % 4,
    )


IMPLEMENTATIONS = {
    "ours": ours,
    "ours in INT4": functools.partial(ours, format=Format("int4", 4, 32)),  # which has no table for its first layer
    "recurrent": recurrent,
    "T5": functools.partial(pretrained, name="t5"),
    "causal": functools.partial(pretrained, name="qwen3"),
}
EXPORTED = ["ours", "ours in INT4", "recurrent"]  # `silvergrace export` refuses a pretrained decoder
