"""Activation functions, by transformers' names."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel
from tilewise_kernels.llvm import compiler, rows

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


def gated_activation(x: Tensor, activation: str) -> Tensor:
    """The activation of the first half of `x`, [rows, 2 * width], times its second half."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("activate", x.device, x.dtype, x.shape[-1], activation, True)):
        return fused(x, activation, True)
    if activation == "silu" and compiler.takes(x):
        return rows.gated_silu(x.contiguous())
    gate, up = x.chunk(2, -1)
    return _FUNCTIONS[activation](gate).mul_(up)
