import weakref
from functools import cache
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN

import tilewise_kernels as kernels
from tilewise_kernels import cpu, onednn
from tilewise_kernels.llvm import compiler, dense

AVX2_PRODUCT = cache(dense.product.__wrapped__)
x86_only = pytest.mark.skipif(not cpu.is_x86(), reason="oneDNN is used on x86-64 only")


@pytest.fixture
def unchecked():
    onednn._works.cache_clear()
    yield
    onednn._works.cache_clear()


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    rows=st.sampled_from([0, 1, 2, 7, 31, 65, 203]),
    inputs=st.sampled_from([1, 3, 64, 147]),
    outputs=st.sampled_from([1, 17, 64, 130]),
    biased=st.booleans(),
    then=st.sampled_from([None, "residual", *kernels.ACTIVATIONS]),
    strided=st.booleans(),
    packed=st.sampled_from([None, "default", "oneDNN"]),
    threads=st.integers(1, 5),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_linear_is_the_product_then_the_activation_or_the_residual(
    rows, inputs, outputs, biased, then, strided, packed, threads, dtype
):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape, scale=1.0):
        values = (torch.randn(*shape, 2, generator=generator) * scale).to(dtype)[..., 0]
        return values if strided else values.contiguous()

    x, weight, residual = noise(rows, inputs), noise(outputs, inputs, scale=inputs**-0.5), noise(rows, outputs)
    bias = noise(outputs) if biased else None
    before = x.clone(), residual.clone()
    with patch.object(dense, "pays", dense.pays if packed == "default" else lambda weight: False):
        prepared = kernels.pack_weight(weight, bias) if packed else kernels.PackedWeight(weight, bias)

    exact = x.double() @ weight.double().T + (bias if biased else 0)
    with patch.object(compiler, "threads_for", lambda work: threads):
        if then == "residual":
            got, exact = kernels.linear(x, prepared, residual=residual), exact + residual
        else:
            got, exact = kernels.linear(x, prepared, then), ACT2FN[then or "linear"](exact)

    assert got.dtype == dtype
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close((x, residual), before, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 2, 4, 5, 13, 200])
def test_the_product_is_right_in_the_registers_of_avx2(rows, monkeypatch):
    monkeypatch.setattr(compiler, "target", lambda: compiler.Target(8, 16, False))
    monkeypatch.setattr(dense, "product", AVX2_PRODUCT)
    x, weight, bias = torch.randn(rows + 42, 100, generator=torch.manual_seed(0)).split((rows, 41, 1))
    exact = ACT2FN["silu"](x.double() @ weight.double().T / 8 + bias[0, :41])
    torch.testing.assert_close(dense.Product(weight / 8, bias[0, :41])(x, "silu", None), exact.float())


@x86_only
@pytest.mark.parametrize("target", [(16, 32, False), (8, 16, False), (4, 32, False)])
def test_float32_weights_that_bfloat16_holds_take_half_the_memory_and_give_the_same_bits(target, monkeypatch):
    monkeypatch.setattr(compiler, "target", lambda: compiler.Target(*target))
    monkeypatch.setattr(dense, "product", cache(dense.product.__wrapped__))
    x, weight = torch.randn(290, 1000, generator=torch.manual_seed(0)).split((203, 87))
    weight = weight.bfloat16().float()
    packed, whole = kernels.pack_weight(weight, None), dense.Product(weight, None)
    assert packed.matrix.nbytes < 0.51 * whole.nbytes
    for rows in (1, 5, 203):
        assert kernels.linear(x[:rows], packed).equal(whole(x[:rows], None, None))
    weight[40, 500] = 1 + 2**-20
    assert kernels.pack_weight(weight, None).matrix.nbytes == whole.nbytes


def test_an_activation_with_a_residual_is_refused():
    with pytest.raises(ValueError, match="'relu' and a residual"):
        kernels.linear(torch.ones(1, 2), kernels.pack_weight(torch.eye(2), None), "relu", torch.ones(1, 2))


def test_meta_weights_give_meta_results():
    weight = kernels.pack_weight(torch.empty(5, 3, device="meta"), torch.empty(5, device="meta"))
    y = kernels.linear(torch.empty(2, 3, device="meta"), weight, "gelu")
    assert (y.shape, y.device.type) == ((2, 5), "meta")


@x86_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_packed_and_their_plain_memory_is_let_go(dtype):
    if dtype == torch.bfloat16 and not kernels.has_fast_bfloat16():
        pytest.skip("this processor has no bfloat16")
    weight = torch.nn.Parameter(torch.ones(8, 8, dtype=dtype))
    memory = weakref.ref(weight.untyped_storage())
    packed = kernels.pack_weight(weight, None)
    del weight
    assert not isinstance(packed.matrix, torch.Tensor) or packed.matrix.is_mkldnn
    assert memory() is None


@x86_only
@pytest.mark.parametrize("broken", [lambda x, *_: torch.zeros(len(x), 40), lambda *_: torch.ops.mkldnn.absent])
def test_a_private_operation_that_is_wrong_or_absent_is_not_used(broken, monkeypatch, unchecked):
    monkeypatch.setattr(dense, "pays", lambda weight: False)
    monkeypatch.setattr(onednn, "product", broken)
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(kernels.linear(x, kernels.pack_weight(torch.eye(3), None)), x)


@pytest.mark.parametrize(
    ("features", "fast"),
    [
        ("avx512_bf16", True),
        ("amx_bf16", True),
        ("bf16", True),
        ("avx2", True),
        ("avx2 avx512_f", False),
        ("avx", False),
    ],
)
def test_bfloat16_counts_as_fast_where_it_is_native_or_has_the_kernels_of_avx2(features, fast, monkeypatch):
    capabilities = {"avx512_bf16": False} | dict.fromkeys(features.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert kernels.has_fast_bfloat16() is fast


@pytest.mark.parametrize("threads", [1, 2, 8, 12, 16, 32, 64])
@pytest.mark.parametrize("most", [96, 1024])
def test_few_threads_copy_the_same_rows_of_a_tile(threads, most):
    _, parts = dense._cut(1024, threads, most)
    assert parts <= max(1, threads // 16)
