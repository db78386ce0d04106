"""The one form into which every quantized format is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Product(Protocol):
    """A prepared layer. It takes and gives what `tilewise_kernels.linear` does."""

    nbytes: int

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor: ...


class Coding(NamedTuple):
    """The level that a code stands for. By default it is the code's distance from its group's zero."""

    bits: int  # 4 or 8
    table: tuple[float, ...] = ()  # the levels of the 16 codes
    floating: bool = False  # the code is a float8_e4m3fn

    @property
    def integer(self) -> bool:
        return not (self.table or self.floating)


INT4, INT8, FLOAT8 = Coding(4), Coding(8), Coding(8, floating=True)
MIXED = 64  # neighbouring inputs


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is its code's level times its group's scale."""

    coding: Coding
    codes: Tensor  # uint8 [out, in]
    scales: Tensor  # [out, groups]
    zeros: Tensor  # uint8 [out, groups], each a code; all 0 unless the coding is an integer one
    groups: Tensor  # int64 [in], each column's group, in any order
    round_inputs: bool = False  # a product may round its inputs to 8 bits as well
    mixed: bool = False  # the codes are of the weights after `mix`, so inputs must be mixed too

    def __post_init__(self) -> None:
        if self.codes.shape != (len(self.scales), len(self.groups)) or self.zeros.shape != self.scales.shape:
            shapes = (f"{name} of {list(getattr(self, name).shape)}" for name in ("codes", "scales", "zeros", "groups"))
            raise ValueError(f"{', '.join(shapes)} do not fit together")
        if len(self.coding.table) not in (0, 16):
            raise ValueError(f"a table of {len(self.coding.table)} levels, not 16")

    @staticmethod
    def round(weight: Tensor, *, mixed: bool = False) -> "QuantizedMatrix":
        """To 8 bits, with a scale for each row."""
        weight = mix(weight.float()) if mixed else weight.to(torch.float32, copy=True)
        scales = weight.abs().amax(1, keepdim=True).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
        codes = weight.div_(scales).round_().add_(128).to(torch.uint8)
        groups = weight.new_zeros(weight.shape[1], dtype=torch.int64)
        return QuantizedMatrix(INT8, codes, scales, codes.new_full(scales.shape, 128), groups, True, mixed)

    @staticmethod
    def stack(parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """The rows of matrices that `match`."""
        codes, scales, zeros = map(torch.cat, zip(*((p.codes, p.scales, p.zeros) for p in parts), strict=True))
        return replace(parts[0], codes=codes, scales=scales, zeros=zeros)

    def match(self, other: "QuantizedMatrix") -> bool:
        own, theirs = ((each.coding, each.round_inputs, each.mixed, each.scales.shape[1]) for each in (self, other))
        return own == theirs and self.groups.equal(other.groups)

    def rows(self, index: Tensor | slice) -> "QuantizedMatrix":
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=self.zeros[index])

    def columns(self, index: Tensor | slice) -> "QuantizedMatrix":
        """A group that is cut keeps its scale, so any cut is exact."""
        if self.mixed:
            raise ValueError("a mixed matrix has no columns of its own; cut the weight before it is rounded")
        used, groups = self.groups[index].unique(return_inverse=True)
        return replace(
            self, codes=self.codes[:, index], scales=self.scales[:, used], zeros=self.zeros[:, used], groups=groups
        )

    def dequantize(self) -> Tensor:  # float32 [out, in]
        if self.coding.table:
            levels = _table(self.coding.table, self.codes.device)[self.codes.int()]
        elif self.coding.floating:
            levels = self.codes.view(torch.float8_e4m3fn).float()
        else:
            levels = self.codes.float().sub_(self._by_column(self.zeros))
        weight = levels.mul_(self._by_column(self.scales))
        return mix(weight) if self.mixed else weight

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def symmetric(self) -> bool:
        return bool((self.zeros == 2 ** (self.coding.bits - 1)).all())

    def _by_column(self, values: Tensor) -> Tensor:
        return values if values.shape[1] == 1 else values[:, self.groups]


def signed_levels(codes: Tensor) -> Tensor:  # int8
    """Of symmetric 8-bit codes."""
    return (codes ^ 128).view(torch.int8)


def mix(rows: Tensor) -> Tensor:
    """Hadamard's transform of every `MIXED` values, which spreads an outlier among them.

    It keeps the product of two rows, and undoes itself.
    """
    signs = reduce(torch.kron, [rows.new_tensor([[1, 1], [1, -1]])] * (MIXED.bit_length() - 1))
    return (rows.unflatten(1, (-1, MIXED)) @ (signs * MIXED**-0.5)).flatten(1)


@cache
def _table(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, because a captured graph cannot copy from the host."""
    return torch.tensor(levels, device=device)
