"""The product of int8 weights and inputs that are rounded to int8, four at a time with VNNI."""

from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.dense import LINE
from tilewise_kernels.llvm.functions import add_quads, greatest_magnitude, levels
from tilewise_kernels.llvm.language import Pointer, Value
from tilewise_kernels.llvm.spans import IntegerTile
from tilewise_kernels.quantized.matrix import INT8, QuantizedMatrix

_PER_LINE = 4 * LINE


def pays(matrix: QuantizedMatrix) -> bool:
    by_row = matrix.scales.shape[1] == 1
    return compiler.has_vnni() and matrix.round_inputs and matrix.coding == INT8 and by_row and matrix.symmetric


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
        peak = greatest_magnitude(*values)
        inverse = self.code.constant(127) / peak.at_least(1e-30)
        rounded = [levels(x * inverse) for x in values]
        for line, own in zip(lines, rounded, strict=True):
            (target + line * (self.height * LINE)).store(own.cast("trunc", "i8"))
        return peak * (1 / 127), (rounded[0] + rounded[1].where(count > 1, 0)).sum() * -128

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        return add_quads(total, weights, unit)
