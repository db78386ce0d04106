"""Matrix products with weights that are prepared once."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.activations import activate


@dataclass(frozen=True, slots=True)
class PackedWeight:
    matrix: Tensor
    bias: Tensor | None


def pack_weight(weight: Tensor, bias: Tensor | None) -> PackedWeight:
    return PackedWeight(weight, bias)


def linear(x: Tensor, weight: PackedWeight, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
    y = F.linear(x, weight.matrix, weight.bias)
    if activation is not None:
        return activate(y, activation)
    return y if residual is None else y.add_(residual)
