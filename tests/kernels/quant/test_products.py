"""Products with compressed weights, against float64."""

import pytest
import torch

from silvergrace.kernels.decode.beam_attention import beam_attention
from silvergrace.kernels.decode.cross_attention import cross_attention
from silvergrace.kernels.quant.fp8 import relu
from silvergrace.kernels.quant.fp8_fused import takes_fused
from silvergrace.kernels.quant.int4 import unpack_int4
from silvergrace.kernels.quant.int4_gemv import int4_gemv
from silvergrace.kernels.quant.rms_norm import rms_norm
from silvergrace.kernels.quant.sparse_product import takes_sparse
from silvergrace.kernels.runtime.backend import is_hopper
from silvergrace.publish.compression.packing import SPARSE_ROWS, Format, pack_linear, rounded, stored_bytes


def pruned(outputs, inputs, kept):
    """Some quads keep fewer, and the last row none."""
    weight = torch.randn(outputs, inputs + -inputs % 4).view(outputs, -1, 4)
    weight *= torch.rand_like(weight).argsort(2) < kept - (torch.rand(*weight.shape[:2], 1) < 0.1).int()
    weight[-1] *= outputs == 1
    return weight.flatten(1)[:, :inputs] / inputs**0.5


def assert_near(found, expected, tolerance=0.015):
    expected = expected.double().cpu()
    torch.testing.assert_close(
        found.double().cpu(), expected, rtol=tolerance, atol=tolerance * float(expected.square().mean().sqrt())
    )


@pytest.mark.parametrize("kept", [1, 2, 4])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"),
    [(1, 4, 32), (5, 164, 64), (4, 4128, 256), pytest.param(1030, 4096, 128, marks=pytest.mark.gpu)],
)
def test_int4(backend, device, kept, outputs, inputs, group):
    weight, format = pruned(outputs, inputs, kept), Format("int4", kept, group)
    x, bias = torch.randn(2, inputs).bfloat16(), torch.randn(outputs).bfloat16()
    packed, held = pack_linear(weight, None, format).to(device).packed(), rounded(weight, format)
    assert sum(part.nbytes for part in packed) == stored_bytes(weight.shape, format)
    assert (held - weight).abs().max() <= weight.abs().max() / 7.9
    assert not held[weight == 0].any()
    assert_near(unpack_int4(packed)[:outputs, :inputs], held, 0.008)
    assert_near(int4_gemv(x.to(device), packed, bias.to(device), outputs), x.double() @ held.double().T + bias)


def test_sparse_int4_takes_3_bits_a_weight_and_its_scale():
    assert 8 * stored_bytes((4096, 4096), Format("int4", 2, 128)) / 4096**2 == 3.125


@pytest.mark.parametrize(
    ("weights", "kept", "rows", "inputs"),
    [
        *[(weights, 2, rows, 18) for weights in ("plain", "fp8", "int4") for rows in (1, 5)],
        *[
            pytest.param(weights, kept, rows, 256, marks=pytest.mark.gpu)
            for weights in ("plain", "fp8", "int4")
            for kept, rows in [(4, 1), (1, 37), (2, SPARSE_ROWS)]
        ],
    ],
)
def test_every_use_of_a_projection_gives_its_product(backend, device, weights, kept, rows, inputs):
    outputs = 64 if inputs % 32 == 0 else 8  # tensor cores want whole tiles, and the interpreter few programs
    weight, x = pruned(outputs, inputs, kept), torch.randn(rows, inputs).bfloat16().to(device)
    format, bias = Format(weights, kept, 32, float(x.abs().max())), torch.randn(outputs).bfloat16()
    layer, biased = (pack_linear(weight, one, format).to(device) for one in (None, bias))
    exact = x.double()
    if weights == "fp8":
        x = relu(x, layer.input_scale)
        exact = (exact.relu().float() / layer.input_scale).to(torch.float8_e4m3fn).double() * layer.input_scale
    if backend == "triton" and rows == SPARSE_ROWS and weights == "plain":
        assert takes_sparse(x, layer.weight, layer.sparse_rows)
    expected = exact.cpu() @ rounded(weight, format).double().T
    out, residual = torch.empty(2, rows, outputs, dtype=torch.bfloat16, device=device).fill_(1)
    layer.into(x, out)
    added = layer.add_to(residual, x)
    tolerance = 0.05 if weights == "fp8" else 0.02  # an input that falls between two FP8 numbers may go either way
    assert_near(layer(x), expected, tolerance)
    assert_near(out, expected, tolerance)
    assert_near(residual if added is None else residual + added, expected + 1, tolerance)
    assert_near(biased.activated(x, 0.0), (expected + bias).relu(), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_kernels_before_an_fp8_product_scale_and_saturate(backend, device):
    x, scale = torch.randn(66, 192, device=device).bfloat16(), 0.003
    paths, lengths = torch.randint(66, (2, 33, 2), device=device), torch.tensor([5, 33], device=device)
    for kernel in (
        lambda scale: rms_norm(x, 1e-6, scale),
        lambda scale: relu(x.clone(), scale),
        lambda scale: beam_attention(x[:2], x, paths, 2, scale),
        lambda scale: cross_attention(x[:, :96], x.view(2, 33, 192), lengths, 2, scale),
    ):
        expected = (kernel(0.0).float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert kernel(scale).dtype == expected.dtype
        assert (kernel(scale).float() == expected.float()).float().mean() > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 512), (272, 80)])
def test_a_large_fp8_product_adds_and_activates_as_the_separate_steps_do(backend, device, outputs, inputs):
    x, bias = torch.randn(30_001, inputs, device=device).bfloat16(), torch.randn(outputs).bfloat16()
    weight, format = pruned(outputs, inputs, 4), Format("fp8", 4, 32, 5.0)
    layer, biased = (pack_linear(weight, one, format).to(device) for one in (None, bias))
    x, residual = relu(x, layer.input_scale), torch.randn(len(x) + 1, outputs, device=device).bfloat16()
    assert takes_fused(x, layer.codes) == is_hopper(device)
    expected, beyond = residual[:-1] + layer(x), residual[-1].clone()
    added = layer.add_to(residual[:-1], x)
    assert_near(residual[:-1] if added is None else residual[:-1] + added, expected)
    assert torch.equal(residual[-1], beyond)
    found, expected = biased.activated(x, 0.005).float(), relu(biased(x), 0.005).float()
    assert expected.max() == 448
    assert (found == expected).float().mean() > 0.98
    torch.testing.assert_close(found, expected, rtol=0.13, atol=4)
