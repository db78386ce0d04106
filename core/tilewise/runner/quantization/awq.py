"""AWQ, as AutoAWQ's GEMM layers and LMDeploy write it."""

from collections.abc import Mapping

from torch import Tensor

from tilewise.runner.quantization.format import Format, runs, unpack
from tilewise_kernels.quantized import INT4, QuantizedMatrix


class AWQ(Format):
    marks = ("qweight",)
    tensors = ("qzeros", "scales")

    def check(self) -> None:
        settings = self.settings
        self.require("bits", settings.get("bits", settings.get("w_bit", 4)), [4])
        self.require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), ["gemm"])
        self.require("backend is llm-awq", settings.get("backend") == "llm-awq", [False])

    def read(self, layer: Mapping[str, Tensor]) -> QuantizedMatrix:
        codes, zeros, scales = _by_output(layer["qweight"]), _by_output(layer["qzeros"]), layer["scales"].T
        groups = runs(
            codes.shape[1], scales.shape[1], [self.settings.get("group_size") or self.settings.get("q_group_size", 128)]
        )
        return QuantizedMatrix(INT4, codes, scales, zeros, groups)


def _by_output(words: Tensor) -> Tensor:  # [n, out / 8] -> [out, n]
    """A word holds four even outputs, then the four odd ones."""
    return unpack(words, 4).T.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
