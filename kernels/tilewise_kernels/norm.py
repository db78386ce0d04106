"""Normalisation."""

import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel
from tilewise_kernels.llvm import compiler, rows


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide `x`, [..., width], by the root mean square of each row, and multiply by `weight`, [width]."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, weight, eps)
    if compiler.takes(x) and weight.dtype == x.dtype and weight.numel() == x.shape[-1]:
        return rows.rms_norm(x.contiguous(), weight.contiguous(), eps)
    return torch.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum of `x` and `residual`, and its `rms_norm`."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("add_rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, residual, weight, eps)
    x = x + residual
    return x, torch.rms_norm(x, weight.shape, weight, eps)
