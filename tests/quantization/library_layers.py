"""Layers that each format's library wrote, and checkpoints with those layers in place of their own."""

import json
import re
import shutil
from itertools import cycle
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tilewise.runner.quantization.files import QuantizedFiles, format_of

GOLDEN = Path(__file__).parent / "golden"
SCHEMES = sorted(file.stem for file in GOLDEN.glob("*.safetensors"))


def golden(scheme):
    """The settings and the tensors."""
    with safe_open(GOLDEN / f"{scheme}.safetensors", "pt") as file:
        return json.loads(file.metadata()["quantization_config"]), load_file(GOLDEN / f"{scheme}.safetensors")


def opened(settings, tensors):
    return QuantizedFiles(tensors, format_of(settings))


def quantize(base, folder, scheme, *, exempt="^$", section=None, file="model.safetensors", config="config.json"):
    """Two copies of `base`: with a golden layer for each linear layer of its shape, and with those dequantized."""
    settings, tensors = golden(scheme)
    files = opened(settings, tensors)
    shapes = {name: files[name].shape for name in sorted(files.quantized)}
    layers = {shape: cycle([name for name in shapes if shapes[name] == shape]) for shape in shapes.values()}
    dense, packed = load_file(base / file), {}
    for name, weight in sorted(dense.items()):
        if weight.shape not in layers or re.search(f"embed|{exempt}", name):
            packed[name] = weight
            continue
        layer = next(layers[weight.shape])
        dense[name], old, new = files[layer], layer.removesuffix("weight"), name.removesuffix("weight")
        packed |= {new + key.removeprefix(old): value for key, value in tensors.items() if key.startswith(old)}
        del packed[f"{new}product"]
    assert any(name not in packed or packed[name] is not dense[name] for name in dense)
    for kind, weights in {"quantized": packed, "dense": dense}.items():
        write(shutil.copytree(base, folder / kind) / file, weights)
    path = folder / "quantized" / config
    content = json.loads(path.read_text())
    (content[section] if section else content)["quantization_config"] = settings
    path.write_text(json.dumps(content))
    return folder / "quantized", folder / "dense"


def write(file, weights):
    save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, file, {"format": "pt"})
