"""oneDNN's matrix product. torch reaches it only through private operations, so they are checked before use."""

import logging
import os
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels import cpu

logger = logging.getLogger(__name__)

# A fused activation, as oneDNN's name and algorithm.
PostOp = tuple[str, str]
IDENTITY: PostOp = ("none", "")
POST_OPS: dict[str | None, PostOp] = {
    None: IDENTITY,
    "gelu": ("gelu", "none"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
    "gelu_new": ("gelu", "tanh"),
    "silu": ("swish", ""),
    "relu": ("relu", ""),
}

# The layout chosen for this many rows serves every row count. The one for a single row does not in float32.
_ROWS_HINT = 64

# Code generated for one shape takes about 0.45 MB, and by default that of the last 1,024 shapes is kept. A step needs
# a few dozen. oneDNN and torch's wrapper each have a cache, and read its size from the environment at first use.
_CACHED_SHAPES = 256
_CACHE_SIZE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


def pack(weight: Tensor) -> Tensor:
    """A copy of `weight`, [out, in], in the blocked layout that the product reads."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS_HINT)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, post_op: PostOp = IDENTITY) -> Tensor:
    """`post_op(x @ weight.T + bias)`, in float32 until the result is stored. `weight` need not be packed."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, post_op[0], (), post_op[1])


def product_plus(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in (torch.float32, torch.bfloat16) and _works(dtype)


@cache
def _works(dtype: torch.dtype) -> bool:
    if not cpu.is_x86():
        return False
    for name in _CACHE_SIZE_VARIABLES:
        os.environ.setdefault(name, str(_CACHED_SHAPES))
    try:
        correct = all(torch.allclose(got.float(), wanted, rtol=2e-2, atol=0) for got, wanted in _samples(dtype))
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.info("oneDNN has no %s product here, so plain torch is used: %s", dtype, error)
        return False
    if not correct:
        logger.warning("oneDNN's %s product gave a wrong result, so plain torch is used", dtype)
    return correct


def _samples(dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """Each form of the product that the kernels use, beside its right result."""
    generator = torch.Generator().manual_seed(0)
    # Quarters add up exactly, so even results near zero can be compared by their ratio.
    x, weight, bias, residual = (
        torch.randint(-2, 3, shape, generator=generator, dtype=dtype, device="cpu") / 4
        for shape in ((5, 24), (40, 24), (40,), (5, 40))
    )
    exact, packed = F.linear(x.float(), weight.float(), bias.float()), pack(weight)
    return [
        (product(x, packed, bias, POST_OPS["gelu_new"]), F.gelu(exact, approximate="tanh")),
        (product_plus(x, packed, bias, residual), exact + residual),
    ]
