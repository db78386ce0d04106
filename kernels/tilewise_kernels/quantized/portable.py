"""Quantized layers for a GPU. None waits for the host, so graphs can capture them."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.activations import finish
from tilewise_kernels.dispatch import kernel, takes_triton
from tilewise_kernels.quantized.matrix import FLOAT8, INT4, INT8, Coding, QuantizedMatrix, signed_levels

logger = logging.getLogger(__name__)

_PIECE = 2**24  # weights that are dequantized at a time


class Coded(NamedTuple):
    """A `QuantizedMatrix` on a device, with each group's columns together and two 4-bit codes in a byte."""

    coding: Coding
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    table: Tensor | None


class TorchProduct(ABC):
    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, device: torch.device) -> None:
        self.nbytes, self._device = 0, device
        self._bias = None if bias is None else self._keep(bias)
        self._prepare(matrix)

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        y = self._multiply(x.reshape(-1, x.shape[-1])).to(x.dtype).unflatten(0, x.shape[:-1])
        return finish(y if self._bias is None else y + self._bias, activation, residual)

    @abstractmethod
    def _prepare(self, matrix: QuantizedMatrix) -> None: ...

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor: ...

    def _keep(self, tensor: Tensor) -> Tensor:
        self.nbytes += tensor.nbytes
        return tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)


class Plain(TorchProduct):
    """Dequantizes and multiplies. It serves every matrix, in one Triton kernel where the groups are even."""

    def _prepare(self, matrix: QuantizedMatrix) -> None:
        order = matrix.groups.argsort(stable=True)
        self._order = None if order.equal(torch.arange(len(order), device=order.device)) else self._keep(order)
        matrix = matrix if self._order is None else matrix.columns(order)
        codes, coding = matrix.codes, matrix.coding
        if coding.bits == 4:
            codes = F.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        table = self._keep(torch.tensor(coding.table)) if coding.table else None
        self._coded = Coded(coding, self._keep(codes), self._keep(matrix.scales), self._keep(matrix.zeros), table)
        self._groups = self._keep(matrix.groups)
        group, *others = matrix.groups.bincount(minlength=matrix.scales.shape[1]).unique().tolist()
        self._even_group = 0 if others or group % 16 or len(order) % 32 else group

    def _multiply(self, x: Tensor) -> Tensor:
        x, coded = x if self._order is None else x.index_select(1, self._order), self._coded
        variant = (coded.coding, coded.scales.dtype, self._even_group)
        if self._even_group and takes_triton(x.device) and (fused := kernel("quantized", x.device, x.dtype, *variant)):
            return fused(x, coded)
        pieces = (tensor.split(max(1, _PIECE // x.shape[1])) for tensor in (coded.codes, coded.scales, coded.zeros))
        return torch.cat([F.linear(x, self._weight(*own).to(x.dtype)) for own in zip(*pieces, strict=True)], 1)

    def _weight(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        if self._coded.coding.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, : len(self._groups)]
        return QuantizedMatrix(self._coded.coding, codes, scales, zeros, self._groups).dequantize()


class Int4(TorchProduct):
    """torch's tensor-core product of bfloat16 and 4-bit integers."""

    def _prepare(self, matrix: QuantizedMatrix) -> None:
        order = matrix.groups.argsort(stable=True)
        self._order = None if order.equal(torch.arange(len(order))) else self._keep(order)
        codes, scales = matrix.codes[:, order], matrix.scales.float()
        self._group = len(order) // scales.shape[1]
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous().to(self._device)
        self._codes = self._keep(torch._convert_weight_to_int4pack(pairs, 8))
        middles = (8 - matrix.zeros.float()) * scales  # it computes (code - 8) * scale + middle
        self._scales = self._keep(torch.stack([scales.T, middles.T], dim=2).bfloat16())

    def _multiply(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        return torch._weight_int4pack_mm(x, self._codes, self._group, self._scales)


class Int8(TorchProduct):
    def _prepare(self, matrix: QuantizedMatrix) -> None:
        self._codes = self._keep(signed_levels(matrix.codes))
        self._scales = self._keep(matrix.scales.float().T)

    def _multiply(self, x: Tensor) -> Tensor:
        scales = _row_scales(x, 127)
        levels = F.pad((x / scales).round_().to(torch.int8), (0, 0, 0, -len(x) % 32))  # it takes more than 16 rows
        return torch._int_mm(levels, self._codes.T)[: len(x)] * scales * self._scales


class Float8(TorchProduct):
    def _prepare(self, matrix: QuantizedMatrix) -> None:
        self._codes = self._keep(matrix.codes).view(torch.float8_e4m3fn)
        self._scales = self._keep(matrix.scales.float().T)

    def _multiply(self, x: Tensor) -> Tensor:
        scales = _row_scales(x, torch.finfo(torch.float8_e4m3fn).max)
        levels = (x / scales).to(torch.float8_e4m3fn).contiguous()
        return torch._scaled_mm(levels, self._codes.T, scales, self._scales, out_dtype=x.dtype)


def choose(matrix: QuantizedMatrix, dtype: torch.dtype, device: torch.device) -> type[TorchProduct]:
    """The fastest product that takes this matrix and has given a right result on this device."""
    (outputs, inputs), sizes = matrix.codes.shape, matrix.groups.bincount(minlength=matrix.scales.shape[1]).unique()
    eight_bit_inputs = matrix.round_inputs and matrix.scales.shape[1] == 1
    fast: type[TorchProduct]
    if outputs % 16 or inputs % 16:
        return Plain
    if matrix.coding == INT4 and inputs % 128 == 0 and sizes.tolist() in ([32], [64], [128], [256]):
        fast = Int4
    elif matrix.coding == INT8 and eight_bit_inputs and matrix.symmetric:
        fast = Int8
    elif matrix.coding == FLOAT8 and eight_bit_inputs:
        fast = Float8
    else:
        return Plain
    return fast if _works(fast, matrix.coding, dtype, device) else Plain


@cache
def _works(fast: type[TorchProduct], coding: Coding, dtype: torch.dtype, device: torch.device) -> bool:
    """These operations are private, and each needs a recent GPU."""
    generator = torch.Generator().manual_seed(0)
    matrix = QuantizedMatrix.round(torch.randn(64, 256, generator=generator))
    codes = matrix.codes
    if coding == INT4:
        scales = matrix.scales * torch.tensor([1, 2])
        matrix = QuantizedMatrix(INT4, codes % 16, scales, codes[:, :2] % 16, torch.arange(256) % 2)
    elif coding == FLOAT8:
        matrix = replace(matrix, coding=FLOAT8, codes=codes & 0xBF, zeros=matrix.zeros * 0)
    x = torch.randn(3, 256, generator=generator).to(device, dtype)
    wanted = Plain(matrix, None, device)(x).float()
    try:
        got = fast(matrix, None, device)(x).float()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        logger.warning(
            "torch has no %s product in %s here, so weights are dequantized: %s", fast.__name__, dtype, error
        )
        return False
    correct = bool((got - wanted).norm() < 0.05 * wanted.norm())
    if not correct:
        logger.warning("torch's %s product gave a wrong result, so weights are dequantized", fast.__name__)
    return correct


def _row_scales(x: Tensor, largest: float) -> Tensor:  # float32 [rows, 1]
    return x.abs().amax(1, keepdim=True).float().clamp_(min=1e-30) / largest
