"""The Triton kernels against their references, which tests/publish/pretrained holds to `transformers`.

The contract tests run them at sizes within one tile, so these cross tiles. A GPU takes them in bfloat16 too.
"""

import pytest
import torch

from silvergrace.kernels.runtime.backend import running_on
from silvergrace.kernels.transformer import scaled_rows
from silvergrace.kernels.transformer.activation import activate
from silvergrace.kernels.transformer.code_logits import code_logits
from silvergrace.kernels.transformer.gained_norm import gained_norm
from silvergrace.kernels.transformer.path_attention import path_attention
from silvergrace.kernels.transformer.prompt_attention import Memory, attend_in_parts, prompt_attention
from silvergrace.kernels.transformer.scaled_rows import Rows, scaled_product, to_fp8

pytest.importorskip("triton")


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def random(request, device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device).to(request.param)


def assert_alike(operation, like):
    expected = operation()
    with running_on("triton"):
        found = operation()
    tolerance = 1e-4 if like.dtype == torch.float32 else 0.04
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("causal", [True, False], ids=["causal, with a start", "with a bias"])
def test_a_prompt_attends_to_itself(random, device, causal):
    qkv, lengths = random(2, 67, 5, 12), torch.tensor([67, 32], device=device)
    start, bias = (random(40, 2, 12), None) if causal else (None, random(3, 11).float())
    memory = Memory(qkv[:, :, 3:], lengths, start, torch.tensor([33, 0], device=device))
    assert_alike(lambda: prompt_attention(qkv[:, :, :3], memory, 0.3, causal, bias), qkv)


def test_beams_merge_their_own_tokens_with_runs_of_the_prompt_that_may_be_empty(random, device):
    tokens = 256 if device.type == "cuda" else 128
    steps, lengths = [random(2, 3, 8, 12), random(2, 9, 8, 12)], torch.tensor([tokens - 1, 1], device=device)
    paths = torch.stack([torch.randint(6, (2, 9)), torch.arange(18).view(2, 9)], 2).to(device)
    memory = Memory(random(2, tokens, 8, 12)[:, :, 4:], lengths, random(5, 4, 12), torch.tensor([5, 2], device=device))
    assert len(attend_in_parts(steps[1][:, :, :4], memory, 0.3, False, None, True).mixed) > 1
    assert_alike(lambda: path_attention(steps, paths, 4, memory, 0.3, None), steps[0])


@pytest.mark.parametrize(("rows", "width", "count"), [(1, 64, 300), (65, 40, 70), (129, 512, 1)])
def test_the_rest_of_the_vocabulary_is_one_column(random, device, rows, width, count):
    if width > 64 and device.type == "cpu":
        pytest.skip("needs a CUDA device, which alone has other tiles for it")
    x, weights, tokens = (
        random(rows, width) * width**-0.5,
        random(300, width),
        torch.randperm(300, device=device)[:count],
    )
    codes = torch.full([300], -1, device=device).index_put([tokens], torch.arange(count, device=device)).int()
    assert_alike(lambda: code_logits(x, weights, tokens, codes), x)
    expected = (x.float() @ weights.float().T).log_softmax(1)[:, tokens]
    found = code_logits(x, weights, tokens, codes).log_softmax(1)[:, :-1]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 if x.dtype == torch.float32 else 0.04)


@pytest.mark.parametrize("kind", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations(random, kind):
    x = random(2, 4100) * 3
    assert_alike(lambda: [activate(x, kind, gated, False).values for gated in (False, True)], x)


def test_rows_are_rounded_to_fp8_where_they_are_made(random, device, monkeypatch):
    x, gain = random(3, 80) * torch.tensor([[1e-3], [1], [1e4]], device=device).to(random(1).dtype), random(80).float()
    if device.type == "cpu":
        monkeypatch.setattr(scaled_rows, "has_tensor_cores", lambda kind, device: True)
        monkeypatch.setattr(torch, "float8_e4m3fn", torch.float32)  # the interpreter drops the carry when it rounds
    elif not scaled_rows.has_tensor_cores("fp8", device):
        pytest.skip("needs a card with FP8")
    for make in (lambda: gained_norm(x, None, gain, 1e-6, True), lambda: activate(x, "relu", True, True)):
        expected = make().values.float()
        with running_on("triton"):
            values, scales = make()
        assert ((values.float().abs().amax(1) - 448).abs() < 1e-3).all()
        assert ((values.float() * scales - expected).abs() <= expected.abs() * 0.07 + scales / 64).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 256])
def test_the_tensor_cores_give_the_product_of_the_reference(device, rows):
    x, weight, bias = (torch.randn(shape, device=device).bfloat16() for shape in ([rows, 64], [48, 64], [48]))
    codes, scales = to_fp8(weight / 8, torch.empty(0, dtype=torch.float8_e4m3fn))
    assert_alike(lambda: scaled_product(Rows(x, None), codes, scales.view(1, -1), bias), x)
