"""Functions that several kernels use."""

import numpy as np
import torch

from tilewise_kernels.llvm.language import Value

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
