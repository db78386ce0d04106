"""One set of settings, from the authors' config or from transformers'."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig, InternVLVisionConfig
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from tilewise.contract import Checkpoint, CheckpointError, DecoderConfig, feature_depth, require
from tilewise.layers import ViTConfig

_DECODERS = {
    "InternLM2ForCausalLM": "llama",  # but for its weights' names and order
    "LlamaForCausalLM": "llama",
    "Phi3ForCausalLM": "phi3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_INTERNVIT_6B = {  # what the authors' code assumes where a config is silent
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "norm_type": "rms_norm",
}


@dataclass(frozen=True)
class Config:
    native: bool  # the authors' layout
    tower: ViTConfig  # up to the layer whose output is used
    decoder: DecoderConfig
    merge: int  # a square of this many patches a side becomes one row
    image_processor: Any
    activation: str = "gelu"  # the projector's
    transposed: bool = False  # a tile's rows run column by column


def read_config(checkpoint: Checkpoint) -> Config:
    return _native(checkpoint.config) if checkpoint.config["model_type"] == "internvl_chat" else _hf(checkpoint)


def _native(config: Mapping[str, Any]) -> Config:
    theirs = _INTERNVIT_6B | config["vision_config"]
    require("image_fold", config.get("image_fold"), None)
    require("vision_config.use_moe", theirs.get("use_moe", False), False)
    renamed = {"attention_bias": theirs.get("qkv_bias", False), "use_qk_norm": theirs.get("qk_normalization", True)}
    vision = InternVLVisionConfig(**theirs | renamed)
    side = config.get("force_image_size") or theirs["image_size"]
    # The authors' code does not read preprocessor_config.json, and their training does not save it.
    image_processor = GotOcr2ImageProcessorPil(
        size={"height": side, "width": side},
        crop_to_patches=config.get("dynamic_image_size", False),
        min_patches=config.get("min_dynamic_patch", 1),
        max_patches=config.get("max_dynamic_patch", 6),
        image_mean=IMAGENET_DEFAULT_MEAN,
        image_std=IMAGENET_DEFAULT_STD,
    )
    vars(image_processor).update({name: config.get(name, False) for name in ("use_thumbnail", "pad2square")})
    depth = feature_depth("select_layer", config.get("select_layer", -1), vision.num_hidden_layers)
    tower, merge = _tower(vision, side, depth, config.get("downsample_ratio", 0.5))
    transposed = config.get("ps_version", "v1") == "v1"
    return Config(True, tower, _decoder(config["llm_config"]), merge, image_processor, transposed=transposed)


def _hf(checkpoint: Checkpoint) -> Config:
    config, image_processor = checkpoint.load_config(), checkpoint.load_image_processor()
    vision, size = config.vision_config, image_processor.size
    require("vision_feature_select_strategy", config.vision_feature_select_strategy, "default")
    require("vision_config.use_mean_pooling", vision.use_mean_pooling, True)
    require("vision_config.use_absolute_position_embeddings", vision.use_absolute_position_embeddings, True)
    require("the image processor's width", size.width, size.height)
    # transformers' combined processor turns tiling on, whatever the file says.
    vars(image_processor).update(crop_to_patches=True, use_thumbnail=True, pad2square=False)
    depth = feature_depth("vision_feature_layer", config.vision_feature_layer, vision.num_hidden_layers)
    tower, merge = _tower(vision, size.height, depth, config.downsample_ratio)
    decoder = DecoderConfig.from_hf(config.text_config, tied=config.tie_word_embeddings)
    return Config(False, tower, decoder, merge, image_processor, config.projector_hidden_act)


def _tower(vision: Any, side: int, depth: int, downsample_ratio: float) -> tuple[ViTConfig, int]:
    """For tiles of `side` pixels, whatever size it was trained at. With it comes `Config.merge`."""
    require("vision_config.norm_type", vision.norm_type, "layer_norm", "rms_norm")
    require("downsample_ratio", downsample_ratio, 1, 0.5, 0.25, 0.125)
    vision.image_size, vision.patch_size, merge = side, vision.patch_size[0], round(1 / downsample_ratio)
    if side % (cell := vision.patch_size * merge):
        raise CheckpointError(f"a tile is {side} pixels a side, but must be a multiple of {cell}")
    tower = replace(
        ViTConfig.from_hf(vision),
        layers=depth,
        class_token=True,
        norm="rms" if vision.norm_type == "rms_norm" else "layer",
        post_norm=False,
        qkv_bias=vision.attention_bias,
        qk_norm=vision.use_qk_norm,
        layer_scale=True,
    )
    return tower, merge


def _decoder(config: Mapping[str, Any]) -> DecoderConfig:
    architecture = config["architectures"][0]
    require("llm_config.architectures", architecture, *_DECODERS)
    settings = {**config, "model_type": _DECODERS[architecture]}
    if architecture == "InternLM2ForCausalLM":
        settings["attention_bias"] = config.get("bias", True)
    if architecture == "Phi3ForCausalLM" and config.get("rope_scaling"):
        # transformers reads Phi-3's "yarn" as LongRoPE, but the authors' code scales it otherwise.
        require("llm_config.rope_scaling.type", config["rope_scaling"].get("type", "longrope"), "su", "longrope")
        short = config.get("original_max_position_embeddings", 4096)
        settings["rope_scaling"] = config["rope_scaling"] | {  # transformers 5.17 does not infer these from "su"
            "rope_type": "longrope",
            "original_max_position_embeddings": short,
            "factor": config["max_position_embeddings"] / short,
        }
    return DecoderConfig.from_hf(AutoConfig.for_model(**settings))
