import pytest
import torch

from silvergrace.kernels.select.cap import over_cap


@pytest.mark.parametrize("size", [1, 2, 33, 300])
def test_a_candidate_is_over_when_enough_of_its_group_are_ahead(size, device):
    torch.manual_seed(size)
    limits = torch.tensor([-1, 0, 1, 2, 5, size, size + 1], dtype=torch.int32)
    groups, scores = torch.randint(-2, 4, (7, size), dtype=torch.int32), torch.randint(5, (7, size)).float()
    earlier = torch.ones(size, size, dtype=torch.bool).tril(-1)
    ahead = (scores[:, None] > scores[:, :, None]) | ((scores[:, None] == scores[:, :, None]) & earlier)
    rivals = (ahead & (groups[:, None] == groups[:, :, None])).sum(2)
    expected = ((rivals >= limits[:, None]) & (groups >= 0) | (groups == -2)) & (limits[:, None] > 0)
    assert torch.equal(over_cap(groups.to(device), scores.to(device), limits.to(device)).cpu(), expected)
