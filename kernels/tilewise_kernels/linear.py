"""Matrix products with weights that are prepared once."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import onednn
from tilewise_kernels.activations import finish
from tilewise_kernels.llvm import dense, fixed
from tilewise_kernels.llvm.functions import FUSED
from tilewise_kernels.llvm.strassen import StrassenTile


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A linear layer's parameters, in a form that only `linear` reads."""

    matrix: Tensor | dense.Product  # [out, in]
    bias: Tensor | None  # [out]


def pack_weight(weight: Tensor, bias: Tensor | None, *, many_rows: bool = False) -> PackedWeight:
    """Prepare `weight`, [out, in], for `linear`. The result stands in for it: drop `weight` to hold one copy.

    16-bit integers stand in for bfloat16 where they are faster, which may depend on meeting `many_rows` at once.
    """
    matrix = weight.detach()
    if dense.pays(matrix):
        if fixed.pays(matrix.dtype, many_rows=many_rows) and fixed.suits(matrix):
            return PackedWeight(dense.Product(matrix, bias, StrassenTile), None)
        stored = _narrowest(matrix)
        return PackedWeight(dense.Product(stored, bias, dense.tile_for(stored.dtype, matrix.dtype), matrix.dtype), None)
    if onednn.supports(weight.device, weight.dtype):
        matrix = onednn.pack(matrix)
    return PackedWeight(matrix, None if bias is None else bias.detach().contiguous())


def _narrowest(matrix: Tensor) -> Tensor:
    """Most checkpoints are bfloat16, so half of each float32 weight is zeros that need not be kept or read."""
    narrow = matrix.bfloat16()
    return narrow if narrow is matrix or narrow.float().equal(matrix) else matrix


def linear(x: Tensor, weight: PackedWeight, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
    """Multiply `x`, [rows, in], by `weight`; then apply `activation` or add `residual`, [rows, out]."""
    if activation is not None and residual is not None:
        raise ValueError(f"linear got both the activation {activation!r} and a residual; pass at most one")
    matrix, bias = weight.matrix, weight.bias
    if isinstance(matrix, dense.Product):
        if activation is None or activation in FUSED:
            return matrix(x, activation, residual)
        y = matrix(x, None, None)
    elif not matrix.is_mkldnn:
        y = F.linear(x, matrix, bias)
    elif residual is not None:
        return onednn.product_plus(x, matrix, bias, residual)
    elif activation in onednn.POST_OPS:
        return onednn.product(x, matrix, bias, onednn.POST_OPS[activation])
    else:
        y = onednn.product(x, matrix, bias)
    return finish(y, activation, residual)
