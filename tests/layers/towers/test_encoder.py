import pytest
import torch

from silvergrace.layers.towers.encoder import UserEncoder
from tests.scripting import reloaded


@pytest.fixture
def encoder(device):
    torch.manual_seed(0)
    return UserEncoder(12, 16, 2, 2, max_history=6, feature_count=5, input_dropout=0.5, dropout=0.3).eval().to(device)


@pytest.fixture
def batch(device):
    history = torch.randn(4, 6, 12, generator=torch.Generator().manual_seed(1))
    lengths = torch.tensor([0, 1, 4, 6])
    history[torch.arange(6) >= lengths[:, None]] = 1e30
    features = torch.tensor([[-1, -1], [0, 4], [3, -1], [-1, -1]])
    return history.to(device), lengths.to(device), features.to(device)


def test_a_request_is_encoded_alike_alone_and_in_a_padded_batch(encoder, batch, device):
    history, lengths, features = batch
    together = encoder(*batch)
    assert together.states.isfinite().all()
    for layer in (encoder, reloaded(encoder, device)):
        for row, length in enumerate(lengths.tolist()):
            own = features[row][features[row] >= 0]
            states, last, query = layer(history[None, row, :length], lengths[None, row], own[None])
            torch.testing.assert_close(states[0], together.states[row, : length + 1], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(last[0], together.states[row, length], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(query[0], together.query[row], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(layer(*batch, True)[1:], together[1:], atol=1e-4, rtol=1e-4)


def test_a_state_does_not_see_later_items(encoder, batch):
    history, lengths, features = batch
    changed = history.clone()
    changed[3, 4] = -changed[3, 4]
    before, after = (encoder(items, lengths, features).states[3] for items in (history, changed))
    assert torch.equal(before[:5], after[:5])
    assert not torch.allclose(before[6], after[6])


def test_the_values_of_a_list_weigh_as_much_as_one(device):
    layer = UserEncoder(4, 4, 1, 1, 3, 5, 0.0, 0.0, torch.tensor([-1, 0, 0, 0, 0, 1], dtype=torch.int32)).to(device)
    with torch.no_grad():
        layer.features[1:5] = layer.features[5] / 2
    features = torch.tensor([[0, 1, 2, 3], [4, -1, -1, -1]], device=device)
    listed, single = layer(torch.zeros(2, 1, 4, device=device), features.new_zeros(2), features).query
    torch.testing.assert_close(listed, single)
