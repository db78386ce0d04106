from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from tilewise_kernels.activations import ACTIVATIONS, finish
from tilewise_kernels.llvm import compiler, dense
from tilewise_kernels.llvm.compiler import Target
from tilewise_kernels.quantized import (
    FLOAT8,
    INT4,
    INT8,
    Coding,
    QuantizedMatrix,
    cpu,
    portable,
    prepare,
    to_int8,
)

CPU = torch.device("cpu")
TABLE = Coding(4, tuple(torch.linspace(-1, 1, 16).pow(3).tolist()))
CODINGS = {"int4": INT4, "int8": INT8, "float8": FLOAT8, "table": TABLE}
BOUNDS = {torch.float32: 2e-6, torch.bfloat16: 4e-3, torch.float16: 1e-3}
ROUNDED = 1e-2  # Gaussian inputs in 8 bits are off by about 0.7%

every_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_matrix(coding, outputs=70, inputs=331, group=150, shuffled=False, scale_dtype=torch.float16):
    groups = torch.arange(inputs) // group
    shape = (outputs, int(groups[-1]) + 1)
    codes = torch.randint(2**coding.bits, (outputs, inputs), dtype=torch.uint8)
    if coding.floating:
        codes[codes & 127 == 127] = 0  # NaN
    zeros = torch.randint(2**coding.bits if coding.integer else 1, shape, dtype=torch.uint8)
    scales = (torch.randn(shape) / (1000 if coding.bits == 8 else 10)).to(scale_dtype)
    return QuantizedMatrix(coding, codes, scales, zeros, groups[torch.randperm(inputs)] if shuffled else groups)


def error(product, matrix, rows, dtype, bias=None, activation=None, residual=False):
    x = torch.randn(rows, matrix.codes.shape[1]).to(dtype)
    added = torch.randn(rows, len(matrix.codes)).to(dtype) if residual else None
    exact = F.linear(x.double(), matrix.dequantize().double(), None if bias is None else bias.double())
    exact, got = finish(exact, activation, added), product(x, activation, added)
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    return (got - exact).norm() / exact.norm()


@every_coding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_product_is_the_dequantized_matrixs_for_any_rows_and_ragged_shuffled_groups(coding, dtype):
    matrix, bias = random_matrix(coding, shuffled=True), torch.randn(70)
    product = prepare(matrix, bias, dtype, CPU)
    for rows in (1, 13, 200):
        assert error(product, matrix, rows, dtype, bias, residual=rows > 1) < BOUNDS[dtype]
    assert product(torch.empty(0, 331, dtype=dtype)).shape == (0, 70)


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float16, 2), (torch.bfloat16, 5), (torch.float32, 8)])
def test_inputs_and_scales_may_have_any_precision(dtype, rows):
    matrix = random_matrix(INT4, 128, 256, 32, scale_dtype=dtype)
    assert error(prepare(matrix, None, dtype, CPU), matrix, rows, dtype) < BOUNDS[dtype]


