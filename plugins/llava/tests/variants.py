"""Small random checkpoints with the published image geometry and weight names."""

import re
from dataclasses import dataclass, field, replace

from tilewise import testing

CLIP = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
SIGLIP = {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14, "vision_use_head": False}
LAST_LAYER = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}

VICUNA = {"model_type": "llama", "max_position_embeddings": 4096}
MISTRAL = {"model_type": "mistral", "max_position_embeddings": 32768, "sliding_window": None}
QWEN = {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True}

CROPPED = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
STRETCHED = {"size": {"height": 384, "width": 384}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

TEXT_ONLY_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def pinpoints(side, grids):
    return {"image_grid_pinpoints": [[rows * side, columns * side] for rows, columns in grids]}


NEXT_GRIDS = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
ONEVISION_GRIDS = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]


@dataclass(frozen=True)
class Variant:
    config: dict
    images: dict  # preprocessor_config.json
    processor: dict  # processor_config.json, which older checkpoints lack
    files: dict = field(default_factory=dict)

    def but(self, config=(), images=(), processor=()):
        changes = {"config": config, "images": images, "processor": processor}
        return replace(self, **{name: getattr(self, name) | dict(change) for name, change in changes.items()})

    def write(self, folder, *, rename=None):
        """Without `rename`, there are no weights."""
        if self.config["text_config"]["model_type"] == "qwen2":
            markers = ["<|im_start|>", "<|im_end|>", "<image>", "<video>"]
            tokenizer = testing.small_tokenizer(markers, eos="<|endoftext|>", chat_template=TEXT_ONLY_CHATML)
        else:
            tokenizer = testing.small_tokenizer(["<image>"], kind="sentencepiece", bos="<s>", add_bos=True)
        config = testing.shrink(self.config, tokenizer, width=48)
        config["image_token_index"] = tokenizer.convert_tokens_to_ids("<image>")
        files = {"preprocessor_config.json": self.images, **self.files}
        if self.processor:
            files["processor_config.json"] = self.processor
        if rename is None:
            return testing.save_metadata(folder, config, tokenizer, files)
        return testing.save_checkpoint(
            folder, config, tokenizer, files, edit=lambda weights: {rename(name): weights[name] for name in weights}
        )


def as_published(name):
    return re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)


_WITH_CLASS_TOKEN = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_ALL_PATCHES = {"patch_size": 14, "vision_feature_select_strategy": "full"}

LLAVA = Variant(
    {"model_type": "llava", "vision_config": CLIP, "text_config": VICUNA},
    {"image_processor_type": "CLIPImageProcessor", **CROPPED},
    _WITH_CLASS_TOKEN,
)
INTERLEAVE = Variant(
    {"model_type": "llava", "vision_config": SIGLIP, "text_config": QWEN, **LAST_LAYER},
    {"image_processor_type": "SiglipImageProcessor", **STRETCHED},
    _ALL_PATCHES,
)
NEXT = Variant(
    {"model_type": "llava_next", "vision_config": CLIP, "text_config": MISTRAL, **pinpoints(336, NEXT_GRIDS)},
    {"image_processor_type": "LlavaNextImageProcessor", **CROPPED, **pinpoints(336, NEXT_GRIDS)},
    _WITH_CLASS_TOKEN,
)
ONEVISION = Variant(
    {"model_type": "llava_onevision", "vision_config": SIGLIP, "text_config": QWEN, **pinpoints(384, ONEVISION_GRIDS)},
    {"image_processor_type": "LlavaOnevisionImageProcessor", **STRETCHED, **pinpoints(384, ONEVISION_GRIDS)},
    {"num_image_tokens": 729, "vision_feature_select_strategy": "full"},
)
NEXT_SIGLIP = replace(NEXT, processor=_ALL_PATCHES).but(
    config={"vision_config": SIGLIP, **LAST_LAYER, **pinpoints(384, NEXT_GRIDS)},
    images={**STRETCHED, "crop_size": STRETCHED["size"], **pinpoints(384, NEXT_GRIDS)},
)

VARIANTS = {"1.5": LLAVA, "Interleave": INTERLEAVE, "NeXT": NEXT, "OneVision": ONEVISION}
