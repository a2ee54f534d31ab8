"""The tensors that enter and leave the pipeline.

Shapes, here and throughout: B requests, N items, D the width of a retrieval vector, E a model's width, T history,
S the encoder's states (T + 1), F a user's feature ids, M beams or other Semantic IDs of one request, L their levels,
V one level's vocabulary, H heads, C candidates, NW words in a bitmap over the items. Other sizes are named.
A row is an item's place in the order of the IVF lists.
"""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Requests as tensors. `describe_forward` says what each holds."""

    k: Tensor
    decode: Tensor
    search: Tensor
    rank: Tensor
    cap: Tensor
    cap_column: Tensor
    estimates: Tensor
    has_candidates: Tensor
    has_vector: Tensor
    vector: Tensor
    history: Tensor
    features: Tensor
    tokens: Tensor
    exclude: Tensor
    candidates: Tensor
    values: Tensor
    number_slots: Tensor
    numbers: Tensor
    filter: Tensor


class Stages(NamedTuple):
    """The most that any request of a batch asks for. With the batch's shapes, it fixes every shape in the pipeline."""

    k: int
    decode: bool
    search: bool
    rank: bool
    cap: bool
    candidates: bool = False
    beam: int = 0  # the least width of the beam, where it alone must reach every candidate; or 0
    estimates: bool = False


class Found(NamedTuple):
    """The items found for each request. Empty places come last."""

    rows: Tensor
    scores: Tensor  # [B, k], or with estimates [B, k, 2 + tasks]: the score, `relevance` and each task's chance
    sources: Tensor


def describe_forward() -> dict[str, dict[str, str]]:
    """What the manifest says of each tensor. A width of * is any of at least 1, padded with -1."""
    return {
        "batch": {
            "k": "int32 [B]: results wanted; a request with k below 1 is padding",
            "decode": "int32 [B]: 1 in the modes generative and hybrid, else 0",
            "search": "int32 [B]: 1 in the modes ann and hybrid, else 0",
            "rank": "int32 [B]: 1 to use the ranker, else 0",
            "cap": "int32 [B]: the most results that may share a value of `cap_column`; below 1 for no cap",
            "cap_column": "int32 [B]: the column's place among those that a filter may name",
            "estimates": "int32 [B]: 1 to be given `relevance` and the tasks' chances",
            "has_candidates": "int32 [B]: 1 where only `candidates` may be returned",
            "has_vector": "int32 [B]: 1 where `vector` replaces the encoder's",
            "vector": "float32 [B, D]",
            "history": "int32 [B, *]: rows of items or of former items, oldest first",
            "features": "int32 [B, *]: ids of the encoder's user features",
            "tokens": "int32 [B, *]: from the tokenizers of your own encoder and ranker, and then any prompt",
            "exclude": "int32 [B, *]: rows of items",
            "candidates": "int32 [B, *]: rows of items",
            "values": "int32 [B, *]: ids of the user's values that rules name",
            "number_slots": "int32 [B, *]: the attribute of each of `numbers`; slot 0 is the time",
            "numbers": "float64, shaped as `number_slots`",
            "filter": "int32 [B, *]: the compiled filter, with the excluded campaigns and advertisers",
        },
        "found": {
            "rows": "int64 [B, greatest k]: rows of items, best first, then -1",
            "scores": "float32, shaped as `rows`, then -inf; if a request has `estimates`, each is followed by them",
            "sources": "int8, shaped as `rows`: 1 ann, 2 generative, 3 both",
        },
    }