@pytest.mark.parametrize("coding", [INT8, FLOAT8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_eight_bit_code_has_exactly_its_level(coding, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = (codes[codes & 127 != 127] if coding.floating else codes)[:, None]
    matrix = QuantizedMatrix(coding, codes, torch.ones(len(codes), 1), codes * 0, torch.tensor([0]))
    assert prepare(matrix, None, dtype, CPU)(torch.ones(1, 1, dtype=dtype)).float().equal(matrix.dequantize().T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_is_applied(activation):
    matrix = random_matrix(INT4)
    assert error(prepare(matrix, None, torch.float32, CPU), matrix, 1, torch.float32, None, activation) < 2e-6


@every_coding
@pytest.mark.parametrize("machine", [Target(8, 16, False), Target(4, 32, False)], ids=["avx2", "neon"])
def test_narrower_registers_give_the_same_product(coding, machine, monkeypatch):
    monkeypatch.setattr(cpu, "target", lambda: machine)
    matrix = random_matrix(coding)
    assert error(prepare(matrix, None, torch.bfloat16, CPU), matrix, 9, torch.bfloat16) < BOUNDS[torch.bfloat16]


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx_vnni"), reason="needs AVX-VNNI")
@pytest.mark.parametrize("mixed", [False, True])
def test_narrower_registers_multiply_rounded_inputs_too(mixed, monkeypatch):
    monkeypatch.setattr(compiler, "target", lambda: Target(8, 16, False))
    monkeypatch.setattr(dense, "product", cache(dense.product.__wrapped__))
    matrix = QuantizedMatrix.round(torch.randn(70, 320), mixed=mixed)
    assert 1e-4 < error(prepare(matrix, None, torch.float32, CPU), matrix, 9, torch.float32) < ROUNDED


@pytest.mark.parametrize("inputs", [20, 64, 331, 1280])
@pytest.mark.parametrize(("round_inputs", "bound"), [(False, BOUNDS[torch.bfloat16]), (True, ROUNDED)])
def test_a_weight_taken_to_int8_multiplies_as_its_dequantized_self(inputs, round_inputs, bound):
    weight, bias = torch.randn(70, inputs), torch.randn(70)
    matrix = to_int8(weight, CPU, round_inputs=round_inputs)
    assert (matrix.dequantize() - weight).norm() < ROUNDED * weight.norm()
    for rows in (1, 6, 13, 200):
        assert error(prepare(matrix, bias, torch.bfloat16, CPU), matrix, rows, torch.bfloat16, bias) < bound


@pytest.mark.skipif(not compiler.has_vnni(), reason="needs VNNI")
def test_mixing_spares_the_neighbours_of_outliers():
    weight, x = torch.randn(70, 768), torch.randn(9, 768)
    x[:, ::64] *= 30
    forms = (to_int8(weight, CPU, round_inputs=True), QuantizedMatrix.round(weight))
    mixed, unmixed = ((prepare(form, None, x.dtype, CPU)(x) - x @ weight.T).norm() for form in forms)
    assert mixed < 0.6 * unmixed


def test_a_huge_input_that_int8_weights_ignore_does_not_drown_the_others():
    weight, x = torch.randn(70, 1152), torch.randn(9, 1152).bfloat16()
    weight[:, 5], x[:, 5] = 0, 10_000
    matrix = to_int8(weight, CPU, round_inputs=False)
    exact = x.double() @ matrix.dequantize().double().T
    assert (prepare(matrix, None, x.dtype, CPU)(x) - exact).norm() < BOUNDS[x.dtype] * exact.norm()


def test_a_rounded_weight_is_within_half_a_step_and_a_row_of_zeros_stays():
    weight = torch.randn(9, 50) * torch.arange(9)[:, None]
    steps = weight.abs().amax(1, keepdim=True) / 127
    assert ((QuantizedMatrix.round(weight).dequantize() - weight).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounded_inputs_cost_under_a_percent(dtype):
    matrix, bias = QuantizedMatrix.round(torch.randn(70, 331)), torch.randn(70)
    product = prepare(matrix, bias, dtype, CPU)
    for rows in (1, 200):
        assert error(product, matrix, rows, dtype, bias, residual=True) < ROUNDED


@pytest.mark.parametrize("rounded", [False, True])
def test_a_row_has_the_same_result_in_any_batch(rounded):
    matrix = QuantizedMatrix.round(torch.randn(70, 331)) if rounded else random_matrix(INT4)
    product, x = prepare(matrix, None, torch.bfloat16, CPU), torch.randn(200, 331).bfloat16()
    assert torch.cat([product(rows) for rows in x.split([1, 13, 186])]).equal(product(x))


def test_an_outlier_or_a_nan_harms_no_other_row_and_an_outlier_no_distant_input():
    weight = torch.randn(70, 1024)
    weight[:, :128] = 0
    product, x = prepare(QuantizedMatrix.round(weight), None, torch.float32, CPU), torch.randn(4, 1024)
    x[3] = 0
    before = product(x)
    x[0, 5], x[1, 500] = 1e4, torch.nan
    after = product(x)
    assert after[1].isnan().all()
    assert after[[0, 2, 3]].equal(before[[0, 2, 3]])
    assert not after[3].any()


@every_coding
def test_any_cut_of_a_matrix_is_exact(coding):
    matrix, order = random_matrix(coding, shuffled=True), torch.randperm(70)
    assert matrix.rows(order).columns(slice(7, 100)).dequantize().equal(matrix.dequantize()[order, 7:100])


@pytest.mark.parametrize(
    ("coding", "group", "scale_dtype"),
    [(INT4, 32, torch.float16), (INT4, 128, torch.float32), (TABLE, 64, torch.float32)],
)
def test_four_bits_take_at_most_30_percent_of_bfloat16(coding, group, scale_dtype):
    matrix = random_matrix(coding, 512, 2048, group, scale_dtype=scale_dtype)
    assert 0.25 < prepare(matrix, None, torch.bfloat16, CPU).nbytes / (2 * 512 * 2048) <= 0.3


def test_rows_of_another_width_are_refused_before_the_kernel_reads_them():
    with pytest.raises(ValueError, match="rows of 5 values, but the layer takes 331"):
        prepare(random_matrix(INT4), None, torch.float32, CPU)(torch.ones(1, 5))


@every_coding
def test_the_plain_product_is_right_in_pieces_and_never_reads_a_value_on_the_host(coding, monkeypatch):
    monkeypatch.setattr(portable, "_PIECE", 10000)
    matrix, bias = random_matrix(coding, shuffled=True), torch.randn(70)
    assert error(portable.Plain(matrix, bias, CPU), matrix, 5, torch.float32, bias, "gelu") < 2e-6
    without_values = prepare(matrix, bias, torch.float32, torch.device("meta"))
    assert without_values(torch.empty(5, 331, device="meta")).shape == (5, 70)


@pytest.fixture
def int4_operations(monkeypatch):
    """torch's CPU twins of the CUDA operations, which differ in how codes are handed over."""

    def convert(pairs, tiles):
        codes = torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1).int()
        return torch._convert_weight_to_int4pack_for_cpu(codes, tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    portable._works.cache_clear()
    yield
    portable._works.cache_clear()


@pytest.mark.usefixtures("int4_operations")
def test_torchs_products_are_chosen_where_they_fit_and_are_right():
    floats = replace(random_matrix(FLOAT8, 64, 256, 256), round_inputs=True)
    by_row = portable.Float8 if torch.__version__ >= "2.12" else portable.Plain  # 2.11 takes one scale on a CPU
    for matrix, kind, bound in [
        (random_matrix(INT4, 64, 256, 64, shuffled=True), portable.Int4, 1e-2),
        (QuantizedMatrix.round(torch.randn(64, 256)), portable.Int8, ROUNDED),
        (floats, by_row, 4e-2),  # three bits of mantissa are off by about 2.7%
        (replace(floats, round_inputs=False), portable.Plain, 4e-3),
        (random_matrix(INT4, 64, 256, 100), portable.Plain, 4e-3),
    ]:
        assert portable.choose(matrix, torch.bfloat16, CPU) is kind
        assert error(kind(matrix, None, CPU), matrix, 5, torch.bfloat16) < bound


@pytest.mark.usefixtures("int4_operations")
@pytest.mark.parametrize("operation", [lambda x, *_: x[:, :64], lambda: None], ids=["wrong", "changed"])
def test_a_private_operation_that_fails_its_check_gives_way_to_the_plain_product(operation, monkeypatch, caplog):
    monkeypatch.setattr(torch, "_weight_int4pack_mm", operation)
    assert portable.choose(random_matrix(INT4, 64, 256, 64), torch.bfloat16, CPU) is portable.Plain
    assert "dequantized" in caplog.text


def test_a_mixed_matrix_is_refused_where_its_inputs_would_not_be_mixed():
    matrix = QuantizedMatrix.round(torch.randn(16, 64), mixed=True)
    for use in (lambda: matrix.columns(slice(32)), lambda: prepare(matrix, None, torch.float32, torch.device("meta"))):
        with pytest.raises(ValueError, match="mixe"):
            use()
