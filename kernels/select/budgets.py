"""How many items each request is given, from how many it wants."""

import numpy as np
import torch
from torch import Tensor

from silvergrace.kernels.runtime.backend import use_numba
from silvergrace.kernels.runtime.numba_compiler import array_of, compiled


def scale_counts(counts: Tensor, factor: int, least: int, most: int) -> Tensor:
    """Each of `counts` [B] times `factor`, kept from `least` to `most`. A count below 1 gives 0."""
    if not torch.jit.is_scripting():
        if use_numba():  # after a scan has emptied the caches, each of torch's operations takes tens of microseconds
            return torch.from_numpy(_scale_counts(array_of(counts), factor, least, most))
    return (counts if factor == 1 else counts * factor).clamp(least, most) * (counts > 0)


@compiled
def _scale_counts(counts: np.ndarray, factor: int, least: int, most: int) -> np.ndarray:
    scaled = np.empty_like(counts)
    for at in range(len(counts)):
        scaled[at] = min(max(counts[at] * factor, least), most) if counts[at] > 0 else 0
    return scaled
