"""The product of int8 weights and inputs that are rounded to int8, four at a time with VNNI."""

from functools import reduce

import torch

from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.dense import LINE
from tilewise_kernels.llvm.language import Pointer, Value
from tilewise_kernels.llvm.spans import IntegerTile
from tilewise_kernels.quantized.matrix import INT8, QuantizedMatrix

_PER_LINE = 4 * LINE


def pays(matrix: QuantizedMatrix) -> bool:
    vnni = torch.cpu.get_capabilities().get("avx512_vnni" if compiler.target().lanes == 16 else "avx_vnni")
    by_row = matrix.scales.shape[1] == 1
    return bool(vnni) and matrix.round_inputs and matrix.coding == INT8 and by_row and matrix.symmetric


class RoundedTile(IntegerTile):
    """Codes are multiplied as they are, so sums start at what undoes their zero. A panel's one note is its scales."""

    span = 2

    def heights(self) -> tuple[int, ...]:
        """With few sums, the processor has room to start one span while it scales the last."""
        return (1, 3, 6)

    def result(self, row: Value) -> Value:
        return super().result(row) * self._panel_note(0).load(self.width)

    def _round(self, row: Pointer, target: Pointer, first: Value, count: Value) -> tuple[Value, Value]:
        lines = (first, first + count - 1)  # a short span has the same line twice
        values = [(row + line * _PER_LINE).load(_PER_LINE) for line in lines]
        # As integers, magnitudes compare faster, and a NaN is the largest, so it reaches the result.
        magnitudes = (x.cast("bitcast", "i32") & 0x7FFFFFFF for x in values)
        peak = reduce(Value.at_least, magnitudes).max().cast("bitcast", "float")
        inverse = self.code.constant(127) / peak.at_least(1e-30)
        levels = [(x * inverse).apply("roundeven").cast("fptosi", "i32") for x in values]
        for line, own in zip(lines, levels, strict=True):
            (target + line * (self.height * LINE)).store(own.cast("trunc", "i8"))
        return peak * (1 / 127), (levels[0] + levels[1].where(count > 1, 0)).sum() * -128

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        operands = (operand.cast("bitcast", "i32") for operand in (weights, unit))
        return self.code.call(total, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", total, *operands)
