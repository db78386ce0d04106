"""A quantized layer in the layout of the CPU's kernels.

torch's int4 and int8 products are made for one row and take no table of levels, and its binding of oneDNN's int8
product takes one scale for all of the inputs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.activations import finish
from tilewise_kernels.llvm import dense, fixed
from tilewise_kernels.llvm.compiler import DTYPES, Kernel, has_avx2_registers, has_vnni, target, threads_for
from tilewise_kernels.llvm.functions import FUSED
from tilewise_kernels.quantized import nibbles, rounded, shorts, tiled
from tilewise_kernels.quantized.arithmetic import SHIFTS, Floats, Pairs
from tilewise_kernels.quantized.matrix import INT8, QuantizedMatrix, signed_levels


class CpuProduct:
    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._dtype = dtype if dtype in DTYPES else torch.float32
        scattered = matrix.coding.bits == 4 and (matrix.groups.diff() < 0).any()  # by GPTQ's act-order
        order = matrix.groups.argsort(stable=True) if scattered else None
        in_integers = _in_integers(matrix if order is None else matrix.columns(order), bias, self._dtype)
        self._product = in_integers or _Decoding(matrix, bias, self._dtype)
        self._order = order if in_integers else None  # `_Decoding` has one of its own
        self.nbytes = self._product.nbytes + (0 if self._order is None else self._order.nbytes)

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if x.dtype != self._dtype:
            return finish(self(x.to(self._dtype), activation).to(x.dtype), None, residual)
        if activation is not None and activation not in FUSED:
            return finish(self(x), activation, residual)
        if self._order is not None and x.shape[-1] == len(self._order):  # the product refuses any other width
            x = x.index_select(-1, self._order)
        return self._product(x, activation, residual)


def _in_integers(matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype) -> dense.Product | None:
    if matrix.coding.bits == 4:
        return nibbles.product(matrix, bias) if dtype == torch.bfloat16 and has_avx2_registers() else None
    tile = _tile_for(matrix, dtype)
    return dense.Product(matrix.codes, bias, tile, dtype, matrix.scales.float()) if tile else None


def _tile_for(matrix: QuantizedMatrix, dtype: torch.dtype) -> type[dense.Tile] | None:
    by_row = matrix.coding == INT8 and matrix.scales.shape[1] == 1 and matrix.symmetric
    if matrix.mixed:
        if by_row != has_vnni():
            raise ValueError("this mixed matrix was rounded for another processor; make it with to_int8")
        return rounded.MixingTile if by_row else shorts.ShortTile
    if by_row and matrix.round_inputs and has_vnni():
        return rounded.RoundedTile
    if by_row and fixed.pays(dtype) and fixed.suits(signed_levels(matrix.codes).to(dtype)):
        return rounded.WideningStrassenTile
    return None


class _Decoding:
    """Turns codes into floats as it multiplies."""

    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        machine = target()
        self._outputs, self._inputs = matrix.codes.shape
        self._dtype, self._scale_dtype = dtype, matrix.scales.dtype
        self._panel = panel = machine.lanes * machine.registers // 8
        self._most_together = 6 if machine.lanes == 16 else 4
        arithmetic = Pairs if machine.pairs and dtype == torch.bfloat16 else Floats
        self._arithmetic = arithmetic(matrix.coding, machine.lanes)
        self._kernels: dict[tuple[int, str | None], Kernel] = {}

        columns, spans = _spans(matrix.groups, len(SHIFTS[matrix.coding.bits]))
        self._width = len(columns)
        self._columns = None if columns.equal(torch.arange(self._inputs, device="cpu")) else columns
        codes = matrix.codes if self._columns is None else F.pad(matrix.codes, (0, 1))[:, columns]
        bias = (codes.new_zeros(self._outputs) if bias is None else bias).float()
        parts = (_words(codes, matrix.coding.bits), matrix.zeros, bias[:, None], matrix.scales)
        self._tensors = (*(_by_panel(part, panel) for part in parts), spans)
        self._sizes = (len(spans), self._width, matrix.scales.shape[1], self._outputs)
        self.nbytes = sum(tensor.nbytes for tensor in (*self._tensors, self._columns) if tensor is not None)

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
        *leading, width = x.shape
        if width != self._inputs:
            raise ValueError(f"rows of {width} values, but the layer takes {self._inputs}")
        out, rows = x.new_empty((*leading, self._outputs)), math.prod(leading)
        if residual is not None and (residual.shape != out.shape or residual.dtype != out.dtype):
            return self(x, activation, None) + residual
        added = None if residual is None else residual.contiguous()
        x = x.contiguous() if self._columns is None else F.pad(x, (0, 1)).index_select(-1, self._columns).contiguous()
        self._kernel(min(rows, 2 * self._most_together), activation)(
            threads_for(rows * self._width * self._outputs // 4),
            rows,
            *(x.data_ptr(), out.data_ptr(), 0 if added is None else added.data_ptr()),
            *map(Tensor.data_ptr, self._tensors),
            *self._sizes,
        )
        return out

    def _kernel(self, rows: int, activation: str | None) -> Kernel:
        """Rows that do not all fit in the registers go in two equal bunches, or in full ones."""
        if (rows, activation) not in self._kernels:
            many = rows > self._most_together
            together, last = (rows + 1) // 2 if many else max(rows, 1), (self._outputs - 1) % self._panel + 1
            sizes = (self._dtype, self._scale_dtype, self._panel, last, together, many)
            self._kernels[rows, activation] = tiled.product(self._arithmetic, *sizes, activation)
        return self._kernels[rows, activation]


def _spans(groups: Tensor, per_word: int) -> tuple[Tensor, Tensor]:
    """The columns by group, and each span's first word, number of words and group.

    A group is filled up to whole words with a column beyond the last, whose input is 0.
    """
    columns: list[Tensor] = []
    spans, first = [], 0
    for group, members in enumerate(groups.argsort(stable=True).split(groups.bincount().tolist())):
        for piece in members.split(tiled.SPAN):
            columns.append(F.pad(piece, (0, -len(piece) % per_word), value=len(groups)))
            spans.append((first, len(columns[-1]) // per_word, group))
            first += spans[-1][1]
    return torch.cat(columns), groups.new_tensor(spans)


def _words(codes: Tensor, bits: int) -> Tensor:  # int32 [out, words]
    if bits == 4:
        by_place = [codes[:, SHIFTS[4].index(shift) :: 8] for shift in range(0, 32, 4)]
        codes = torch.stack([low | high << 4 for low, high in zip(by_place[::2], by_place[1::2], strict=True)], dim=2)
    return codes.flatten().view(torch.int32).view(len(codes), -1)


def _by_panel(values: Tensor, panel: int) -> Tensor:  # [out, columns] -> [panels, columns, panel]
    return F.pad(values, (0, 0, 0, -len(values) % panel)).unflatten(0, (-1, panel)).transpose(1, 2).contiguous()
