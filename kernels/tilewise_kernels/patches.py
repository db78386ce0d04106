"""From a tile's pixels to a vision tower's input."""

import torch
from torch import Tensor

from tilewise_kernels.dispatch import INTERPRETED, kernel


def patchify(tile: Tensor, patch_size: int, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """Cut a `tile`, [height, width, 3], into normalised patches, [patches, 3 * patch_size ** 2].

    Patches run row by row, each flattened as a convolution's weight is. Pixels beyond the last whole patch are dropped.
    """
    if (tile.is_cuda or INTERPRETED) and (fused := kernel("patchify", tile.device, dtype, patch_size)):
        return fused(tile, patch_size, scale, shift, dtype)
    rows, columns = tile.shape[0] // patch_size, tile.shape[1] // patch_size
    grid = tile[: rows * patch_size, : columns * patch_size].reshape(rows, patch_size, columns, patch_size, 3)
    pixels = grid.permute(0, 2, 4, 1, 3).reshape(rows * columns, 3, patch_size**2)
    return pixels.to(torch.float32, copy=True).mul_(scale[:, None]).add_(shift[:, None]).flatten(1).to(dtype)
