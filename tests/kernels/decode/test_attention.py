"""The attention kernels against float64. Triton's interpreter has no bfloat16 arithmetic, so that needs a GPU."""

import pytest
import torch

from silvergrace.kernels.decode.beam_attention import beam_attention
from silvergrace.kernels.decode.cross_attention import Tiles, choose_tiles, cross_attention
from silvergrace.kernels.runtime import backend as kernels
from tests.kernels.cards import CARDS

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
SHAPES = [  # batch, beams, heads, head width
    (1, 1, 1, 1),
    (2, 17, 3, 20),
    (3, 65, 2, 16),
    *(
        pytest.param(*shape, marks=pytest.mark.gpu)
        for shape in [(16, 1023, 16, 128), (128, 130, 8, 64), (7, 513, 4, 32), (5, 77, 2, 256), (33, 16, 5, 96)]
    ),
]


def assert_near(found, expected):
    tolerance = 1e-4 if found.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found.double(), expected.reshape(found.shape), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(("batch", "beams", "heads", "head"), SHAPES)
def test_beam_attention(backend, device, dtype, length, batch, beams, heads, head):
    first, cache = (torch.randn(rows, 3 * heads * head).to(device, dtype) for rows in (batch, 2 * beams))
    paths = torch.randint(2 * beams, (batch, beams, length), device=device)
    paths[:, ::3, :-1], paths[:, 1::5] = -1, -1
    rows = torch.cat([first[:, None, None].expand(-1, beams, 1, -1), cache[paths]], 2)
    queries, keys, values = rows.double().unflatten(3, (3, heads, head)).unbind(3)
    absent = torch.nn.functional.pad(paths < 0, [1, 0])[..., None, None]
    weights = ((queries[:, :, -1:] * keys).sum(4, keepdim=True) / head**0.5).masked_fill(absent, -torch.inf).softmax(2)
    assert_near(beam_attention(first, cache, paths, heads), (weights * values).sum(2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("states", [1, 31, 129])
@pytest.mark.parametrize(("batch", "beams", "heads", "head"), SHAPES)
def test_cross_attention(backend, device, dtype, states, batch, beams, heads, head):
    assert_attends(device, dtype, states, batch, beams, heads, head)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("states", [33, 48, 49, 65, 144, 145])
def test_cross_attention_to_a_few_states_more_than_a_power_of_two(backend, device, dtype, states):
    assert_attends(device, dtype, states, 5, 65, 2, 16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head", [128, 200, 512, 1030])
@pytest.mark.parametrize("arch", [80, 86])
def test_cross_attention_in_the_tiles_of_a_smaller_card(device, monkeypatch, dtype, head, arch):
    pytest.importorskip("triton")
    shared = min(card.shared_memory for card in (CARDS[arch], kernels.card_of(device)) if card)
    monkeypatch.setattr(kernels, "card_of", lambda device: CARDS[arch]._replace(shared_memory=shared))
    with kernels.running_on("triton"):
        assert_attends(device, dtype, 129, 2, 33, 1, head)


@pytest.mark.parametrize(
    ("arch", "dtype", "head", "beams", "states", "tiles"),
    [
        # Those with which the benchmarks were tuned.
        (90, torch.float32, 32, 256, 31, (64, 32, 1)),
        (90, torch.float32, 256, 1024, 31, (64, 32, 1)),
        (90, torch.bfloat16, 128, 1, 16, (16, 16, 2)),
        (90, torch.bfloat16, 64, 1024, 129, (64, 128, 3, 16)),
        (90, torch.bfloat16, 64, 1024, 80, (64, 64, 3, 16)),
        (90, torch.bfloat16, 64, 1024, 81, (64, 128, 3)),
        (90, torch.bfloat16, 128, 1024, 1025, (64, 128, 2)),
        (90, torch.bfloat16, 256, 1024, 1025, (64, 32, 2)),
        (90, torch.bfloat16, 512, 1024, 31, (64, 32, 2)),
        (86, torch.bfloat16, 128, 1024, 1025, (64, 128, 1)),
        (86, torch.float32, 256, 1024, 16, (16, 16, 1)),
        (90, torch.bfloat16, 8192, 1, 2, None),
    ],
)
def test_a_card_gets_the_fastest_tiles_that_fit(monkeypatch, arch, dtype, head, beams, states, tiles):
    pytest.importorskip("triton")
    monkeypatch.setattr(kernels, "card_of", lambda device: CARDS[arch])
    queries, memory = (torch.empty(size, dtype=dtype, device="meta") for size in [(beams, head), (1, states, 2 * head)])
    assert choose_tiles(queries, memory, 1) == (tiles and Tiles(*tiles))


def assert_attends(device, dtype, states, batch, beams, heads, head):
    queries = torch.randn(batch, beams, heads, head, device=device).to(dtype)
    memory = torch.randn(batch, states, 2, heads, head, device=device).to(dtype)
    lengths = torch.tensor([states, *torch.randint(1, states + 1, (batch - 1,))], device=device)
    scores = torch.einsum("bmhd,bshd->bmhs", queries.double(), memory[:, :, 0].double()) / head**0.5
    unseen = torch.arange(states, device=device) >= lengths[:, None, None, None]
    expected = torch.einsum(
        "bmhs,bshd->bmhd", scores.masked_fill(unseen, -torch.inf).softmax(3), memory[:, :, 1].double()
    )
    assert_near(cross_attention(queries.view(batch * beams, -1), memory.flatten(2), lengths, heads), expected)
