"""A causal language model with rotary positions, as Llama, Qwen2 and Qwen3 are."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from silvergrace.kernels.transformer.path_attention import path_attention
from silvergrace.kernels.transformer.prompt_attention import Memory, prompt_attention
from silvergrace.kernels.transformer.rotary import rotate, turns_at
from silvergrace.kernels.transformer.scaled_rows import Rows
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.layers.pretrained.dense import Dense, FeedForward, NormedDense
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary, no_paths


class CausalState(NamedTuple):
    """How far the decoder has come with a batch."""

    memories: list[Memory]  # of each layer
    first: Tensor  # the root's logits, which the prompt's last token gives
    ends: Tensor  # [B, 1]: the position after the prompt
    paths: Tensor
    steps: list[Tensor]  # the queries, keys and values of each step after the root's, and in it of each layer
    level: int


@dataclass_layer
class CausalBlock(nn.Module):
    """One layer of a `CausalDecoder`."""

    qkv: NormedDense
    head_gains: Tensor | None  # [2, head], where each query and key is normalised
    out: Dense
    feed_forward: FeedForward

    def project(self, x: Tensor, added: Tensor | None, turns: Tensor, heads: int) -> Tensor:
        """The queries, keys and values [B, M, H + 2 groups, head] of `x` [B * M, E]."""
        flat = self.qkv(x, added)
        qkv = flat.view(turns.size(0), -1, flat.size(1) // turns.size(2), turns.size(2))
        rotate(qkv, heads, turns, self.head_gains, self.qkv.epsilon)
        return qkv

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor | None:
        """The rest of the layer, from its attention. Returns what the next norm is to add to `x`."""
        return self.feed_forward(x, self.out.add_to(x, Rows(mixed, None)))


class CausalDecoder(nn.Module):
    """A `StepDecoder` of token ids, which describes its methods.

    `frequencies` are the rotary ones, and `magnitude` scales their sines and cosines. `start` [layers, P, 2 groups,
    head] holds the keys and values of the P tokens with which the template's prompts begin. P may be 0.
    """

    def __init__(
        self,
        vocabulary: TokenVocabulary,
        blocks: nn.ModuleList,
        heads: int,
        frequencies: Tensor,
        magnitude: float,
        start: Tensor,
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.blocks = cast(list[CausalBlock], blocks)
        self.layers = len(blocks)
        self.heads = heads
        self.frequencies = nn.Buffer(frequencies)
        self.magnitude = magnitude
        self.start = nn.Buffer(start)
        self.scale = (2 * len(frequencies)) ** -0.5

    def prefill(self, prompt: Prompt, rows: int) -> CausalState:
        tokens, lengths, batch = prompt.inputs, prompt.lengths, prompt.lengths.size(0)
        shared = prompt.last[:, 0].contiguous() if self.start.size(1) > 0 else torch.zeros_like(lengths)
        x, places = self.vocabulary.embed(tokens), torch.arange(tokens.size(1), device=tokens.device)
        turns, start = turns_at(shared[:, None] + places, self.frequencies, self.magnitude), self.start.to(x.dtype)
        memories: list[Memory] = []
        added: Tensor | None = None
        for layer, block in enumerate(self.blocks):
            qkv = block.project(x, added, turns, self.heads)
            memory = Memory(qkv[:, :, self.heads :], lengths, start[layer] if start.size(1) > 0 else None, shared)
            memories.append(memory)
            if layer == self.layers - 1:  # from which on only each prompt's last token matters
                last = torch.arange(batch, device=x.device) * tokens.size(1) + lengths - 1
                x, qkv = x[last], qkv.flatten(0, 1)[last].unsqueeze(1)
            mixed = prompt_attention(qkv[:, :, : self.heads], memory, self.scale, layer < self.layers - 1, None)
            added = block.finish(x, mixed)
        first, steps = self.vocabulary.logits(x, added, 0, batch), torch.jit.annotate(list[Tensor], [])
        return CausalState(memories, first, (shared + lengths)[:, None], no_paths(lengths), steps, 0)

    def step(self, state: CausalState, parents: Tensor, codes: Tensor) -> tuple[Tensor, CausalState]:
        memories, first, ends, paths, steps, level = state
        if level == 0:
            return first, CausalState(memories, first, ends, paths, steps, 1)
        paths, x = self.vocabulary.extend(paths, parents, self.vocabulary.tokens[level - 1][codes])
        turns, steps = turns_at(ends + (level - 1), self.frequencies, self.magnitude), list(steps)
        added: Tensor | None = None
        for layer, block in enumerate(self.blocks):
            steps.append(block.project(x, added, turns, self.heads))
            mixed = path_attention(steps[layer :: self.layers], paths[1], self.heads, memories[layer], self.scale, None)
            added = block.finish(x, mixed)
        logits = self.vocabulary.logits(x, added, level, codes.size(0))
        return logits, CausalState(memories, first, ends, paths, steps, level + 1)

    def verify(self, state: CausalState, parents: list[Tensor], codes: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for index in range(len(codes)):
            logits, state = self.step(state, parents[index], codes[index])
            found.append(logits)
        return found
