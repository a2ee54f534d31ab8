"""What the steps of the pipeline give one another."""

from typing import NamedTuple

from torch import Tensor

from silvergrace.kernels.decode.beams import Beams
from silvergrace.kernels.quant.int8 import Boosts
from silvergrace.kernels.select.top_k import Top
from silvergrace.layers.codec.batch import Found
from silvergrace.layers.generative.decoder_interface import Prompt
from silvergrace.layers.towers.encoder import Encoding


class Budgets(NamedTuple):
    """How many candidates each request [B] may have: in all, and from each retriever."""

    most: int  # C
    whole: Tensor
    searched: Tensor
    decoded: Tensor


class User(NamedTuple):
    """What the layers know of each request's user. Without our encoder, its lengths and states mean nothing."""

    history: Tensor  # [B, T, D]
    lengths: Tensor  # [B]
    encoding: Encoding


class Trace(NamedTuple):
    """What each step gave. Serving takes the results, and `explain` reads the rest."""

    user: User
    budgets: Budgets
    searches: list[Top]  # by the main query, and then by any others
    levels: list[Beams]
    decoded: Top | None
    candidates: Found  # [B, C], with their last scores
    kept: Tensor  # their rows, with -1 for those over a cap
    results: Found
    boosts: Boosts | None
    steering: Tensor  # the queries that the main search used
    prompt: Prompt | None
    planes: Tensor | None  # of the boosts that steered the beam
    estimates: Tensor | None  # [B, C, 2 + tasks] of the candidates, as `TaskHeads` gives them
