"""What a patch's position is encoded with: frequencies, or a learned table."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tilewise.contract.geometry import Grid


def position_frequencies(theta: float, count: int) -> Tensor:  # float32 [count]
    """In radians for each step of position. They fall geometrically from 1 towards 1 / `theta`."""
    return 1.0 / theta ** (torch.arange(count, dtype=torch.float32) / count)


def stretch_table(
    table: Tensor,  # [side * side, width]
    grid: Grid,
    mode: Literal["bilinear", "bicubic"],
    *,
    align_corners: bool = False,
) -> Tensor:  # float32 [patches, width]
    """A square position table, resampled to another grid."""
    square = table.float().unflatten(0, (1, math.isqrt(len(table)), -1)).permute(0, 3, 1, 2)
    return F.interpolate(square, grid, mode=mode, align_corners=align_corners).permute(0, 2, 3, 1).flatten(0, 2)
