"""The integer kernels for AVX2. A processor with wider registers runs them too, told to leave those alone."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import tilewise_kernels as kernels
from tilewise_kernels.llvm import compiler, dense, fixed, flash
from tilewise_kernels.llvm.rounded_queries import FixedQueries
from tilewise_kernels.llvm.strassen import StrassenTile
from tilewise_kernels.quantized import INT4, Coding, QuantizedMatrix, prepare, to_int8
from tilewise_kernels.quantized.rounded import WideningStrassenTile

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def _only_avx2():
    features = compiler.llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "avxvnni", "amx"))})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_machine_features", lambda: features)
        patch.setattr(compiler, "target", lambda: compiler.Target(8, 16, False))
        patch.setattr(kernels.cpu, "has_amx", lambda: False)
        for module, name in [(dense, "product"), (fixed, "round_weights"), (flash, "_flash")]:
            patch.setattr(module, name, cache(getattr(module, name).__wrapped__))
        yield


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(got, exact):
    return (got - exact).norm() / exact.norm()


def in_bytes(weight, dtype=torch.float32):
    return prepare(to_int8(weight, CPU, round_inputs=True), None, dtype, CPU)


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in (q, k, v))).transpose(0, 1)


@pytest.mark.parametrize("inputs", [40, 768, 1300])
@pytest.mark.parametrize("tile", [dense.UnpackingTile, StrassenTile, WideningStrassenTile])
def test_a_product_with_bfloat16_inputs_adds_little_to_the_error_of_rounding_its_result(tile, inputs):
    x, weight = noise(203, inputs).bfloat16(), noise(41, inputs, seed=1).bfloat16()
    if tile is WideningStrassenTile:
        matrix = to_int8(weight, CPU, round_inputs=False)
        layer, weight = prepare(matrix, None, x.dtype, CPU)._product, matrix.dequantize()
    else:
        weight[:, 0] *= tile is StrassenTile  # fixed point does not suit a layer that ignores an input
        layer = kernels.pack_weight(weight, None).matrix
    assert layer._tile is tile
    exact, got = x.double() @ weight.double().T, layer(x, None, None)
    assert error(got, exact) < 1.15 * error(exact.bfloat16(), exact)
    assert torch.cat([layer(rows, None, None) for rows in x.split([1, 2, 4, 5, 191])]).equal(got)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(9, 1, 1), (61, 2400, 48), (203, 1152, 70), (700, 96, 33)])
@pytest.mark.parametrize("tile", [StrassenTile, WideningStrassenTile])
@pytest.mark.parametrize("extreme", [False, True], ids=["noise", "sums that wrap"])
def test_strassens_product_has_the_bits_of_the_plain_one(rows, inputs, outputs, tile, extreme, monkeypatch):
    x, weight = noise(rows, inputs) * noise(rows, 1, seed=2).mul(5).exp(), noise(outputs, inputs, seed=1)
    if extreme:  # the greatest levels in both halves of a line, or the greatest norms
        few = (torch.arange(inputs) % 16 == 0) & (torch.arange(inputs) < 128)
        x, weight = x.sign() * few, weight.sign() * few
        x[::5], weight[::3] = 1, -1
    x[7, 0] = math.nan
    matrix = to_int8(weight, CPU, round_inputs=False)
    stored, scales = (weight.bfloat16(), None) if tile is StrassenTile else (matrix.codes, matrix.scales)
    monkeypatch.setattr(tile, "for_share", lambda *_: tile)
    layers = (dense.Product(stored, weight[:, 0], each, torch.bfloat16, scales) for each in (tile, tile.plain))
    arguments = x.bfloat16(), None, noise(rows, outputs, seed=3).bfloat16()
    torch.testing.assert_close(*(layer(*arguments) for layer in layers), rtol=0, atol=0, equal_nan=True)


four_bits = pytest.mark.parametrize(
    "coding", [INT4, Coding(4, tuple(torch.linspace(-1, 1, 16).pow(3).tolist()))], ids=["integers", "table"]
)


def nibbles(coding, outputs, groups):
    """As a quantizer leaves them: levels gather around a zero near the middle, and scales differ a few times."""
    shape = (outputs, int(groups.max()) + 1)
    codes = (noise(outputs, len(groups)) * 2.8 + 7.5).round().clamp(0, 15).byte()
    zeros = (noise(*shape, seed=1) + 7.5).round().byte() * coding.integer
    return QuantizedMatrix(coding, codes, noise(*shape, seed=2).div(4).exp() * noise(*shape).sign(), zeros, groups)


def in_fixed_point(matrix):
    layer = prepare(matrix, None, torch.bfloat16, CPU)
    assert isinstance(layer._product, dense.Product)
    return layer


@four_bits
@pytest.mark.parametrize(
    "groups",
    [
        torch.arange(2560) // 128,
        torch.arange(1184) // 32,
        torch.arange(64) // 64,
        torch.arange(1280) // 1280,
        torch.arange(64, 320) // 128,
        torch.arange(512) % 4,
    ],
    ids=["three spans", "an odd count", "one", "whole rows", "cut by a rank", "scattered"],
)
def test_four_bits_add_little_to_the_error_of_rounding_and_give_the_same_in_any_batch(coding, groups):
    matrix, x = nibbles(coding, 530, groups), noise(203, len(groups), seed=3).bfloat16()
    layer, exact = in_fixed_point(matrix), x.double() @ matrix.dequantize().double().T
    assert error(layer(x), exact) < 1.15 * error(exact.bfloat16(), exact)
    assert torch.cat([layer(rows) for rows in x.split([1, 2, 4, 16, 180])]).equal(layer(x))
    with pytest.raises(ValueError, match=f"rows of 4000 .* takes {len(groups)}"):
        layer(x.new_ones(1, 4000))


@four_bits
@pytest.mark.parametrize(("rows", "factor"), [(4, 1), (40, 1), (4, 1e-24), (4, 1e21)])
def test_four_bits_do_not_overflow_with_their_greatest_levels_or_with_few_weights(coding, rows, factor):
    matrix = nibbles(coding, 520, torch.arange(1152) // 32)
    matrix.codes[0], matrix.zeros[0] = 15, 0
    matrix.codes[1], matrix.zeros[1] = 0, 15 * coding.integer
    matrix.codes[2:4], matrix.zeros[2:4], matrix.scales[2:4] = 8, 8 * coding.integer, 0
    matrix.codes[2, ::16], matrix.codes[3, 0], matrix.scales[2:4, 0], matrix.scales[5] = 15, 9, 1, 0
    x = matrix.dequantize()[:rows].bfloat16()
    matrix.scales.mul_(factor)
    weight = matrix.dequantize().double()
    bound = 2**-7 * x.double().norm(dim=1).outer(weight.norm(dim=1))
    assert ((in_fixed_point(matrix)(x) - x.double() @ weight.T).abs() <= bound).all()


@four_bits
@pytest.mark.parametrize("factor", [100, 1000])
def test_a_group_of_huge_weights_does_not_blur_its_neighbours(coding, factor):
    matrix, x = nibbles(coding, 300, torch.arange(1152) // 128), noise(400, 1152, seed=3).bfloat16()
    matrix.scales[1, 0], x[:, :128] = factor, 0
    exact = x.double() @ matrix.dequantize()[1].double()
    assert error(prepare(matrix, None, x.dtype, CPU)(x)[:, 1], exact) < 1.15 * error(exact.bfloat16(), exact)


def test_the_scale_of_an_empty_group_changes_nothing():
    matrix, x = nibbles(INT4, 40, torch.arange(1152) // 128), noise(9, 1152, seed=3).bfloat16()
    matrix.codes[1, :128] = matrix.zeros[1, 0]
    expected = in_fixed_point(matrix)(x)
    matrix.scales[1, 0] = 1000
    assert in_fixed_point(matrix)(x).equal(expected)


@four_bits
def test_four_bits_do_not_depend_on_torchs_default_dtype(coding):
    matrix, x = nibbles(coding, 40, torch.arange(128) // 64), noise(9, 128, seed=3).bfloat16()
    expected = in_fixed_point(matrix)(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert in_fixed_point(matrix)(x).equal(expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("rows", [65, 192, 193, 256, 1024])
def test_strassens_product_serves_every_number_of_rows_that_repays_it(rows, monkeypatch):
    layer, used = kernels.pack_weight(noise(1024, 64).bfloat16(), None), []
    monkeypatch.setattr(compiler, "threads_for", lambda work: 2)
    monkeypatch.setattr(dense, "product", lambda tile, *_: lambda *_: used.append(tile))
    kernels.linear(noise(rows, 64).bfloat16(), layer)
    assert used == [StrassenTile]


def test_a_huge_input_that_four_bits_ignore_does_not_drown_the_others():
    matrix, x = nibbles(INT4, 70, torch.arange(1152) // 128), noise(9, 1152, seed=3).bfloat16()
    matrix.codes[:, 5], x[:, 5] = matrix.zeros[:, 0], 10_000
    exact = x.double() @ matrix.dequantize().double().T
    assert error(prepare(matrix, None, x.dtype, CPU)(x), exact) < 1.15 * error(exact.bfloat16(), exact)


def test_a_layer_without_inputs_gives_its_bias():
    bias = noise(4).bfloat16()
    assert kernels.linear(bias.new_ones(2, 0), kernels.pack_weight(bias.new_ones(4, 0), bias)).equal(bias.expand(2, 4))


@pytest.mark.parametrize("inputs", [64, 768])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bytes_cost_under_a_percent_for_the_weights_and_again_for_the_inputs(inputs, dtype):
    x, weight = noise(203, inputs).to(dtype), noise(41, inputs, seed=1)
    rounded, layer = to_int8(weight, CPU, round_inputs=True).dequantize(), in_bytes(weight, dtype)
    assert error(rounded, weight) < 0.01
    assert 0.001 < error(layer(x), x.double() @ rounded.double().T) < 0.01
    assert torch.cat([layer(rows) for rows in x.split([1, 3, 199])]).equal(layer(x))


def test_parallel_rows_do_not_overflow_16_bits_however_they_are_spread_after_mixing():
    mixed = [torch.ones(1, 128), torch.eye(128), torch.eye(64).repeat_interleave(2, 1), noise(300, 128).pow(3)]
    rows = kernels.quantized.matrix.mix(torch.cat([*mixed, noise(300, 128).sign()]))
    rows = torch.cat([rows, -rows])
    norms = rows.norm(dim=1)
    assert ((in_bytes(rows)(rows) - rows @ rows.T).abs() <= 0.02 * norms.outer(norms)).all()


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40, 0, math.inf, math.nan])
def test_a_row_of_bytes_has_scales_of_its_own_and_leaves_the_others_alone(factor):
    x, layer = noise(23, 192), in_bytes(noise(40, 192, seed=1) * torch.arange(40)[:, None])
    expected = layer(x)
    x[7] *= factor
    expected[7] *= factor if math.isfinite(factor) else math.nan
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0, equal_nan=True)


def test_a_mixed_matrix_whose_sums_could_overflow_is_refused():
    with pytest.raises(ValueError, match="make it with to_int8"):
        prepare(QuantizedMatrix.round(noise(16, 64), mixed=True), None, torch.float32, CPU)


@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 64), (65, 20), (300, 72), (130, 128)])
def test_attention_in_16_bits_adds_little_to_the_error_of_rounding_and_in_8_costs_two_percent(tokens, head_dim):
    qkv = noise(tokens, 3, 2, head_dim).bfloat16().unbind(1)
    exact = attention(*qkv)
    assert error(kernels.packed_attention(*qkv, (0, tokens)), exact) <= 1.15 * error(exact.bfloat16(), exact)
    assert (tokens > 1) * 0.005 <= error(kernels.packed_attention(*qkv, (0, tokens), int8=True), exact) < 0.02
    assert kernels.packed._arithmetic(qkv[0], int8=False) is FixedQueries


@pytest.mark.parametrize("outlier", ["channel of the queries", "channel of the keys", "ignored value"])
def test_an_outlier_a_hundred_times_the_rest_costs_attention_in_16_bits_little(outlier):
    q, k, v = noise(300, 3, 1, 64).unbind(1)
    if outlier == "ignored value":
        q[..., 0], k[70, :, 0] = 4, -100
        v[70] *= 100
    else:
        large, small = (q, k) if outlier == "channel of the queries" else (k, q)
        large[..., 3] *= 100
        small[..., 3] /= 100
    qkv = [x.bfloat16() for x in (q, k, v)]
    exact = attention(*qkv)
    assert error(kernels.packed_attention(*qkv, (0, 300)), exact) < 1.5 * error(exact.bfloat16(), exact)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_reaches_its_own_segment_and_no_other(part, int8):
    qkv = noise(200, 3, 1, 64).bfloat16().unbind(1)
    expected = kernels.packed_attention(*qkv, (0, 70, 200), int8=int8)
    qkv[part][15, 0, 3] = math.nan
    got = kernels.packed_attention(*qkv, (0, 70, 200), int8=int8)
    assert got[15, 0, 3].isnan()
    assert got[70:].equal(expected[70:])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_greatest_levels_everywhere_do_not_overflow_attention(head_dim, int8):
    q = v = (
        torch.ones(256, 1, head_dim, dtype=torch.bfloat16) * torch.tensor([1, -1]).repeat_interleave(128)[:, None, None]
    )
    torch.testing.assert_close(kernels.packed_attention(q, q, v, (0, 256), int8=int8), attention(q, q, v).bfloat16())
