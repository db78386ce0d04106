import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN

import tilewise_kernels as kernels
from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler, dense, fixed

AVX2 = compiler.has_avx2_registers()
pytestmark = pytest.mark.skipif(not (compiler.target().pairs or AVX2), reason="needs AVX-512 BF16, or AVX2")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def multiply(x, weight, bias=None, activation=None, residual=None):
    return dense.Product(weight, bias, fixed.FixedTile)(x, activation, residual)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    rows=st.sampled_from([0, 1, 4, 5, 11, 203]),
    inputs=st.sampled_from([1, 32, 64, 96, 147, 1200]),  # sets of three lines with every remainder, and two spans
    outputs=st.sampled_from([1, 32, 130]),
    then=st.sampled_from([None, "residual", "gelu_new"]),
    threads=st.integers(1, 5),
)
def test_it_is_the_product_then_the_activation_or_the_residual(rows, inputs, outputs, then, threads):
    x, weight = noise(rows, inputs), noise(outputs, inputs, seed=1) / inputs**0.5
    bias, residual = noise(outputs, seed=2), noise(rows, outputs, seed=3)
    exact = x.double() @ weight.double().T + bias
    with patch.object(compiler, "threads_for", lambda work: threads):
        if then == "residual":
            got, exact = multiply(x, weight, bias, residual=residual), exact + residual
        else:
            got, exact = multiply(x, weight, bias, then), ACT2FN[then or "linear"](exact)
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=2**-8)


@pytest.mark.parametrize("inputs", [768, 1152, 12_800])
@pytest.mark.parametrize("outlier", [1, 1000])
def test_it_adds_little_to_the_error_of_rounding_the_exact_result(inputs, outlier):
    x, weight = noise(40, inputs), noise(64, inputs, seed=1)
    x[:, 5] *= outlier
    exact = x.double() @ weight.double().T
    assert (multiply(x, weight) - exact).norm() < 1.15 * (exact.bfloat16() - exact).norm()


@pytest.mark.parametrize("inputs", [3, 96, 1152, 6144])
def test_rows_that_are_parallel_or_all_in_one_value_do_not_overflow(inputs):
    rows = torch.cat([torch.ones(1, inputs), torch.eye(inputs)[[0, 1, 32 % inputs, -1]], noise(3, inputs)])
    rows = torch.cat([rows, -rows]).bfloat16()
    exact, norms = rows.double() @ rows.double().T, rows.double().norm(dim=1)
    assert ((multiply(rows, rows) - exact).abs() <= 2**-7 * norms.outer(norms)).all()


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40, 0, math.inf, math.nan])
def test_a_row_has_a_scale_of_its_own_and_leaves_the_others_alone(factor):
    x, weight = noise(23, 200), noise(40, 200, seed=1)
    expected = multiply(x, weight)
    x[7] *= factor
    expected[7] *= factor if math.isfinite(factor) else math.nan
    torch.testing.assert_close(multiply(x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("many_rows", "zen", "used"), [(True, True, True), (False, True, AVX2), (True, False, AVX2)])
def test_it_is_used_only_where_it_is_fast(many_rows, zen, used, monkeypatch):
    monkeypatch.setattr(cpu, "is_zen", lambda: zen)
    monkeypatch.setattr(cpu, "has_amx", lambda: False)
    packed = kernels.pack_weight(noise(32, 64), None, many_rows=many_rows)
    assert issubclass(packed.matrix._tile, fixed.FixedTile) is used


def test_the_kernels_compiled_ahead_are_those_that_a_tower_and_a_decoder_call():
    kernels.compile_common(torch.bfloat16)
    compiled, weight = dense.product.cache_info().misses, noise(2048, 64)
    for rows, activation in [(1, None), (576, None), (576, "gelu_pytorch_tanh")]:
        kernels.linear(noise(rows, 64), kernels.pack_weight(weight, None, many_rows=rows > 1), activation)
    assert dense.product.cache_info().misses == compiled


@pytest.mark.parametrize("outlier", [100, 10_000])
@pytest.mark.parametrize(("weakness", "bound"), [(7, 0.005), (100, 0.002), (10_000, 0.002), (math.inf, 0.002)])
def test_a_huge_input_that_the_layer_all_but_ignores_does_not_drown_the_others(outlier, weakness, bound):
    x, weight = noise(40, 1152), noise(256, 1152, seed=1)
    x[:, 5] *= outlier
    weight[:, 5] /= weakness
    exact = x.double() @ weight.double().T
    got = kernels.linear(x, kernels.pack_weight(weight, None, many_rows=True))
    assert (got - exact).norm() < bound * exact.norm()
