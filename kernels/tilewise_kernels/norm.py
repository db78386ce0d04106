"""Normalisation."""

import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel

# Up to this many values, the number of operations costs more than their size.
_FEW = 2**13


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide `x`, [..., width], by the root mean square of each row, and multiply by `weight`, [width]."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, weight, eps)
    if x.is_cpu and x.numel() <= _FEW:
        # On a CPU torch fuses layer norm but not RMS norm. A row joined to its negative has no mean, so the two agree.
        width = x.shape[-1]
        return torch.layer_norm(torch.cat((x, -x), -1), (2 * width,), None, None, eps)[..., :width] * weight
    return torch.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum of `x` and `residual`, and its `rms_norm`."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("add_rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, residual, weight, eps)
    x = x + residual
    return x, torch.rms_norm(x, weight.shape, weight, eps)
