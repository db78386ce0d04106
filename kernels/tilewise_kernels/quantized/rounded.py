"""Products of int8 weights that have one scale for each output, and inputs that are rounded to 8 or 16 bits."""

import torch
from torch import Tensor

from tilewise_kernels.llvm import fixed
from tilewise_kernels.llvm.dense import LINE, by_panel
from tilewise_kernels.llvm.functions import add_quads, levels, magnitudes
from tilewise_kernels.llvm.language import Pointer, Value, Variable
from tilewise_kernels.llvm.spans import IntegerTile
from tilewise_kernels.llvm.strassen import StrassenTile
from tilewise_kernels.quantized.matrix import MIXED, signed_levels

_PER_LINE = 4 * LINE


class RoundedTile(IntegerTile):
    """Codes are multiplied as they are, so sums start at what undoes their zero. A panel's one note is its scales."""

    span = 2
    _gain = 1.0  # that `_prepared` leaves out

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return by_panel(torch.cat([weight.view(torch.int32), scales.view(torch.int32)], dim=1))

    def heights(self) -> tuple[int, ...]:
        """With few sums, the processor has room to start one span while it scales the last."""
        return (1, 3, 6)

    def result(self, row: Value) -> Value:
        return super().result(row) * self._panel_note(0).load(self.width)

    def _round(self, row: Pointer, target: Pointer, first: Value, count: Value) -> tuple[Value, Value]:
        code, floats = self.code, self.code.buffer(self.span * _PER_LINE)
        greatest, total = (Variable(code.constant(0, "i32", _PER_LINE)) for _ in range(2))
        for line in code.range(count):
            values = self._prepared((row + (first + line) * _PER_LINE).load(_PER_LINE))
            (floats + line * _PER_LINE).store(values)
            greatest.set(greatest.get().at_least(magnitudes(values)))
        peak = greatest.get().max().cast("bitcast", "float")
        inverse = code.constant(127) / peak.at_least(1e-30)
        for line in code.range(count):
            rounded = levels((floats + line * _PER_LINE).load(_PER_LINE) * inverse)
            (target + (first + line) * (self.height * LINE)).store(rounded.cast("trunc", "i8"))
            total.set(total.get() + rounded)
        return peak * (self._gain / 127), total.get().sum() * -128

    def _prepared(self, line: Value) -> Value:
        return line

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        return add_quads(total, weights, unit)


class MixingTile(RoundedTile):
    """Mixed inputs have no outliers, so more of them can share a scale."""

    span = 12
    _gain = MIXED**-0.5

    def heights(self) -> tuple[int, ...]:
        return (1, self.code.target.registers // 8, self.code.target.registers // 4)

    def _prepared(self, line: Value) -> Value:
        lanes = range(MIXED)
        for bit in (1 << place for place in range(MIXED.bit_length() - 1)):
            signs = self.code.vector(-1 if lane & bit else 1 for lane in lanes)
            line = line * signs + line.pick([lane ^ bit for lane in lanes])
        return line


class WideningTile(fixed.FixedTile):
    """Levels stay bytes until they are in a register."""

    packing = 2

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        signed, notes = signed_levels(weight), []
        for span in signed.unflatten(1, (-1, 2 * LINE)).split(cls.span, dim=1):
            threes = span[:, : span.shape[1] // 3 * 3 if fixed.takes_identity() else 0]
            correction = (threes[:, ::3].short() * threes[:, 1::3]).sum((1, 2), dtype=torch.int32)
            notes += [scales.view(torch.int32), -correction[:, None]]
        pairs = by_panel(signed.view(torch.int16))
        units = pairs.view(len(pairs), -1, 2 * pairs.shape[2]).view(torch.int32)
        return torch.cat([units, by_panel(torch.cat(notes, dim=1))], dim=1)

    def heights(self) -> tuple[int, ...]:
        return (1, 4, 7, 10) if fixed.takes_identity() else super().heights()

    def _weights(self, line: Value, step: Value, later: int = 0) -> list[Value]:
        unit = self._panel.view(torch.int8) + (line * LINE + step) * (2 * self.width)
        pairs = ((unit + 2 * (later * LINE * self.width + at)).load(2 * self.lanes) for at in (0, self.lanes))
        return [each.cast("sext", "i16").cast("bitcast", "i32") for each in pairs]


class WideningStrassenTile(StrassenTile, WideningTile):
    plain = WideningTile
