"""Small random checkpoints in the published layout."""

import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load, save_file
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tilewise.contract import Checkpoint
from tilewise.plugins import registry
from tilewise.testing.weight_names import layout

Weights = dict[str, Tensor]

# With unit gain, attention over thousands of rows is nearly their mean, which hides their order.
_ATTENTION_GAIN = 1.6


def save_metadata(
    folder: Path,
    config: Mapping[str, Any],
    tokenizer: Any,
    files: Mapping[str, Any] | None = None,
    *,
    config_file: str = "config.json",
) -> Path:
    """All of a checkpoint but its weights. `files` maps a name to JSON, text or bytes. `tokenizer` may be None."""
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder, save_jinja_files=False)
    for name, content in {config_file: config, **(files or {})}.items():
        data = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def save_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    tokenizer: Any,
    files: Mapping[str, Any] | None = None,
    *,
    config_file: str = "config.json",
    weights_file: str = "model.safetensors",
    fused: Sequence[str] = (r"qkv\.", "in_proj"),
    edit: Callable[[Weights], Weights] | None = None,
) -> Path:
    """`save_metadata`, and random float32 weights that are the same every time.

    transformers saves them if it has the model. Otherwise they get the plugin's shapes and its `WeightMap`'s names,
    and a fused layer is saved whole if its name there matches one of the `fused` patterns. `edit` has the last word:
    it reshapes, renames, adds or replaces weights.
    """
    checkpoint = Checkpoint.open(save_metadata(folder, config, tokenizer, files, config_file=config_file))
    if checkpoint.config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        weights = _from_transformers(checkpoint)
    else:
        weights = _from_plugin(checkpoint, fused)
    weights = edit(weights) if edit else weights
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
    save_file(own, folder / weights_file, {"format": "pt"})
    return folder


def _from_transformers(checkpoint: Checkpoint) -> Weights:
    model = transformers.AutoModelForImageTextToText.from_config(checkpoint.load_config(), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data = _random(name, parameter.shape)
    with TemporaryDirectory() as scratch:  # it would rewrite the config, which must stay as published
        model.save_pretrained(scratch)
        return load(Path(scratch, "model.safetensors").read_bytes())


def _from_plugin(checkpoint: Checkpoint, fused: Sequence[str]) -> Weights:
    spec = registry().claim(checkpoint)

    def is_whole(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in fused)

    return {
        theirs: _random(ours, shape)
        for ours, theirs, shape in layout(spec, spec.weights(()), is_whole)
        if not (spec.decoder.tied and ours == "decoder.lm_head.weight")
    }


def _random(name: str, shape: torch.Size) -> Tensor:
    """Activations stay near 1, and no norm or bias is neutral, so that leaving one out shows."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        return 1 + 0.3 * noise
    if re.search("position_embed|pos_embed|embed_tokens|cls_token", name):
        return 0.3 * noise
    gain = _ATTENTION_GAIN if re.search(r"\b(q|k|qkv)_proj\b", name) else 1
    return noise * gain / shape[1:].numel() ** 0.5
