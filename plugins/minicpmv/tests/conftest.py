"""Small random checkpoints in the authors' layout, with the published image geometry."""

import re
import zlib
from functools import cache

import numpy as np
import pytest
import torch

from tilewise import testing

TAGS = [f"<{end}{tag}>" for tag in ("image", "ref", "box", "quad", "point", "slice") for end in ("", "/")]
TOKENIZERS = {
    "2.5": {
        "special_tokens": ["<unk>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", *TAGS],
        "bos": "<|begin_of_text|>",
        "eos": "<|end_of_text|>",
    },
    "2.6": {
        "special_tokens": ["<unk>", "<|endoftext|>", *TAGS, "<image_id>", "</image_id>"],
        "bos": "<|im_start|>",
        "eos": "<|im_end|>",
    },
}
CONFIGS = {
    "2.5": {"version": "2.5", "query_num": 96, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "rope_scaling": None},
    "2.6": {"version": 2.6, "query_num": 64, "rope_theta": 1e6, "rms_norm_eps": 1e-6, "use_sliding_window": False},
}
TOWERS = {"2.5": "idefics2", "2.6": "siglip"}
CODE = "raise SystemExit('code from a checkpoint was run')"


def describe(version):
    tokenizer = testing.small_tokenizer(**TOKENIZERS[version])
    config = {
        **CONFIGS[version],
        "model_type": "minicpmv",
        "architectures": ["MiniCPMV"],
        "auto_map": {"AutoConfig": "remote.MiniCPMVConfig", "AutoModel": "remote.MiniCPMV"},
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "drop_vision_last_layer": False,
        "slice_mode": True,
        "slice_config": {"max_slice_nums": 9, "patch_size": 14, "model_type": "minicpmv"},
        "vision_config": {"model_type": TOWERS[version], "image_size": 980, "patch_size": 14},
    }
    files = {
        "remote.py": CODE,
        "preprocessor_config.json": {
            "auto_map": {"AutoImageProcessor": "remote.MiniCPMVImageProcessor"},
            "version": float(version),
            "max_slice_nums": 9,
            "scale_resolution": 448,
            "patch_size": 14,
            "image_feature_size": config["query_num"],
            "norm_mean": [0.5] * 3,
            "norm_std": [0.5] * 3,
            **({"use_image_id": True} if version == "2.6" else {}),
        },
        "tokenizer_config.json": {
            "tokenizer_class": "MiniCPMVTokenizerFast",
            "auto_map": {"AutoTokenizer": ["remote.MiniCPMVTokenizerFast", None]},
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
            "unk_token": "<unk>",
        },
    }
    return testing.shrink(config, tokenizer, width=256), tokenizer, files  # 256 gives the resampler two heads


def recorded_weights(weights):
    """The weights that golden.json was recorded on. They depend on nothing but the authors' names and shapes."""
    shapes = {name: weight.shape for name, weight in weights.items() if ":" not in name}
    width = shapes["resampler.query"][1]
    shapes |= {"resampler.attn.in_proj_weight": (3 * width, width), "resampler.attn.in_proj_bias": (3 * width,)}
    return {name: _recorded(name, shape) for name, shape in shapes.items()}


def _recorded(name, shape):
    raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(tuple(shape))
    noise = torch.from_numpy((raw / 2**64 - 0.5) * 12**0.5).float()
    if len(shape) == 1:
        return 0.1 * noise if name.endswith("bias") else 1 + 0.3 * noise
    if re.search("position_embedding|embed_tokens", name):
        return 0.5 * noise
    sharpness = 1.6 if re.search(r"\b(q|k|in)_proj", name) else 1  # flat attention would hide the order of patches
    return noise * sharpness / noise[0].numel() ** 0.5


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """`config` and `files` change the usual ones. None removes a setting or a file."""

    def changed(usual, changes):
        return {name: value for name, value in (usual | changes).items() if changes.get(name, ...) is not None}

    def save(version, *, config=None, files=None, edit=None, weights=True):
        usual_config, tokenizer, usual_files = describe(version)
        files = {name: new and usual_files.get(name, {}) | new for name, new in (files or {}).items()}
        parts = (changed(usual_config, config or {}), tokenizer, changed(usual_files, files))
        folder = tmp_path_factory.mktemp("minicpmv")
        if not weights:
            return testing.save_metadata(folder, *parts)
        return testing.save_checkpoint(folder, *parts, edit=lambda weights: (edit or dict)(recorded_weights(weights)))

    return save


@pytest.fixture(scope="session")
def subjects(save):
    options = {"2.5": [{}], "2.6": [{}, {"max_slice_nums": 2, "use_image_id": False}]}
    return cache(lambda version: testing.Subject(save(version), options=options[version], patches=8192))


@pytest.fixture(params=["2.5", "2.6"])
def version(request):
    return request.param


@pytest.fixture
def subject(subjects, version):
    return subjects(version)
