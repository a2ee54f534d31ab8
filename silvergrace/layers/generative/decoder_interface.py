"""What the beam search asks of a decoder. tests/layers/generative/test_decoder_interface.py holds each one to it."""

from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

State = TypeVar("State")


class Prompt(NamedTuple):
    """What a decoder is told of each request."""

    inputs: Tensor  # the encoder's states [B, S, any], or token ids [B, S]
    lengths: Tensor  # [B], at least 1: the inputs after so many are padding
    last: Tensor  # [B, any]: the encoder's last state, or [B, 1]: how many tokens of a fixed start precede the ids


class StepDecoder(Protocol[State]):
    """A module that predicts the codes of Semantic IDs, level by level, for all the beams of a batch.

    Column c of a level's logits is its code c, and the search takes a softmax over all the columns. Those past the
    level's codes are never chosen, so one more, with the log-sum-exp of the rest, stands for any larger vocabulary.

    The state is the decoder's own, of any type that TorchScript has. It may be used again, as both branches of a
    captured decision use it, and that spoils the states which came from it before. The methods must be scriptable and
    exportable: they read no tensor on the host, and the shapes that they give follow from those that they are given.
    """

    def prefill(self, prompt: Prompt, rows: int) -> State:
        """Reads the prompt, once for all beams. The steps after the first will have at most `rows` beams in all."""

    def step(self, state: State, parents: Tensor, codes: Tensor) -> tuple[Tensor, State]:
        """The logits [B, M, V] of the next code, for beams that each add `codes` [B, M] to `parents` of the last step.

        The first step is the root's: its one beam has no prefix, and its parent and code are 0.
        """

    def verify(self, state: State, parents: list[Tensor], codes: list[Tensor]) -> list[Tensor]:
        """The logits that `step` would give at each of the levels that are left, if it can from one pass."""
