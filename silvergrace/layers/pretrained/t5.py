"""T5: an encoder of the prompt, and a decoder that attends to it. Its scores have a relative bias, and no scale."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from silvergrace.kernels.transformer.gained_norm import gained_norm
from silvergrace.kernels.transformer.path_attention import path_attention
from silvergrace.kernels.transformer.prompt_attention import Memory, prompt_attention
from silvergrace.kernels.transformer.scaled_rows import Rows
from silvergrace.layers.dataclass_layer import dataclass_layer
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.layers.pretrained.dense import Dense, FeedForward, NormedDense
from silvergrace.layers.pretrained.vocabulary import TokenVocabulary, no_paths


class T5State(NamedTuple):
    """How far the decoder has come with a batch."""

    memories: list[Memory]  # of each of the decoder's layers
    paths: Tensor
    steps: list[Tensor]  # the queries, keys and values of each step, and in it of each layer


@dataclass_layer
class T5EncoderBlock(nn.Module):
    """One layer of the encoder."""

    qkv: NormedDense
    out: Dense
    feed_forward: FeedForward


@dataclass_layer
class T5DecoderBlock(nn.Module):
    """One layer of the decoder."""

    qkv: NormedDense
    out: Dense
    cross_q: NormedDense
    cross_kv: Dense
    cross_out: Dense
    feed_forward: FeedForward


class T5Decoder(nn.Module):
    """A `StepDecoder` of token ids, which describes its methods.

    `gain` is the encoder's last norm. `prompt_bias` is as `prompt_attention` takes it, and `step_bias` as
    `path_attention` does. The decoder's first input is the token `first_token`.
    """

    def __init__(
        self,
        vocabulary: TokenVocabulary,
        encoder: nn.ModuleList,
        gain: Tensor,
        blocks: nn.ModuleList,
        head: int,
        prompt_bias: Tensor,
        step_bias: Tensor,
        first_token: int,
    ) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.encoder = cast(list[T5EncoderBlock], encoder)
        self.gain = nn.Buffer(gain)
        self.blocks = cast(list[T5DecoderBlock], blocks)
        self.layers = len(blocks)
        self.heads = len(step_bias)
        self.head = head
        self.prompt_bias = nn.Buffer(prompt_bias)
        self.step_bias = nn.Buffer(step_bias)
        self.first_token = first_token

    def prefill(self, prompt: Prompt, rows: int) -> T5State:
        lengths, batch, x = prompt.lengths, prompt.lengths.size(0), self.vocabulary.embed(prompt.inputs)
        added: Tensor | None = None
        for block in self.encoder:
            qkv = self._by_head(block.qkv(x, added), batch)
            memory = Memory(qkv[:, :, self.heads :], lengths, None, lengths)
            mixed = prompt_attention(qkv[:, :, : self.heads], memory, 1.0, False, self.prompt_bias)
            added = block.feed_forward(x, block.out.add_to(x, Rows(mixed, None)))
        states = gained_norm(x, added, self.gain, self.vocabulary.epsilon, False)
        memories: list[Memory] = []
        for reader in self.blocks:
            memories.append(Memory(self._by_head(reader.cross_kv(states), batch), lengths, None, lengths))
        return T5State(memories, no_paths(lengths), torch.jit.annotate(list[Tensor], []))

    def step(self, state: T5State, parents: Tensor, codes: Tensor) -> tuple[Tensor, T5State]:
        level, batch, steps = state.paths.size(3), codes.size(0), list(state.steps)
        if level == 0:
            tokens = torch.full_like(codes, self.first_token, dtype=torch.int64)
        else:
            tokens = self.vocabulary.tokens[level - 1][codes]
        paths, x = self.vocabulary.extend(state.paths, parents, tokens)
        added: Tensor | None = None
        for layer, block in enumerate(self.blocks):
            steps.append(self._by_head(block.qkv(x, added), batch))
            mixed = path_attention(steps[layer :: self.layers], paths[1], self.heads, None, 1.0, self.step_bias)
            queries = self._by_head(block.cross_q(x, block.out.add_to(x, Rows(mixed, None))), batch)
            mixed = prompt_attention(queries, state.memories[layer], 1.0, False, None)
            added = block.feed_forward(x, block.cross_out.add_to(x, Rows(mixed, None)))
        return self.vocabulary.logits(x, added, level, batch), T5State(state.memories, paths, steps)

    def verify(self, state: T5State, parents: list[Tensor], codes: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for index in range(len(codes)):
            logits, state = self.step(state, parents[index], codes[index])
            found.append(logits)
        return found

    def _by_head(self, flat: Tensor, batch: int) -> Tensor:
        return flat.view(batch, -1, flat.size(1) // self.head, self.head)
