"""A CLIP or SigLIP tower, read before its end, and a two-layer projector. Each patch becomes a row."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewise.contract import (
    Checkpoint,
    CheckpointError,
    DecoderConfig,
    Jagged,
    ModelSpec,
    PlanT,
    Tiles,
    VisionModel,
    WeightMap,
    feature_depth,
    require,
)
from tilewise.layers import MLP, ViT, ViTConfig, prefix_of, transformers_renames
from tilewise_llava.anyres import AnyResPlan, NextProcessor, OneVisionProcessor
from tilewise_llava.chat import missing_template
from tilewise_llava.processor import LlavaProcessor, OneTileProcessor

ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>")  # ChatML, Llama 3 and Phi-3; configs often omit them


@dataclass(frozen=True)
class Features:
    """What the projector takes from the tower."""

    tower: ViTConfig  # up to the last layer that is read
    depths: tuple[int, ...]  # the states after so many layers, side by side
    dropped: int  # from the start of each tile

    @staticmethod
    def of(config: Any) -> "Features":
        vision, chosen = config.vision_config, config.vision_feature_layer
        require("the vision tower", vision.model_type, "clip_vision_model", "siglip_vision_model")
        indices = chosen if chosen and isinstance(chosen, list) else [chosen]
        depths = tuple(feature_depth("vision_feature_layer", index, vision.num_hidden_layers) for index in indices)

        clip = vision.model_type == "clip_vision_model"
        tower = replace(ViTConfig.from_hf(vision), layers=max(depths), post_norm=False)
        tower = replace(tower, class_token=clip, pre_norm=clip, patch_bias=not clip)
        strategy = config.vision_feature_select_strategy
        if config.model_type == "llava":  # as trained in transformers, where "default" costs SigLIP its first patch
            return Features(tower, depths, dropped=int(strategy == "default"))
        if clip:  # a canvas has a place for every patch and none for a class token
            require("vision_feature_select_strategy", strategy, "default")
        return Features(tower, depths, dropped=int(clip))

    @property
    def rows(self) -> int:
        return self.tower.positions + self.tower.class_token - self.dropped

    @property
    def width(self) -> int:
        return self.tower.width * len(self.depths)


class LlavaVision(VisionModel[PlanT]):
    def __init__(self, config: Any, features: Features) -> None:
        super().__init__()
        width = config.text_config.hidden_size
        self.features = features
        self.tower = ViT(features.tower)
        self.projector = MLP(
            features.width, width, width, config.projector_hidden_act, bias=config.multimodal_projector_bias
        )

    def encode(self, tiles: Tiles) -> Jagged:
        states = self.tower.states_after(self.features.depths, tiles)
        kept = [read.values.unflatten(0, (len(tiles), -1))[:, self.features.dropped :] for read in states]
        rows = self.project(torch.cat(kept, dim=-1).flatten(0, 1))
        return Jagged.from_lengths(rows, [self.features.rows] * len(tiles))

    def project(self, features: Tensor) -> Tensor:
        return self.projector(features)


class AnyResVision(LlavaVision[AnyResPlan]):
    def __init__(self, config: Any, features: Features) -> None:
        super().__init__(config, features)
        self.side = config.vision_config.image_size // config.vision_config.patch_size
        self.newline = nn.Parameter(torch.empty(config.text_config.hidden_size))

    def arrange(self, features: Jagged, plan: AnyResPlan) -> Tensor:
        overview, tiles = features.values.tensor_split([self.side**2])
        if (canvas := plan.canvas) is None:
            return torch.cat([overview, self.newline[None]])
        patches = tiles.unflatten(0, (*canvas.tiles, self.side, self.side)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        for axis, length in enumerate(canvas.unpadded):
            patches = patches.narrow(axis, (patches.shape[axis] - length) // 2, length)
        if canvas.pooled != canvas.unpadded:
            patches = F.interpolate(patches.movedim(2, 0)[None], canvas.pooled, mode="bilinear")[0].movedim(0, 2)
        lines = torch.cat([patches, self.newline.expand(len(patches), 1, -1)], dim=1)
        return torch.cat([overview, lines.flatten(0, 1)])


def weight_map(names: Collection[str], unread_layers: range) -> WeightMap:
    tower = prefix_of("embeddings.patch_embedding.weight", names, "vision_tower.vision_model.")
    unread = ["post_layernorm", "head", *(f"encoder.layers.{layer}" for layer in unread_layers)]
    renames = {
        r"^vision\.tower\.layers": f"{tower}encoder.layers",
        r"^vision\.tower\.pre_layernorm": f"{tower}pre_layrnorm",
        r"^vision\.newline": prefix_of("image_newline", names, "") + "image_newline",
    }
    unused = [re.escape(f"{tower}{module}.") for module in unread]
    return WeightMap(renames | transformers_renames(names, tower), unused)


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    if "mm_vision_tower" in checkpoint.config and "text_config" not in checkpoint.config:
        raise CheckpointError("it is in the layout of LLaVA's own code; use its conversion under llava-hf on the hub")
    config = checkpoint.load_config()
    features, one_tile = Features.of(config), config.model_type == "llava"
    processor: LlavaProcessor[Any, Any]
    if one_tile:
        processor = OneTileProcessor(checkpoint, config, features.rows)
    else:
        processor = (NextProcessor if config.model_type == "llava_next" else OneVisionProcessor)(checkpoint, config)
    tokenizer = processor.hf.tokenizer
    return ModelSpec(
        processor=processor,
        vision=partial(LlavaVision if one_tile else AnyResVision, config, features),
        decoder=DecoderConfig.from_hf(config.text_config, tied=config.tie_word_embeddings),
        weights=partial(weight_map, unread_layers=range(features.tower.layers, config.vision_config.num_hidden_layers)),
        chat_template=checkpoint.chat_template() or missing_template(config, tokenizer, processor.placeholder),
        stop_tokens=[token for token in ENDS_OF_TURN if token in tokenizer.get_added_vocab()],
        feature_width=features.width if one_tile else None,
    )
