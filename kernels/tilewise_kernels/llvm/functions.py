"""Functions that several kernels use."""

import math

import numpy as np
import torch

from tilewise_kernels.llvm.language import Value

# The activations of the form `x * sigmoid(x * (a + b * x**2))`, as `(a, b)`.
_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
FUSED = {"gelu_pytorch_tanh": _TANH, "gelu_new": _TANH, "silu": (1.0, 0.0), "quick_gelu": (1.702, 0.0)}

_ROUNDER = 1.5 * 2**23 + 127  # adding this leaves a float's nearest integer in its low bits, biased as an exponent


def exp2(x: Value, dtype: torch.dtype) -> Value:
    """`2 ** x` for `x` up to 127, well within `dtype`'s precision. It is exactly 0 from -127 down."""
    x = x.at_least(-127)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 3 if dtype == torch.bfloat16 else 6, (-0.5, 0.5))
    *lower, highest = np.asarray(fit.convert(kind=np.polynomial.Polynomial).coef, float).tolist()
    power = x.code.constant(highest)
    for coefficient in reversed(lower):
        power = power * fraction + coefficient
    return power * (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "float")


def activated(y: Value, activation: str | None, dtype: torch.dtype) -> Value:
    if activation is None:
        return y
    linear, cubic = (-math.log2(math.e) * factor for factor in FUSED[activation])
    exponent = y * (y * y * cubic + linear) if cubic else y * linear
    return y / (exp2(exponent.at_most(126), dtype) + 1)


def multiply_pairs(total: Value, left: Value, right: Value) -> Value:
    """Adds to each of 16 float32 lanes the products of the two bfloat16 values in that lane of each operand."""
    pairs = (operand.cast("bitcast", "bfloat") for operand in (left, right))
    return total.code.call(total, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)
