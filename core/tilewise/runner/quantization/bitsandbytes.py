"""bitsandbytes' 4-bit layers."""

import json
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewise.runner.quantization.format import Format
from tilewise_kernels.quantized import Coding, QuantizedMatrix


class BitsAndBytes(Format):
    marks = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
    tensors = ("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")

    def check(self) -> None:
        self.require("load_in_8bit", bool(self.settings.get("load_in_8bit")), [False])

    def read(self, layer: Mapping[str, Tensor]) -> QuantizedMatrix:
        state = json.loads(bytes(next(layer[mark] for mark in self.marks if mark in layer).tolist()))
        (outputs, inputs), block, scales = state["shape"], state["blocksize"], layer["weight.absmax"]
        if "nested_blocksize" in state:
            outer = layer["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = layer["weight.nested_quant_map"][scales.long()] * outer + state["nested_offset"]
        octets = layer["weight"].flatten().view(torch.uint8)  # they may be stored as any type
        codes = torch.stack([octets >> 4, octets & 15], dim=1).flatten()[: outputs * inputs].view(outputs, inputs)
        group = math.gcd(inputs, block)  # blocks run on from one row into the next
        scales = scales.repeat_interleave(block // group)[: codes.numel() // group].view(outputs, -1)
        coding, zeros = Coding(4, tuple(layer["weight.quant_map"].tolist())), codes.new_zeros(scales.shape)
        return QuantizedMatrix(coding, codes, scales, zeros, torch.arange(inputs) // group)
