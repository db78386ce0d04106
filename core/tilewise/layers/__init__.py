"""What plugins build from."""

from tilewise.layers.basic import MLP, FusedLinear, GatedMLP, Linear, RMSNorm
from tilewise.layers.chat import turn_template
from tilewise.layers.cropping import center_crop
from tilewise.layers.padding import pad_to_square
from tilewise.layers.pixels import as_tile, cut_tiles, merge_each_tile, merge_patches, shape_only
from tilewise.layers.positions import position_frequencies, stretch_table
from tilewise.layers.renames import ORIGINAL_LLAMA, TIMM_VIT, decoder_renames, prefix_of, transformers_renames
from tilewise.layers.sentencepiece_bpe import sentencepiece_tokenizer
from tilewise.layers.vit import ViT, ViTConfig, bucketed_positions, rotary_angles
from tilewise_kernels import resize, upload

__all__ = [
    "MLP",
    "ORIGINAL_LLAMA",
    "TIMM_VIT",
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
    "merge_each_tile",
    "merge_patches",
    "pad_to_square",
    "position_frequencies",
    "prefix_of",
    "resize",
    "rotary_angles",
    "sentencepiece_tokenizer",
    "shape_only",
    "stretch_table",
    "transformers_renames",
    "turn_template",
    "upload",
]
