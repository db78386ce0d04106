"""What plugins build from."""

from tilewise.layers.basic import MLP, FusedLinear, GatedMLP, Linear, RMSNorm
from tilewise.layers.padding import pad_to_square
from tilewise.layers.pixels import as_tile, cut_tiles, merge_patches
from tilewise.layers.vit import ViT, ViTConfig, bucketed_positions
from tilewise_kernels import upload

__all__ = [
    "MLP",
    "FusedLinear",
    "GatedMLP",
    "Linear",
    "RMSNorm",
    "ViT",
    "ViTConfig",
    "as_tile",
    "bucketed_positions",
    "cut_tiles",
    "merge_patches",
    "pad_to_square",
    "upload",
]
