"""Normalisation."""

import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel
from tilewise_kernels.llvm import compiler, rows


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide `x`, [..., width], by the root mean square of each row, and multiply by `weight`, [width]."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, weight, eps)
    if _suits_compiled(x, weight):
        return rows.norm(x.contiguous(), weight.contiguous(), None, eps)
    return torch.rms_norm(x, weight.shape, weight, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Give each row of `x`, [..., width], a mean of 0 and a variance of 1; multiply by `weight` and add `bias`."""
    if _suits_compiled(x, weight) and _suits_compiled(x, bias):
        return rows.norm(x.contiguous(), weight.contiguous(), bias.contiguous(), eps)
    return torch.layer_norm(x, weight.shape, weight, bias, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum of `x` and `residual`, and its `rms_norm`."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("add_rms_norm", x.device, x.dtype, x.shape[-1])):
        return fused(x, residual, weight, eps)
    x = x + residual
    return x, torch.rms_norm(x, weight.shape, weight, eps)


def _suits_compiled(x: Tensor, parameter: Tensor) -> bool:
    return compiler.takes(x) and parameter.dtype == x.dtype and parameter.numel() == x.shape[-1]
