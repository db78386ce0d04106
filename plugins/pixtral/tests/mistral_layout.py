"""Small checkpoints in Mistral's layout, and images, that are the same on every machine."""

import base64
import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The last is beyond the model's vocabulary, like the last 20,000 of the real file.
PIECES = ["\n\n", "is", " t", "th", "his", " this", " is", "at", "hat", "What", ".\n\n", "12", "nB", "rief"]
CONTROLS = 24
VOCABULARY = CONTROLS + 256 + len(PIECES) - 1

TEXT = {"n_layers": 40, "dim": 5120, "head_dim": 128, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 131072}
TEXT |= {"rope_theta": 1e9, "norm_eps": 1e-5, "max_position_embeddings": 131072}
TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
TOWER |= {"num_channels": 3, "rope_theta": 1e4, "image_token_id": 10}
TOWER |= {"image_break_token_id": 12, "image_end_token_id": 13}
MERGER = {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True}
MERGER |= {"adapter_bias": False, "max_image_size": 1540}
FULL_SIZE = {
    "pixtral": TEXT | {"hidden_dim": 14336, "vision_encoder": TOWER | {"patch_size": 16, "image_size": 1024}},
    "small": TEXT | {"hidden_dim": 32768, "vision_encoder": TOWER | MERGER | {"patch_size": 14, "image_size": 1540}},
}


def params(variant):
    """As in the real models, a head is not `dim / n_heads` wide, and is not as wide as the tower's."""
    full = FULL_SIZE[variant]
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"n_layers": 2, "dim": 40, "hidden_dim": 48, "head_dim": 16, "n_heads": 4, "n_kv_heads": 2}
    return full | text | {"vocab_size": VOCABULARY, "vision_encoder": full["vision_encoder"] | tower}


def tekken(variant):
    """Pixtral-12B's file does not list its control tokens. Mistral Small 3.2's does."""
    pieces = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in PIECES]
    file = {
        "config": {"pattern": PATTERN, "default_vocab_size": VOCABULARY, "default_num_special_tokens": CONTROLS},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
    }
    if variant == "pixtral":
        file["config"]["version"] = "v3"
        return file | {"multimodal": {"image_patch_size": 16, "max_image_size": 1024}}
    file["config"]["version"] = "v11"
    controls = (
        "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
        "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] "
        "[TOOL_CONTENT] [ARGS] [CALL_ID]"
    )
    return file | {
        "image": {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2},
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(controls.split())
        ],
    }


def weight(name, shape):
    # NumPy promises that this generator's stream never changes.
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return torch.from_numpy(values * 2 / np.prod(shape[1:]) ** 0.5).float()
    return torch.from_numpy(values / 2 + name.endswith("weight")).float()


@cache
def golden(variant):
    return json.loads((Path(__file__).parent / "golden" / f"{variant}.json").read_bytes())


def every_layer(shapes, settings):
    """The golden files give one layer of each tower."""
    layers = {True: settings["vision_encoder"]["num_hidden_layers"], False: settings["n_layers"]}
    return {name.format(n): shape for name, shape in shapes.items() for n in range(layers[name.startswith("vision")])}


def write(folder, variant):
    shapes = every_layer(golden(variant)["shapes"], params(variant))
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params(variant)))
    (folder / "tekken.json").write_text(json.dumps(tekken(variant)))
    save_file({name: weight(name, shape) for name, shape in shapes.items()}, folder / "consolidated.safetensors")
    return folder


def noise(width, height):
    return Image.fromarray(np.random.RandomState(width + height).randint(0, 256, (height, width, 3), np.uint8))
