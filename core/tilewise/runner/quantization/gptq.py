"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from collections.abc import Mapping

from torch import Tensor

from tilewise.runner.quantization.format import Format, runs, unpack
from tilewise_kernels.quantized import Coding, QuantizedMatrix

_ONES = {4: 0x11111111, 8: 0x01010101}  # by bits: a word whose codes are all 1


class GPTQ(Format):
    marks = ("qweight",)
    tensors = ("qzeros", "scales", "g_idx")

    def check(self) -> None:
        self.require("bits", self.settings.get("bits", 4), [4, 8])
        self.require("checkpoint_format", self._layout, ["gptq", "gptq_v2"])
        self.require("is_marlin_format", bool(self.settings.get("is_marlin_format")), [False])
        self.require("rotation", self.settings.get("rotation"), [None])

    def read(self, layer: Mapping[str, Tensor]) -> QuantizedMatrix:
        scales = layer["scales"].T
        bits = 32 * layer["qzeros"].shape[1] // len(scales)  # GPTQModel lets layers differ
        self.require("bits", bits, [4, 8])
        # The first version stores zeros less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
        zero_words = layer["qzeros"] + _ONES[bits] if self._layout == "gptq" else layer["qzeros"]
        codes, zeros = unpack(layer["qweight"].T, bits), unpack(zero_words, bits).T
        if "g_idx" in layer:
            groups = layer["g_idx"].long()
        else:
            groups = runs(codes.shape[1], scales.shape[1], [self.settings.get("group_size")])
        return QuantizedMatrix(Coding(bits), codes, scales, zeros, groups)

    @property
    def _layout(self) -> str:
        return self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq"
