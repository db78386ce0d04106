"""The layer that takes the place of a `Linear` whose weight is quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise_kernels.quantized import Product, QuantizedMatrix, prepare

type Part = QuantizedMatrix | Tensor


class QuantizedLinear(nn.Module):
    """The parts of a fused layer make one product where they are quantized alike, and one each where not."""

    def __init__(self, parts: Sequence[Part], bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        first, *others = matrices = [part for part in parts if isinstance(part, QuantizedMatrix)]
        if others and len(matrices) == len(parts) and all(map(first.match, others)):
            parts = [QuantizedMatrix.stack(matrices)]
        biases = [None] * len(parts) if bias is None else bias.split([part.shape[0] for part in parts])
        self._products: list[Product] = [
            prepare(part, own, dtype, device) if isinstance(part, QuantizedMatrix) else _Dense(part, own, dtype, device)
            for part, own in zip(parts, biases, strict=True)
        ]
        self.nbytes = sum(product.nbytes for product in self._products)

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        if len(self._products) == 1:
            return self._products[0](x, activation, residual)
        return kernels.finish(torch.cat([product(x) for product in self._products], dim=-1), activation, residual)


class _Dense:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        weight = weight.to(device, dtype, copy=True)
        self._packed = kernels.pack_weight(weight, None if bias is None else bias.to(device, dtype, copy=True))
        self.nbytes = weight.nbytes

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return kernels.linear(x, self._packed, activation, residual)
