"""What tells the three generations apart."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewise.contract import Checkpoint, CheckpointError, DecoderConfig
from tilewise.layers import ViTConfig

TIME, ROW, COLUMN = range(3)  # the axes of a position


@dataclass(frozen=True)
class QwenVLConfig:
    generation: float  # 2, 2.5 or 3
    tower: ViTConfig
    rope_theta: float  # the tower's
    merge: int  # a square of this many patches a side becomes one row
    deepstack: tuple[int, ...]  # the tower's states after these numbers of layers go to the decoder's first layers
    decoder: DecoderConfig


def read_config(checkpoint: Checkpoint) -> QwenVLConfig:
    config = checkpoint.load_config()
    generation = {"qwen2_vl": 2, "qwen2_5_vl": 2.5, "qwen3_vl": 3}[config.model_type]
    vision, text = config.vision_config, config.text_config
    indexes = list(vision.deepstack_visual_indexes) if generation == 3 else []
    if indexes != [index for index in range(vision.depth) if index in indexes]:
        raise CheckpointError(f"deepstack_visual_indexes is {indexes}, but must rise within {vision.depth} layers")
    text.eos_token_id = getattr(text, "eos_token_id", None)  # Qwen3-VL's class has no default
    decoder = DecoderConfig(
        text,
        qkv_bias=generation < 3 or text.attention_bias,
        output_bias=generation == 3 and text.attention_bias,
        qk_norm=generation == 3,
        tied=config.tie_word_embeddings,
        early_layers=len(indexes),
    )
    return QwenVLConfig(
        generation,
        _tower(vision, generation),
        rope_theta=(getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0),
        merge=vision.spatial_merge_size,
        deepstack=tuple(index + 1 for index in indexes),
        decoder=replace(decoder, rope_axes=_rope_axes(decoder, interleaved=generation == 3)),
    )


def _tower(vision: Any, generation: float) -> ViTConfig:
    tower = partial(
        ViTConfig,
        layers=vision.depth,
        heads=vision.num_heads,
        patch_size=vision.patch_size,
        activation=vision.hidden_act,
        eps=1e-6,
        post_norm=False,
    )
    if generation == 2:
        return tower(vision.embed_dim, int(vision.embed_dim * vision.mlp_ratio), positions=0, patch_bias=False)
    widths = vision.hidden_size, vision.intermediate_size
    if generation == 3:
        return tower(*widths, positions=vision.num_position_embeddings, stretch_positions=True)
    return tower(
        *widths,
        positions=0,
        patch_bias=False,
        norm="rms",
        gated_mlp=True,
        window=vision.window_size // vision.patch_size // vision.spatial_merge_size * vision.spatial_merge_size,
        global_layers=tuple(vision.fullatt_block_indexes),
    )


def _rope_axes(decoder: DecoderConfig, *, interleaved: bool) -> tuple[int, ...]:
    """The frequencies are shared out in three runs, or dealt in turn until rows and columns have their share."""
    frequencies = decoder.head_dim // 2
    shares = decoder.hf.rope_parameters.get("mrope_section", [24, 20, 20] if interleaved else [16, 24, 24])
    if len(shares) != 3 or sum(shares) != frequencies:
        raise CheckpointError(f"mrope_section is {shares}, but must be three shares of {frequencies} frequencies")
    if interleaved:
        return tuple(index % 3 if index // 3 < shares[index % 3] else TIME for index in range(frequencies))
    return tuple(axis for axis in (TIME, ROW, COLUMN) for _ in range(shares[axis]))
