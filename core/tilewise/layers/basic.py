"""Linear layers, norms and MLPs over flat rows."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import tilewise_kernels as kernels
from tilewise.contract.errors import CheckpointError
from tilewise.layers.sharding import Share


class Linear(nn.Module):
    """The loader fills `weight` and `bias`, then trades them for the layout that the kernels want."""

    packed: kernels.PackedWeight
    share: Share | None = None  # all of it, unless the decoder says otherwise
    many_rows = False  # whether it always meets them, as the kernels may want to know

    def __init__(self, inputs: int | tuple[int, ...], outputs: int, *, bias: bool = True) -> None:
        """A tuple for `inputs` takes a convolution's weight, to apply to flattened patches."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, *([inputs] if isinstance(inputs, int) else inputs)))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def pack(self) -> None:
        self.packed = kernels.pack_weight(self.weight.flatten(1), self.bias, many_rows=self.many_rows)
        del self.weight, self.bias

    def forward(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        return kernels.linear(x, self.packed, activation, residual)


class FusedLinear(Linear):
    """Layers with one input, as one product. A checkpoint may hold it whole, or as siblings named by `parts`."""

    def __init__(self, inputs: int, parts: Mapping[str, int], *, bias: bool = True) -> None:
        super().__init__(inputs, sum(parts.values()), bias=bias)
        self.parts = parts


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return kernels.layer_norm(input, self.weight, self.bias, self.eps)


class MLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, activation: str, *, bias: bool = True) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, inner, bias=bias)
        self.fc2 = Linear(inner, outputs, bias=bias)
        self.activation = _known(activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.fc2(self.fc1(x, self.activation), residual=residual)


class GatedMLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, activation: str, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = FusedLinear(inputs, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down_proj = Linear(inner, outputs, bias=bias)
        self.activation = _known(activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gated = kernels.gated_activation(self.gate_up_proj(x), self.activation)
        return self.down_proj(gated, residual=residual)


def _known(activation: str) -> str:
    if activation not in kernels.ACTIVATIONS:
        raise CheckpointError(f"the activation {activation!r} is not one of {', '.join(kernels.ACTIVATIONS)}")
    return activation
