"""compressed-tensors, which llm-compressor writes, and the `fp8` method, whose layers are laid out alike."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewise.runner.quantization.format import Format, runs, unpack
from tilewise_kernels.quantized import FLOAT8, INT8, Coding, QuantizedMatrix

_LAYOUTS = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
_ACTIVATIONS = ("input", "activation", "output", "prob_output", "q", "k", "v", "kv")  # as the various writers name them


class CompressedTensors(Format):
    marks: tuple[str, ...] = ("weight_scale",)
    tensors = ("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")
    # Inputs get their scales as they come, and the KV cache is not quantized. Both are closer to the original model.
    unused = tuple(f"{of}_{kind}" for of in _ACTIVATIONS for kind in ("scale", "zero_point"))

    def check(self) -> None:
        settings = self.settings
        self.require("transform_config", settings.get("transform_config") or None, [None])
        self.require(
            "sparsity_config.format", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"]
        )
        for scheme in self._schemes:
            weights = scheme["weights"]
            self.require("format", self._layout(scheme), _LAYOUTS)
            self.require("weights", f"{weights.get('type', 'int')}{weights['num_bits']}", ["int4", "int8", "float8"])
            self.require("strategy", weights.get("strategy") or "tensor", ["tensor", "channel", "group", "block"])

    def read(self, layer: Mapping[str, Tensor]) -> QuantizedMatrix:
        coding, codes = self._codes(layer)
        scales = next(layer[mark] for mark in self.marks if mark in layer)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        middle = 2 ** (coding.bits - 1) if coding.integer else 0
        zeros = layer.get("weight_zero_point", torch.zeros(scales.shape))
        if zeros.dtype == torch.int32 and "weight_packed" in layer:
            zeros = unpack(zeros.T, coding.bits).T[: len(scales)]
        else:
            zeros = (zeros.float().view(scales.shape) + middle).to(torch.uint8)

        heights, widths = zip(*(block for scheme in self._schemes for block in _blocks(scheme["weights"])), strict=True)
        rows, groups = runs(len(codes), len(scales), heights), layer.get("weight_g_idx")
        if groups is None or (groups < 0).all():  # -1 stands for no reordering
            groups = runs(codes.shape[1], scales.shape[1], widths)
        unpacked = [scheme for scheme in self._schemes if self._layout(scheme) != "pack-quantized"]
        rounded = "weight" in layer and all(scheme.get("input_activations") for scheme in unpacked)
        return QuantizedMatrix(coding, codes, scales[rows], zeros[rows], groups.long(), rounded)

    @property
    def _schemes(self) -> list[dict[str, Any]]:
        groups = self.settings.get("config_groups") or {}
        for name, scheme in groups.items():
            self.require(f"the type of config_groups.{name}", type(scheme).__name__, ["dict"])
        return [scheme for scheme in groups.values() if scheme.get("weights")]

    def _layout(self, scheme: Mapping[str, Any]) -> str | None:
        return scheme.get("format") or self.settings.get("format")

    def _codes(self, layer: Mapping[str, Tensor]) -> tuple[Coding, Tensor]:
        if "weight_packed" in layer:
            words, (_, inputs) = layer["weight_packed"], layer["weight_shape"].tolist()
            bits = 4 if words.shape[1] == -(-inputs // 8) else 8
            return Coding(bits), unpack(words, bits)[:, :inputs]
        weight = layer["weight"]
        self.require("weights of dtype", weight.dtype, [torch.int8, torch.float8_e4m3fn])
        codes = weight.view(torch.uint8)
        return (INT8, codes ^ 128) if weight.dtype == torch.int8 else (FLOAT8, codes)


class FP8(CompressedTensors):
    marks = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too

    def check(self) -> None:
        self.require("fmt", self.settings.get("fmt", "e4m3"), ["e4m3"])

    @property
    def _schemes(self) -> list[dict[str, Any]]:
        weights = {"block_structure": self.settings.get("weight_block_size")}
        return [{"weights": weights, "input_activations": True}]


def _blocks(weights: Mapping[str, Any]) -> list[tuple[int | None, int | None]]:
    """The rows and columns that may share a scale."""
    if weights.get("block_structure"):
        return [tuple(weights["block_structure"])]
    return [(1, weights.get("group_size")), (None, None)]
