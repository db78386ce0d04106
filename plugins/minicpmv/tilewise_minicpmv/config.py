"""The settings that the authors' configuration classes would read, and what tells the two versions apart."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig, Idefics2VisionConfig, PreTrainedTokenizerFast, Qwen2Tokenizer, SiglipVisionConfig

from tilewise.contract import CheckpointError, DecoderConfig, require
from tilewise.layers import ViTConfig, turn_template

_SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}


@dataclass(frozen=True)
class Version:
    decoder_type: str
    tower_config: Any  # the transformers class whose defaults the authors' tower has
    tokenizer: Any  # the transformers class to which the authors' adds only names
    stop_tokens: tuple[str, ...]
    chat_template: str


V2_5 = Version(
    "llama",
    Idefics2VisionConfig,
    PreTrainedTokenizerFast,
    ("<|eot_id|>", "<|end_of_text|>"),
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content.strip() }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
)
V2_6 = Version(
    "qwen2",
    SiglipVisionConfig,
    Qwen2Tokenizer,
    ("<|im_end|>", "<|endoftext|>"),
    turn_template("You are a helpful assistant."),
)
_VERSIONS = {"2.5": V2_5, "2.6": V2_6}


@dataclass(frozen=True)
class MiniCPMVConfig:
    version: Version
    decoder: DecoderConfig
    tower: ViTConfig
    dropped_layers: range  # of the tower; a checkpoint may still hold their weights
    queries: int  # the rows of a tile


def read_config(config: dict[str, Any]) -> MiniCPMVConfig:
    version = _version(config)
    require("scale_emb", config.get("scale_emb", 1), 1)
    tower = ViTConfig.from_hf(version.tower_config(**(config.get("vision_config") or _SO400M)))
    depth = tower.layers - 1 if config.get("drop_vision_last_layer", True) else tower.layers
    # The decoder's settings lie at the top level, among the rest.
    text = {name: value for name, value in config.items() if name not in ("model_type", "vision_config")}
    decoder = DecoderConfig.from_hf(AutoConfig.for_model(version.decoder_type, **text))
    queries = config.get("query_num", 64)
    return MiniCPMVConfig(version, decoder, replace(tower, layers=depth), range(depth, tower.layers), queries)


def _version(config: dict[str, Any]) -> Version:
    number = config.get("version")
    if number is None:  # the first releases of 2.5 had no number, like the timm-based versions before it
        is_idefics2 = (config.get("vision_config") or {}).get("model_type", "").startswith("idefics2")
        number = "2.5" if is_idefics2 else "2.0 or earlier"
    if config["model_type"] == "minicpmv" and str(number) in _VERSIONS:
        return _VERSIONS[str(number)]
    names = {"minicpmv": f"MiniCPM-V {number}", "minicpmo": f"MiniCPM-o {number}"}
    name = names.get(config["model_type"], config["model_type"])
    raise CheckpointError(f"it is {name}, but only MiniCPM-V {' and '.join(_VERSIONS)} are supported")
