"""The metadata of models at their published sizes, with small tokenizers, and the images to ask them about."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilewise import testing

_MIXED = [(640, 480), (500, 375), (800, 800), (1024, 768), (333, 500), (1280, 720), (224, 224), (600, 1400)]


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    tokenizer: Any
    files: dict[str, Any]


def _sizes(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (width, inner, layers, heads), strict=True)) | more


def _smolvlm() -> Description:
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    tokenizer = testing.small_tokenizer([*markers, *cells], bos="<s>", add_bos=True)
    text = {"model_type": "llama", "num_key_value_heads": 3, "vocab_size": 49280, "max_position_embeddings": 8192}
    config = {
        "model_type": "idefics3",
        "scale_factor": 4,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.eos_token_id,
        "tie_word_embeddings": False,
        "vision_config": _sizes(768, 3072, 12, 12, image_size=512, patch_size=16),
        "text_config": _sizes(576, 1536, 30, 9, **text),
    }
    pixels = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    files = _files("Idefics3ImageProcessor", pixels, "Idefics3Processor", {"image_seq_len": 64})
    return Description(config, tokenizer, files)


def _llava() -> Description:
    tokenizer = testing.small_tokenizer(["<image>"], kind="sentencepiece", bos="<s>", add_bos=True)
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "vision_config": _sizes(1024, 4096, 24, 16, model_type="clip_vision_model", image_size=336, patch_size=14),
        "text_config": _sizes(4096, 11008, 32, 32, model_type="llama", vocab_size=32064, max_position_embeddings=4096),
    }
    pixels = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    processor = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return Description(config, tokenizer, _files("CLIPImageProcessor", pixels, "LlavaProcessor", processor))


def _internvl() -> Description:
    """In transformers' layout, so that transformers can run it. InternLM2's arithmetic is Llama's."""
    markers = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = testing.small_tokenizer(
        ["<|im_start|>", "<|im_end|>"], named_tokens=markers | {"video_token": "<video>"}
    )
    text = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 92553, "max_position_embeddings": 32768}
    config = {
        "model_type": "internvl",
        "architectures": ["InternVLForConditionalGeneration"],
        "image_token_id": tokenizer.context_image_token_id,
        "tie_word_embeddings": False,
        "vision_config": _sizes(1024, 4096, 24, 16, attention_bias=True),
        "text_config": _sizes(4096, 14336, 32, 32, **text),
    }
    pixels = {"size": {"height": 448, "width": 448}}
    files = _files("GotOcr2ImageProcessor", pixels, "InternVLProcessor", {"image_seq_length": 256})
    return Description(config, tokenizer, files)


def _minicpmv() -> Description:
    tags = [f"<{end}{tag}>" for tag in ("image", "slice", "image_id") for end in ("", "/")]
    tokenizer = testing.small_tokenizer(["<unk>", "<|endoftext|>", *tags], bos="<|im_start|>", eos="<|im_end|>")
    config = {
        "model_type": "minicpmv",
        "architectures": ["MiniCPMV"],
        "version": 2.6,
        "query_num": 64,
        "drop_vision_last_layer": False,
        "slice_config": {"max_slice_nums": 9},
        "tie_word_embeddings": False,
        "vision_config": _sizes(1152, 4304, 27, 16, model_type="siglip", image_size=980, patch_size=14),
        **_sizes(3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=151666, max_position_embeddings=32768),
    }
    return Description(config, tokenizer, {})


def _pixtral() -> Description:
    tokenizer = testing.small_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], bos="<s>", add_bos=True)
    tower = {"model_type": "pixtral", "head_dim": 64, "hidden_act": "silu", "image_size": 1024, "patch_size": 16}
    text = {"model_type": "mistral", "head_dim": 128, "num_key_value_heads": 8, "sliding_window": None}
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "vision_config": _sizes(1024, 4096, 24, 16, **tower),
        "text_config": _sizes(5120, 14336, 40, 32, vocab_size=131072, max_position_embeddings=131072, **text),
    }
    pixels = {"patch_size": 16, "size": {"longest_edge": 1024}}
    files = _files("PixtralImageProcessor", pixels, "PixtralProcessor", {"patch_size": 16})
    return Description(config, tokenizer, files)


def _qwenvl() -> Description:
    """With the limit on pixels that its model card suggests."""
    markers = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "image": "<|image_pad|>"}
    tokenizer = testing.small_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *markers.values()])
    config = {
        "model_type": "qwen2_5_vl",
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()},
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
        **_sizes(3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=152064, max_position_embeddings=32768),
    }
    pixels = {"patch_size": 14, "merge_size": 2, "min_pixels": 56**2, "max_pixels": 1280 * 28**2}
    return Description(config, tokenizer, _files("Qwen2VLImageProcessor", pixels, "Qwen2_5_VLProcessor", {}))


def _files(for_images: str, pixels: dict[str, Any], combined: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "preprocessor_config.json": {"image_processor_type": for_images, **pixels},
        "processor_config.json": {"processor_class": combined, **settings},
    }


MODELS = {
    "SmolVLM-256M": _smolvlm,
    "LLaVA-1.5-7B": _llava,
    "InternVL2-8B": _internvl,
    "MiniCPM-V-2.6": _minicpmv,
    "Pixtral-12B": _pixtral,
    "Qwen2.5-VL-7B": _qwenvl,
}


def write_metadata(name: str, folder: Path, *, small: bool) -> Path:
    model = MODELS[name]()
    config = (
        testing.shrink(model.config, model.tokenizer, width=128, layers=1, vision_layers=1) if small else model.config
    )
    return testing.save_metadata(folder, config, model.tokenizer, model.files)


def write_tower(name: str, folder: Path) -> Path:
    """The real vision tower before a small decoder."""
    model = MODELS[name]()
    config = testing.shrink(model.config, model.tokenizer, width=512)
    config["vision_config"] = model.config["vision_config"] | {"out_hidden_size": 512}
    return testing.save_metadata(folder, config, model.tokenizer, model.files)


def write_images(folder: Path, mixed: int, large: int) -> None:
    """Every eight of the mixed ones have the same sizes, so a part of them is a fair sample of the whole."""
    sizes = {f"mixed-{index:03}": _MIXED[index % len(_MIXED)] for index in range(mixed)}
    sizes |= {f"large-{index:03}": (4000, 3000) for index in range(large)}
    with ThreadPoolExecutor() as threads:
        for name, data in zip(sizes, threads.map(jpeg, sizes.values(), range(len(sizes))), strict=True):
            (folder / f"{name}.jpg").write_bytes(data)


def jpeg(size: tuple[int, int], seed: int) -> bytes:
    """Enlarged noise, which compresses about as a photograph does. No two tiles are equal."""
    noise = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
