import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN

import tilewise_kernels as kernels

quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)
dtypes = st.sampled_from([torch.float32, torch.bfloat16])


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_rounded(got, exact, dtype):
    assert got.dtype == dtype
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance)


@quick
@given(
    st.lists(st.sampled_from([0, 1, 5]), max_size=2),
    st.sampled_from([1, 7, 576, 4096]),
    st.sampled_from([0, 1e-3, 1, 1e4]),
    dtypes,
)
def test_rms_norm_divides_by_the_root_mean_square(leading, width, size, dtype):
    x, weight = (noise(*leading, width, dtype=dtype) + 1) * size, noise(width + 1, dtype=dtype)[1:]
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight.double()
    assert_rounded(kernels.rms_norm(x, weight, 1e-5), exact, dtype)


@quick
@given(st.sampled_from([0, 1, 70]), st.sampled_from([1, 7, 576, 1152]), st.sampled_from([0, 1e-3, 1, 1e4]), dtypes)
def test_layer_norm_centres_each_row_and_divides_by_its_deviation(rows, width, size, dtype):
    x, (weight, bias) = (noise(rows, width, dtype=dtype) + 1) * size, noise(width, 2, dtype=dtype).T
    exact = F.layer_norm(x.double(), [width], weight.double(), bias.double(), 1e-5)
    assert_rounded(kernels.layer_norm(x, weight, bias, 1e-5), exact, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gate_is_right_where_its_exponential_overflows(dtype):
    gate = torch.tensor([-1e30, -1e4, -100, -88, 0, 88, 100, 1e4, 1e30] * 9, dtype=dtype)[None]
    got = kernels.gated_activation(torch.cat([gate, torch.ones_like(gate)], 1), "silu")
    assert_rounded(got, F.silu(gate.double()), dtype)


@pytest.mark.parametrize("activation", kernels.ACTIVATIONS)
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_the_gate_is_transformers_activation_of_the_first_half(activation, rows):
    x = noise(rows, 38)
    exact = ACT2FN[activation](x[:, :19].double()) * x[:, 19:]
    assert_rounded(kernels.gated_activation(x, activation), exact, torch.float32)
    assert torch.equal(x, noise(rows, 38))


@pytest.mark.parametrize("activation", kernels.ACTIVATIONS)
def test_an_activation_is_right_at_every_magnitude(activation):
    sizes = torch.cat([torch.linspace(0, 12, 5000), torch.logspace(-30, 30, 600)])
    y = torch.stack([sizes, -sizes])
    assert_rounded(kernels.finish(y, activation, None), ACT2FN[activation](y.double()), torch.float32)


@pytest.mark.parametrize("activation", [None, *kernels.ACTIVATIONS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("added", [None, (9, 70), (70,)], ids=str)
def test_finishing_applies_the_activation_and_then_adds_the_residual(activation, dtype, added):
    y, residual = noise(70, 9, dtype=dtype).T, added and noise(*added, dtype=dtype)
    exact = ACT2FN[activation or "linear"](y.double()) + (0 if residual is None else residual)
    assert_rounded(kernels.finish(y, activation, residual), exact, dtype)
    assert torch.equal(y, noise(70, 9, dtype=dtype).T)


@quick
@given(st.integers(0, 5), st.integers(1, 3), st.integers(1, 40), st.sampled_from([1.0, 1.19]), dtypes)
def test_rotation_turns_the_two_halves_as_complex_numbers(rows, heads, half, scale, dtype):
    x, angles = noise(rows, heads + 1, 2 * half, dtype=dtype)[:, 1:], noise(rows, half) * 1000
    turned = torch.complex(*x.double().chunk(2, -1)) * scale * torch.exp(1j * angles.double())[:, None]
    got = kernels.rotate(x, kernels.rotation(angles, dtype, scale))
    assert_rounded(got, torch.cat((turned.real, turned.imag), -1), dtype)


@quick
@given(st.integers(1, 5), st.integers(0, 9), st.integers(0, 9), dtypes)
def test_patches_are_what_a_convolution_reads(patch, taller, wider, dtype):
    tile = (noise(patch + taller, patch + wider, 3) * 999).long().to(torch.uint8)
    scale, shift = torch.tensor([0.01, 0.02, 0.03]), torch.tensor([-1.0, -2.0, -3.0])
    exact = F.unfold((tile * scale + shift).permute(2, 0, 1), patch, stride=patch).T
    assert torch.equal(kernels.patchify(tile, patch, scale, shift, dtype), exact.to(dtype))
