"""What plugins build from."""

from tilewise.layers.basic import MLP, FusedLinear, GatedMLP, Linear, RMSNorm
from tilewise.layers.chat import turn_template
from tilewise.layers.cropping import center_crop
from tilewise.layers.padding import pad_to_square
from tilewise.layers.pixels import as_tile, cut_tiles, merge_patches, shape_only
from tilewise.layers.renames import ORIGINAL_LLAMA, decoder_renames, prefix_of
from tilewise.layers.sentencepiece_bpe import sentencepiece_tokenizer
from tilewise.layers.vit import ViT, ViTConfig, bucketed_positions, rotary_angles
from tilewise_kernels import upload

__all__ = [
    "MLP",
    "ORIGINAL_LLAMA",
    "FusedLinear",
    "GatedMLP",
    "Linear",
    "RMSNorm",
    "ViT",
    "ViTConfig",
    "as_tile",
    "bucketed_positions",
    "center_crop",
    "cut_tiles",
    "decoder_renames",
    "merge_patches",
    "pad_to_square",
    "prefix_of",
    "rotary_angles",
    "sentencepiece_tokenizer",
    "shape_only",
    "turn_template",
    "upload",
]
