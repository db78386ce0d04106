"""Top-k and top-p without a sort. Floats above zero are ordered as their bits, so a threshold is found bit by bit."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-untyped"

import triton
import triton.language as tl
from torch import Tensor

from tilewise_kernels.gpu import OPTIONS

_ONE = tl.constexpr(0x3F800000)  # the bits of the greatest weight, which take 30 places


@triton.jit
def _highest(weights, floor, limit, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr, VALUES: tl.constexpr):
    """The highest threshold below which the count, or the mass from `floor` up, is within `limit`. Two bits a pass."""
    bits = tl.zeros((), tl.int32)
    for done in range(15):
        unit = 1 << (28 - 2 * done)
        below1 = tl.zeros((VALUES,), tl.float32)
        below2 = tl.zeros((VALUES,), tl.float32)
        below3 = tl.zeros((VALUES,), tl.float32)
        for first in range(0, VOCABULARY, VALUES):
            token = first + tl.arange(0, VALUES)
            weight = tl.load(weights + token, token < VOCABULARY, 2.0)  # above every threshold
            measure = tl.where(weight >= floor, weight, 0.0) if BY_MASS else 1.0
            above = weight.to(tl.int32, bitcast=True) - bits
            below1 += tl.where(above < unit, measure, 0.0)
            below2 += tl.where(above < 2 * unit, measure, 0.0)
            below3 += tl.where(above < 3 * unit, measure, 0.0)
        fits = (tl.sum(below1) <= limit).to(tl.int32) + (tl.sum(below2) <= limit).to(tl.int32)
        bits += unit * (fits + (tl.sum(below3) <= limit).to(tl.int32))
    return tl.maximum(floor, tl.minimum(bits, _ONE).to(tl.float32, bitcast=True))


@triton.jit
def _cutoff(weights, floors, top_ks, top_ps, out, VOCABULARY: tl.constexpr, VALUES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    weights += row * VOCABULARY
    floor, top_k, top_p = tl.load(floors + row), tl.load(top_ks + row), tl.load(top_ps + row)
    if top_k < VOCABULARY:
        floor = _highest(weights, floor, (VOCABULARY - top_k).to(tl.float32), False, VOCABULARY, VALUES)
    if top_p < 1:
        mass = tl.zeros((VALUES,), tl.float32)
        for first in range(0, VOCABULARY, VALUES):
            token = first + tl.arange(0, VALUES)
            weight = tl.load(weights + token, token < VOCABULARY, 0.0)
            mass += tl.where(weight >= floor, weight, 0.0)
        floor = _highest(weights, floor, (1 - top_p) * tl.sum(mass), True, VOCABULARY, VALUES)
    tl.store(out + row, floor)


def cutoff(weights: Tensor, floor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    rows, vocabulary = weights.shape
    out = weights.new_empty((rows, 1))
    # Copies are aligned, as views of one upload may not be; each alignment would be compiled apart.
    settings = (setting.flatten().clone() for setting in (floor, top_k, top_p))
    _cutoff[(rows,)](weights.contiguous(), *settings, out, vocabulary, 8192, num_warps=16, **OPTIONS)
    return out
