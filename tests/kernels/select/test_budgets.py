import pytest
import torch

from silvergrace.kernels.select.budgets import scale_counts


@pytest.mark.parametrize(("factor", "expected"), [(1, [0, 0, 4, 4, 5, 9]), (3, [0, 0, 4, 6, 9, 9])])
def test_counts_are_scaled_within_bounds_and_padding_gets_none(backend, device, factor, expected):
    scaled = scale_counts(torch.tensor([-1, 0, 1, 2, 5, 10], dtype=torch.int32, device=device), factor, 4, 9)
    assert (scaled.tolist(), scaled.dtype) == (expected, torch.int32)
