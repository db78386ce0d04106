"""Rotary position embeddings, in transformers' rotate-half convention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel


@dataclass(frozen=True, slots=True)
class Rotation:
    cos: Tensor  # [rows, 1, head_dim]
    sin: Tensor  # [rows, 1, head_dim], the first half negated


def rotation(angles: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Rotation:
    """Prepare float32 `angles`, [rows, head_dim / 2], for every layer of a step."""
    cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
    return Rotation(torch.cat((cos, cos), -1)[:, None], torch.cat((-sin, sin), -1)[:, None])


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate `x`, [rows, heads, head_dim]."""
    if (x.is_cuda or INTERPRETED) and (fused := kernel("rotate", x.device, x.dtype, *x.shape[1:])):
        return fused(x, rotation)
    return (x * rotation.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), rotation.sin)
