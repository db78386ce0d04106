"""The product with a quantized matrix. A few rows wait for memory, so for them codes are decoded in registers."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-untyped"

import math

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tilewise_kernels.gpu import OPTIONS
from tilewise_kernels.quantized.portable import Coded

_FEW = 64  # rows; for more, the matrix is decoded once and cuBLAS multiplies
_LONGEST = 512  # the most inputs that a program decodes at a time


@triton.jit
def _weights(matrix, output, first, inputs, INPUTS: tl.constexpr, FORM: tl.constexpr):
    """So many of each output's weights from `first` on, and zeros beyond the last.

    `FORM` is the codes in a byte, whether they are floats, and a power of two that divides the groups' size.
    """
    codes, scales, zeros, table, group = matrix
    PER_BYTE: tl.constexpr = FORM[0]
    SHARING: tl.constexpr = min(FORM[2], INPUTS)
    # So written, these are known to keep the loads aligned.
    length = inputs // 32 * (32 // PER_BYTE)
    column = first // INPUTS * (INPUTS // PER_BYTE) + tl.arange(0, INPUTS // PER_BYTE)[None, :]
    loaded = tl.load(codes + output * length + column, column < length, 0)
    own = tl.interleave(loaded & 15, loaded >> 4) if PER_BYTE == 2 else loaded
    own = tl.reshape(own, (output.shape[0], INPUTS // SHARING, SHARING)).to(tl.int32)

    start = first + tl.arange(0, INPUTS // SHARING)[None, :] * SHARING
    place = output * (inputs // group) + start // group
    if table is not None:
        levels = tl.load(table + own)
    elif FORM[1]:  # a float8 is the top of a float16 that is 256 times as small
        levels = ((own & 0x7F) << 7 | (own & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    else:  # in the low bits of a float, which needs no conversion
        zero = tl.load(zeros + place, start < inputs, 0).to(tl.int32)[:, :, None]
        levels = (own | 0x4B000000).to(tl.float32, bitcast=True) - (zero | 0x4B000000).to(tl.float32, bitcast=True)
    scale = tl.load(scales + place, start < inputs, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(levels * scale, (output.shape[0], INPUTS))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x,
    matrix,
    out,
    rows,
    inputs,
    outputs,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    output, row = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, ROWS)
    held = tl.minimum(output, outputs - 1).to(tl.int64)
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(0, inputs, INPUTS):
        weights = _weights(matrix, held, first, inputs, INPUTS, FORM).to(x.dtype.element_ty)
        column = first + tl.arange(0, INPUTS)[None, :]
        values = tl.load(x + row[:, None] * inputs + column, (row[:, None] < rows) & (column < inputs), 0.0)
        sums = tl.dot(weights, tl.trans(values), sums, input_precision="ieee")
    tl.store(out + row[None, :] * outputs + output, sums, (output < outputs) & (row[None, :] < rows))


@triton.jit
def _decode(matrix, out, inputs, outputs, FORM: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    output = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], outputs - 1).to(tl.int64)
    first = tl.program_id(1) * INPUTS
    column = first + tl.arange(0, INPUTS)[None, :]
    tl.store(out + output * inputs + column, _weights(matrix, output, first, inputs, INPUTS, FORM), column < inputs)


def multiply(x: Tensor, coded: Coded) -> Tensor:
    """`x` is [rows, inputs]. Inputs come in multiples of 32, and groups in one multiple of 16."""
    (rows, inputs), (outputs, groups) = x.shape, coded.scales.shape
    matrix = (coded.codes, coded.scales, coded.zeros, coded.table, inputs // groups)
    form = (8 // coded.coding.bits, coded.coding.floating, math.gcd(inputs // groups, _LONGEST))
    if rows > _FEW:
        weight, grid = x.new_empty((outputs, inputs)), (triton.cdiv(outputs, 8), triton.cdiv(inputs, _LONGEST))
        _decode[grid](matrix, weight, inputs, outputs, form, 8, _LONGEST, **OPTIONS)
        return F.linear(x, weight)
    out, padded = x.new_empty((rows, outputs)), 16 if rows <= 16 else _FEW
    at_once = 2**13 // (padded * x.itemsize)  # so that any card's shared memory holds a few steps
    _multiply[(triton.cdiv(outputs, 32),)](
        x.contiguous(), matrix, out, rows, inputs, outputs, form, padded, 32, at_once, **OPTIONS
    )
    return out
