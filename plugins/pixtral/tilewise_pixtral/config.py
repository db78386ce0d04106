"""The model's settings, from transformers' config.json or from Mistral's params.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from transformers import MistralConfig

from tilewise.contract import Checkpoint, CheckpointError, DecoderConfig, require, validated
from tilewise.layers import ViTConfig

_EPS = 1e-5  # of the vision tower's norms, which neither layout records
_TRANSFORMERS_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*")  # or their indexes


@dataclass(frozen=True)
class PixtralConfig:
    layout: Literal["transformers", "mistral"]
    decoder: DecoderConfig
    tower: ViTConfig
    rope_theta: float
    longest_edge: int
    norm_eps: float | None  # of the norm after the tower, if there is one
    merge: int | None  # the side of the squares of patches that the merger joins, if there is one
    projector_activation: str
    projector_bias: bool
    token_ids: Mapping[str, int | None]  # of the image tokens, as far as the config states them

    @property
    def cell(self) -> int:
        """The side, in pixels, of the square that one row stands for."""
        return self.tower.patch_size * (self.merge or 1)


def read_config(checkpoint: Checkpoint) -> PixtralConfig:
    """Of a repository with both layouts, the one whose weights are loaded: transformers' if they are there."""
    params = checkpoint.json("params.json")
    converted = checkpoint.config and any(any(checkpoint.folder.glob(files)) for files in _TRANSFORMERS_WEIGHTS)
    return _from_params(params) if params and not converted else _from_transformers(checkpoint.load_config())


def _from_transformers(config: Any) -> PixtralConfig:
    require("model_type", config.model_type, "llava", "mistral3")
    vision, merges = config.vision_config, config.model_type == "mistral3"
    require("vision_config.model_type", vision.model_type, "pixtral")
    require("vision_feature_layer", config.vision_feature_layer, -1)
    if not merges:
        require("vision_feature_select_strategy", config.vision_feature_select_strategy, "full")
    return PixtralConfig(
        layout="transformers",
        decoder=DecoderConfig.from_hf(config.text_config, tied=config.tie_word_embeddings),
        tower=_tower(vision, vision.hidden_act),
        rope_theta=vision.rope_parameters["rope_theta"],
        longest_edge=vision.image_size,
        norm_eps=config.text_config.rms_norm_eps if merges else None,
        merge=config.spatial_merge_size if merges else None,
        projector_activation=config.projector_hidden_act,
        projector_bias=config.multimodal_projector_bias,
        token_ids={"image_token_id": config.image_token_id},
    )


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, settings: Any) -> Any:
        """Mistral's tools write null for each feature that is off."""
        return {k: v for k, v in settings.items() if v is not None} if isinstance(settings, dict) else settings


class _VisionParams(_Settings):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_channels: Literal[3] = 3
    patch_size: PositiveInt
    image_size: PositiveInt
    max_image_size: PositiveInt | None = None
    rope_theta: float = 1e4
    add_pre_mm_projector_layer_norm: bool = False
    mm_projector_id: Literal["", "patch_merge"] = ""
    spatial_merge_size: PositiveInt = 1
    adapter_bias: bool = True
    image_token_id: int | None = None
    image_break_token_id: int | None = None
    image_end_token_id: int | None = None


class _Params(_Settings):
    """Under transformers' names, with Mistral's as aliases. The defaults are mistral-inference's."""

    model_type: Literal["transformer"] = Field("transformer", exclude=True)
    hidden_size: PositiveInt = Field(alias="dim")
    intermediate_size: PositiveInt = Field(alias="hidden_dim")
    num_hidden_layers: PositiveInt = Field(alias="n_layers")
    num_attention_heads: PositiveInt = Field(alias="n_heads")
    num_key_value_heads: PositiveInt = Field(alias="n_kv_heads")
    head_dim: PositiveInt
    vocab_size: PositiveInt
    rms_norm_eps: float = Field(alias="norm_eps")
    rope_theta: float = 1e6
    max_position_embeddings: PositiveInt = 128_000
    max_seq_len: PositiveInt | None = Field(None, exclude=True)
    max_batch_size: int = Field(0, exclude=True)  # sizes mistral-inference's cache, and is no part of the model
    sliding_window: PositiveInt | None = None
    tie_word_embeddings: bool = Field(False, alias="tied_embeddings")
    vision_encoder: _VisionParams = Field(exclude=True)


def _from_params(settings: Mapping[str, Any]) -> PixtralConfig:
    params = validated(_Params, settings, "params.json")
    vision = params.vision_encoder
    if vision.spatial_merge_size > 1 and not vision.mm_projector_id:
        raise CheckpointError("params.json has a spatial_merge_size, which needs mm_projector_id='patch_merge'")
    params.max_position_embeddings = params.max_seq_len or params.max_position_embeddings
    return PixtralConfig(
        layout="mistral",
        decoder=DecoderConfig.from_hf(MistralConfig(**params.model_dump())),
        tower=_tower(vision, "silu"),
        rope_theta=vision.rope_theta,
        longest_edge=vision.max_image_size or vision.image_size,
        norm_eps=_EPS if vision.add_pre_mm_projector_layer_norm else None,
        merge=vision.spatial_merge_size if vision.mm_projector_id else None,
        projector_activation="gelu",
        projector_bias=vision.adapter_bias,
        token_ids=vision.model_dump(include={"image_token_id", "image_break_token_id", "image_end_token_id"}),
    )


def _tower(vision: Any, activation: str) -> ViTConfig:
    return ViTConfig(
        width=vision.hidden_size,
        mlp_width=vision.intermediate_size,
        layers=vision.num_hidden_layers,
        heads=vision.num_attention_heads,
        patch_size=vision.patch_size,
        activation=activation,
        eps=_EPS,
        positions=0,
        patch_bias=False,
        norm="rms",
        pre_norm=True,
        post_norm=False,
        bias=False,
        qkv_bias=False,
        gated_mlp=True,
    )
