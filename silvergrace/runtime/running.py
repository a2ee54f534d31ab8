"""Passes that have been queued, and each request's part of what they give."""

from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor


class Hits(msgspec.Struct, gc=False):
    """One request's part of `Found`, without padding. These are views of its whole pass: copy what you keep."""

    rows: np.ndarray
    scores: np.ndarray
    sources: np.ndarray
    slots: np.ndarray | None  # the rows of `id_slots`
    estimates: np.ndarray | None = None  # [rows, the codec's estimates]
    cells: dict[str, np.ndarray] | None = None  # of the published columns that are among its fields


class Pass(NamedTuple):
    """One batch's results, in host memory that the device has written once it is `done`."""

    indices: list[int]  # of its requests, among those submitted together
    found: list[Tensor]  # the fields of `Found`, and any slots
    estimated: bool  # whether estimates follow each score
    columns: list[dict[str, int]]  # for each request, the place of its columns among `cells`; empty if none has any
    cells: Tensor | None  # [columns, B, k]
    done: torch.cuda.Event | None


class Running:
    """Requests that the device may still be working on. Dropping it does no harm."""

    def __init__(self, passes: list[Pass]) -> None:
        self._passes = passes

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return all(one.done is None or one.done.query() for one in self._passes)

    def wait(self) -> list[Hits]:
        """Each request's hits, in the order submitted. Other threads run meanwhile, and may submit."""
        hits: dict[int, Hits] = {}
        for one in self._passes:
            if one.done is not None:
                one.done.synchronize()
            rows, scores, sources, *slots = (tensor.numpy() for tensor in one.found)
            scores, estimates = (scores[:, :, 0], scores[:, :, 1:]) if one.estimated else (scores, None)
            cells = None if one.cells is None else one.cells.numpy()
            for row, (index, count) in enumerate(zip(one.indices, (rows >= 0).sum(1).tolist())):
                kept = row, slice(count)
                hits[index] = Hits(
                    rows[kept],
                    scores[kept],
                    sources[kept],
                    slots[0][kept] if slots else None,
                    None if estimates is None else estimates[kept],
                    None if cells is None else {name: cells[at, row, :count] for name, at in one.columns[row].items()},
                )
        return [hits[index] for index in range(len(hits))]
