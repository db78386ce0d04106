"""Products with weights that stay quantized in memory."""

from dataclasses import replace

import torch
from torch import Tensor

from tilewise_kernels.llvm.compiler import has_vnni, multiplies_bytes
from tilewise_kernels.quantized import portable, shorts
from tilewise_kernels.quantized.cpu import CpuProduct
from tilewise_kernels.quantized.matrix import FLOAT8, INT4, INT8, MIXED, Coding, Product, QuantizedMatrix

__all__ = ["FLOAT8", "INT4", "INT8", "Coding", "Product", "QuantizedMatrix", "prepare", "to_int8"]


def prepare(matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Product:
    """From a matrix on the host, for inputs of `dtype` on `device`. The result holds no part of `matrix`."""
    if matrix.mixed and not (matrix.round_inputs and _mixes(device)):
        raise ValueError(f"no product on {device} mixes this matrix's inputs; make it with to_int8")
    if device.type == "cpu":
        return CpuProduct(matrix, bias, dtype)
    return portable.choose(matrix, dtype, device)(matrix, None if bias is None else bias.to(dtype), device)


def to_int8(weight: Tensor, device: torch.device, *, round_inputs: bool) -> QuantizedMatrix:
    """On the host, in the form that serves `device` best."""
    mixed = round_inputs and _mixes(device) and weight.shape[1] % MIXED == 0
    if mixed and not has_vnni():
        return shorts.round_matrix(weight.cpu())
    return replace(QuantizedMatrix.round(weight.cpu(), mixed=mixed), round_inputs=round_inputs)


def _mixes(device: torch.device) -> bool:
    return device.type == "cpu" and multiplies_bytes()
