"""Activation functions, by transformers' names."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel
from tilewise_kernels.llvm import compiler, rows
from tilewise_kernels.llvm.functions import FUSED

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}
ACTIVATIONS = tuple(_FUNCTIONS)


def activate(x: Tensor, activation: str) -> Tensor:
    if (x.is_cuda or INTERPRETED) and (fused := kernel("activate", x.device, x.dtype, x.shape[-1], activation, False)):
        return fused(x, activation, False)
    return _FUNCTIONS[activation](x)


def finish(y: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    """What a product that could not fuse them has left undone. Both tensors are [..., width]."""
    if activation is None and residual is None:
        return y
    alike = residual is None or (residual.shape, residual.dtype) == (y.shape, y.dtype)
    if compiler.takes(y) and alike and y.shape[-1] and (activation is None or activation in FUSED):
        return rows.finish(y.contiguous(), activation, None if residual is None else residual.contiguous())
    y = y if activation is None else activate(y, activation)
    return y if residual is None else y + residual


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """The activation of the first half of `x`, [rows, 2 * width], times its second half."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("activate", x.device, x.dtype, x.shape[-1], activation, True)):
        return fused(x, activation, True)
    if activation == "silu" and compiler.takes(x):
        return rows.gated_silu(x.contiguous())
    gate, up = x.chunk(2, -1)
    return _FUNCTIONS[activation](gate).mul_(up)
