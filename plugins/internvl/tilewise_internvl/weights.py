"""What the weights are called in each layout, and how those that differ from ours are read."""

import math
import re
from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from tilewise.contract import DecoderConfig, Grid, WeightMap
from tilewise.layers import ORIGINAL_LLAMA, TIMM_VIT, prefix_of, stretch_table, transformers_renames
from tilewise_internvl.config import Config

_LORA_SCALE = 2  # the authors' code fixes alpha at twice the rank

_NATIVE = TIMM_VIT | {
    r"^decoder\.lm_head": "language_model.lm_head",
    r"^decoder": "language_model.model",
    r"^vision\.tower\.layers": "vision_model.encoder.layers",
    r"^vision\.tower": "vision_model",
    r"position_embedding\.weight": "position_embedding",
    r"scale(\d)": r"ls\1",
    r"^vision\.norm": "mlp1.0",
    r"^vision\.projector\.fc1": "mlp1.1",
    r"^vision\.projector\.fc2": "mlp1.3",
}
_INTERNLM2 = ORIGINAL_LLAMA | {r"self_attn\.qkv_proj": "attention.wqkv", r"self_attn\.o_proj": "attention.wo"}
_HF = {
    r"^vision\.tower\.layers": "vision.tower.encoder.layer",
    "class_embedding": "cls_token",
    "patch_embedding": "patch_embeddings.projection",
    r"position_embedding\.weight": "position_embeddings",
    r"^(vision.*)self_attn": r"\1attention",
    "out_proj": "projection_layer",
    "layer_norm1": "layernorm_before",
    "layer_norm2": "layernorm_after",
    r"scale(\d)": r"lambda_\1",
    r"^vision\.norm": "vision.layer_norm",
}


def weight_map(config: Config, names: Collection[str]) -> WeightMap:
    if config.native:
        internlm2 = any(".tok_embeddings." in name for name in names)
        renames = _NATIVE | (_INTERNLM2 if internlm2 else {}) | _lora_renames(names)
    else:
        renames = _HF | transformers_renames(names, prefix_of("embeddings.cls_token", names, "vision_tower."))
    used = "|".join(map(str, range(config.tower.layers)))
    return WeightMap(renames, [rf"encoder\.layers?\.(?!({used})\.)", r"\.mask_token$"], partial(_read, config))


def _lora_renames(names: Collection[str]) -> dict[str, str]:
    """PEFT nests a model that it adapts under `base_model.model`, and each adapted layer under `base_layer`."""
    models = {name.partition(".")[0] for name in names if ".base_model.model." in name}
    layers = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    renames = {rf"^{re.escape(model)}(?=\.)": r"\g<0>.base_model.model" for model in models}
    return renames | ({rf"^({'|'.join(map(re.escape, layers))})\.": r"\1.base_layer."} if layers else {})


def _read(config: Config, weights: Mapping[str, Tensor], name: str) -> Tensor:
    weight = weights[name]
    layer = name.removesuffix(".weight").removesuffix(".base_layer")
    if f"{layer}.lora_A.default.weight" in weights:
        down, up = (weights[f"{layer}.lora_{side}.default.weight"].float() for side in "AB")
        weight = weight.float().addmm(up, down, alpha=_LORA_SCALE)
    if ".wqkv." in name:
        return _ungrouped(weight, config.decoder)
    if name.endswith(("class_embedding", "cls_token")):
        return weight.flatten()
    if ".position_embedding" in name:  # [1, 1 + patches, width], for the class token and the size it was trained at
        side = math.isqrt(config.tower.positions)
        return torch.cat([weight[0, :1], stretch_table(weight[0, 1:], Grid(side, side), "bicubic")])
    return weight


def _ungrouped(weight: Tensor, decoder: DecoderConfig) -> Tensor:
    """InternLM2 keeps each key and value head after its own query heads."""
    groups = weight.unflatten(0, (decoder.kv_heads, -1, decoder.head_dim))
    return torch.cat([part.flatten(0, 2) for part in groups.tensor_split((-2, -1), dim=1)])
