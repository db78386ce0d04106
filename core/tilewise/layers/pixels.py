"""Cutting images into tiles, and folding patches into rows."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from tilewise.contract.geometry import Grid, Size
from tilewise.contract.jagged import Jagged
from tilewise_kernels import Pixels


def as_tile(image: Image | Pixels) -> Tensor:  # uint8 [height, width, 3]
    return torch.from_numpy(np.array(image))


def shape_only(size: Size) -> NDArray[np.uint8]:  # [3, height, width]
    """Takes no memory. It is for transformers' geometry helpers, which ask for an image and read only its shape."""
    return np.broadcast_to(np.uint8(0), (3, size.height, size.width))


def cut_tiles(image: Image | Pixels, tile: Size) -> list[Tensor]:
    """Row by row. Those that reach beyond the image are filled with black."""
    pixels = np.asarray(image)
    height, width = pixels.shape[:2]
    if height % tile.height or width % tile.width:
        pixels = np.pad(pixels, [(0, -height % tile.height), (0, -width % tile.width), (0, 0)][: pixels.ndim])
    return [
        as_tile(pixels[top : top + tile.height, left : left + tile.width])
        for top in range(0, height, tile.height)
        for left in range(0, width, tile.width)
    ]


def merge_patches(
    values: Tensor,  # [patches, width], of one or more tiles with this grid
    grid: Grid,
    side: int,
) -> Tensor:  # [patches / side**2, width * side**2]
    """Concatenates each square of `side` by `side` patches, row by row: the "pixel shuffle" of the papers."""
    width = values.shape[-1]
    squares = values.reshape(-1, side, grid.columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side * width)


def merge_each_tile(states: Jagged, grids: Sequence[Grid], side: int) -> Jagged:
    """`merge_patches`, for tiles whose grids differ."""
    return Jagged.of([merge_patches(tile, grid, side) for tile, grid in zip(states, grids, strict=True)])
