"""Functions that several kernels use."""

import math
from functools import cache

import numpy as np
import torch

from tilewise_kernels.llvm.compiler import has_vnni
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable


def _exact_gelu() -> list[float]:
    """A fit that errs by under 1e-7. Its last term is positive, so it holds beyond the range too."""
    x = np.linspace(0.02, 6, 300)
    tail = np.vectorize(math.erfc)(x / math.sqrt(2)) / 2
    fit = np.polynomial.polynomial.polyfit(x**2, np.log(1 / tail - 1) / x, 6, w=x**2 * tail * (1 - tail))
    return np.asarray(fit, float).tolist()


# The activations of the form `x * sigmoid(x * p(x**2))`, as the coefficients of the polynomial `p`.
_TANH = [math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)]
FUSED = {"gelu": _exact_gelu(), "gelu_pytorch_tanh": _TANH, "gelu_new": _TANH, "silu": [1.0], "quick_gelu": [1.702]}

_ROUNDER = 1.5 * 2**23 + 127  # adding this leaves a float's nearest integer in its low bits, biased as an exponent


def exp2(x: Value, dtype: torch.dtype) -> Value:
    """`2 ** x`, well within `dtype`'s precision from -126 to 127. It is 0 for minus infinity, and huge beyond 127."""
    code = x.code
    if code.target.lanes == 16 < x.lanes and x.lanes % 32 == 0:
        halves = (exp2(x.pick(range(at, at + x.lanes // 2)), dtype) for at in (0, x.lanes // 2))
        return next(halves).pick(range(x.lanes), next(halves))
    if code.target.lanes == x.lanes == 16:  # AVX-512 splits a float and scales by a power of two in one step each
        masked = (x, code.constant(-1, "i16"), code.constant(4, "i32"))  # all lanes, in the usual rounding mode
        fraction = code.call(x, "llvm.x86.avx512.mask.reduce.ps.512", x, code.constant(9, "i32"), *masked)
        return code.call(x, "llvm.x86.avx512.mask.scalef.ps.512", _power(fraction, 0, dtype), x, *masked)
    x = x.at_least(-127).at_most(127)
    rounded = x + _ROUNDER
    whole = (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return _power(x - (rounded - _ROUNDER), -0.5, dtype) * whole


def _power(fraction: Value, least: float, dtype: torch.dtype) -> Value:
    """`2 ** fraction`, from `least` to one more."""
    return _polynomial(fraction, _coefficients(least, 3 if dtype == torch.bfloat16 else 6))


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    *lower, highest = coefficients
    total = x.code.constant(highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


@cache
def _coefficients(least: float, degree: int) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, (least, least + 1))
    return np.asarray(fit.convert(kind=np.polynomial.Polynomial).coef, float).tolist()


def activated(y: Value, activation: str | None, dtype: torch.dtype) -> Value:
    if activation is None:
        return y
    exponent = y * _polynomial(y * y, [-math.log2(math.e) * factor for factor in FUSED[activation]])
    return y / (exp2(exponent, dtype) + 1)


def store_sum(y: Value, residual: Pointer, out: Pointer, place: Value) -> None:
    """`residual` may be null."""
    result = Variable(y)
    with y.code.when(residual.given()):
        result.set(y + (residual + place).load(y.lanes))
    (out + place).store(result.get())


def multiply_pairs(total: Value, left: Value, right: Value) -> Value:
    """Adds to each of 16 float32 lanes the products of the two bfloat16 values in that lane of each operand."""
    pairs = (operand.cast("bitcast", "bfloat") for operand in (left, right))
    return total.code.call(total, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)


def halves(pairs: Value) -> list[Value]:
    """The low and the high bfloat16 of each 32-bit lane, as float32."""
    bits = pairs.cast("bitcast", "i32")
    return [half.cast("bitcast", "float") for half in (bits << 16, bits & -(2**16))]


def add_pairs(total: Value, left: Value, right: Value) -> Value:
    """Adds to each 32-bit lane the products of the two integers in that lane of each operand."""
    if total.lanes == 8:
        shorts = (operand.cast("bitcast", "i16") for operand in (left, right))
        return total + total.code.call(total, "llvm.x86.avx2.pmadd.wd", *shorts)
    operands = (operand.cast("bitcast", "i32") for operand in (left, right))
    return total.code.call(total, "llvm.x86.avx512.vpdpwssd.512", total, *operands)


def multiply_bytes(unsigned: Value, signed: Value) -> Value:
    """In AVX2, each 16 bits get the sum of two products of bytes. One that does not fit is clipped."""
    operands = (operand.cast("bitcast", "i8") for operand in (unsigned, signed))
    return signed.code.call(signed.cast("bitcast", "i16"), "llvm.x86.avx2.pmadd.ub.sw", *operands)


def add_quads(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the products of the four bytes in that lane of each operand.

    Without VNNI, `unsigned` must have only seven bits.
    """
    if not has_vnni():
        return add_pairs(total, multiply_bytes(unsigned, signed), total.code.constant(1, "i16", 2 * total.lanes))
    quads = (operand.cast("bitcast", "i32") for operand in (unsigned, signed))
    return total.code.call(total, f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, *quads)


def levels(x: Value) -> Value:
    """The nearest integers, for magnitudes below 2**22."""
    return (x + 1.5 * 2**23).cast("bitcast", "i32") - 0x4B400000


def magnitudes(x: Value) -> Value:
    """Their bits. These compare faster than floats do, and a NaN's are the greatest."""
    return x.cast("bitcast", "i32") & 0x7FFFFFFF


def per_unit(code: Code, dtype: torch.dtype) -> int:
    """A unit is 32 bits of an operand: a pair of bfloat16 where the processor multiplies pairs, or else one float32."""
    return 2 if code.target.pairs and dtype == torch.bfloat16 else 1


def as_units(row: Pointer) -> Pointer:
    return row.view(torch.float32) if per_unit(row.address.code, row.dtype) == 2 else row


def multiply_units(total: Value, left: Value, right: Value, dtype: torch.dtype) -> Value:
    return multiply_pairs(total, left, right) if per_unit(total.code, dtype) == 2 else total + left * right


def transpose(source: Pointer, target: Pointer, rows: int, columns: int) -> None:
    """`source` is [rows, columns] and `target` is [columns, rows]. Both sides are whole numbers of registers."""
    code = source.address.code
    side = code.target.lanes
    half = side // 2
    zipped = [[first + lane // 2 + lane % 2 * side for lane in range(side)] for first in (0, half)]
    for top in code.range(rows, side):
        for left in code.range(columns, side):
            square = [(source + (top * columns + left) + row * columns).load(side) for row in range(side)]
            for _ in range(half.bit_length()):
                square = [square[row].pick(lanes, square[row + half]) for row in range(half) for lanes in zipped]
            for row, values in enumerate(square):
                (target + (left * rows + top) + row * rows).store(values)
