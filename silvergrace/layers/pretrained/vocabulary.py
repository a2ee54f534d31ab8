"""A pretrained decoder's two ends: from tokens to its input, and from its output to the logits of a level's codes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.kernels.decode.beam_paths import extend_paths
from silvergrace.kernels.transformer.code_logits import code_logits
from silvergrace.kernels.transformer.gained_norm import gained_norm
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class TokenVocabulary(nn.Module):
    """The embeddings, the last norm and the head. A level's codes number some of the tokens, in the order of their ids.

    The decoder works in the embeddings' type on a GPU. On a CPU it works in float32, which there is the faster too.
    """

    embeddings: Tensor  # [vocabulary, E]
    head: Tensor | None  # None where it is tied to the embeddings
    gain: Tensor
    epsilon: float
    tokens: Tensor  # int64 [L, V]: each code's token
    code_of: Tensor  # int32 [L, vocabulary]: each token's code, or -1

    def embed(self, tokens: Tensor) -> Tensor:
        """The inputs [rows, E] for `tokens` of any shape."""
        return self._working(F.embedding(tokens.flatten(), self.embeddings))

    def extend(self, paths: Tensor, parents: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The paths of beams that add `tokens` [B, M] to their `parents`, and their inputs. Rows count from 0."""
        paths, x = extend_paths(paths, parents.long(), tokens, self.embeddings, 0, 0, tokens.size(1))
        return paths, self._working(x)

    def logits(self, residual: Tensor, added: Tensor | None, level: int, batch: int) -> Tensor:
        """A step's logits [B, M, V + 1] from its last layer's output."""
        x, head = gained_norm(residual, added, self.gain, self.epsilon, False).values, self.head
        logits = code_logits(x, self.embeddings if head is None else head, self.tokens[level], self.code_of[level])
        return logits.view(batch, -1, logits.size(1))

    def _working(self, x: Tensor) -> Tensor:
        return x.float() if x.is_cpu else x


def no_paths(lengths: Tensor) -> Tensor:
    """The paths of each request's one beam before it has a token."""
    return torch.empty([2, lengths.size(0), 1, 0], dtype=torch.int64, device=lengths.device)
