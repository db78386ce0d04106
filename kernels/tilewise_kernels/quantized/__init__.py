"""Products with weights that stay quantized in memory."""

import torch
from torch import Tensor

from tilewise_kernels.quantized import portable
from tilewise_kernels.quantized.cpu import CpuProduct
from tilewise_kernels.quantized.matrix import FLOAT8, INT4, INT8, Coding, Product, QuantizedMatrix, finish

__all__ = ["FLOAT8", "INT4", "INT8", "Coding", "Product", "QuantizedMatrix", "finish", "prepare"]


def prepare(matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Product:
    """From a matrix on the host, for inputs of `dtype` on `device`. The result holds no part of `matrix`."""
    if device.type == "cpu":
        return CpuProduct(matrix, bias, dtype)
    return portable.choose(matrix, dtype, device)(matrix, None if bias is None else bias.to(dtype), device)
