"""Encoded requests as a `Batch`, for hosts that have only torch."""

import torch
from torch import Tensor

from silvergrace.layers.codec.batch import Batch
from silvergrace.layers.codec.requests import Encoded


def as_vector(vector: Tensor | list[float] | None) -> Tensor | None:
    given: Tensor | None = None
    if isinstance(vector, Tensor):
        given = vector.float()
    elif vector is not None:
        given = torch.tensor(vector, dtype=torch.float32)
    return given


def collate(requests: list[Encoded], width: int, least: list[int], device: torch.device) -> Batch:
    """One batch of vectors `width` wide, whose history, features and tokens are padded to the `least` widths."""
    flags: list[list[int]] = []
    vectors = torch.zeros([len(requests), width], dtype=torch.float32)
    numbers = torch.zeros([len(requests), max([len(one.numbers) for one in requests])], dtype=torch.float64)
    for row, one in enumerate(requests):
        vector = one.vector
        steps = [one.k, int(one.decode), int(one.search), int(one.rank), one.cap, one.cap_column]
        flags.append(steps + [int(one.estimates), int(one.has_candidates), 0])
        if vector is not None:
            vectors[row] = vector.detach()
            flags[row][-1] = 1
        for place, number in enumerate(one.numbers):
            # Scripted, torch.tensor rounds to float32 whatever its dtype, which would move a time by a minute.
            numbers[row, place].fill_(number)
    scalars = [column.clone(memory_format=torch.contiguous_format) for column in _rows(flags, 1, device).unbind(1)]
    return Batch(
        scalars[0],
        scalars[1],
        scalars[2],
        scalars[3],
        scalars[4],
        scalars[5],
        scalars[6],
        scalars[7],
        scalars[8],
        vectors.to(device),
        _rows([one.history for one in requests], least[0], device),
        _rows([one.features for one in requests], least[1], device),
        _rows([one.tokens for one in requests], least[2], device),
        _rows([one.exclude for one in requests], 1, device),
        _rows([one.candidates for one in requests], 1, device),
        _rows([one.values for one in requests], 1, device),
        _rows([one.number_slots for one in requests], 1, device),
        numbers.to(device),
        _rows([one.filter for one in requests], 1, device),
    )


def _rows(lists: list[list[int]], least: int, device: torch.device) -> Tensor:
    width = max([least] + [len(values) for values in lists])
    return torch.tensor([values + [-1] * (width - len(values)) for values in lists], dtype=torch.int32, device=device)
