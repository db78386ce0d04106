"""The product of bfloat16 matrices in 16-bit fixed point.

AVX2 multiplies those faster than floats. Zen 4 and 5 do not, but there integers allow a third fewer multiplications.
They multiply in two of their four vector units. Winograd's identity gives the other two a share of the work:

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1

The last two terms belong to one row each, so they are summed beforehand. In floats the identity would lose precision.
In integers it is exact, also where a sum wraps on the way.
"""

import torch
from torch import Tensor

from tilewise_kernels import cpu
from tilewise_kernels.llvm import compiler
from tilewise_kernels.llvm.dense import LINE, Sums, by_panel
from tilewise_kernels.llvm.functions import add_pairs, halves, levels, multiply_pairs
from tilewise_kernels.llvm.language import Code, Pointer, Value, Variable
from tilewise_kernels.llvm.spans import NOTES, SCALE, START, IntegerTile, spans

LONGEST = 46_300  # a span's norm. With what rounding adds it is below the root of 2**31, so a result fits 32 bits.
GREATEST = 2**14 - 2  # value, so that the sum of two fits 16 bits
_WEAKEST = 8  # times as weak as the average, that an input's weights may be


def pays(dtype: torch.dtype, *, many_rows: bool = True) -> bool:
    """With AVX-512, Intel adds vectors in the same two units that multiply them. AVX2 has no product of bfloat16."""
    by_identity = many_rows and compiler.target().pairs and cpu.is_zen()
    return dtype == torch.bfloat16 and (by_identity or compiler.has_avx2_registers())


def takes_identity() -> bool:
    """AVX2 adds each product to its sum in a step of its own, so there the adding units have work already."""
    return compiler.target().lanes == 16


def suits(weight: Tensor) -> bool:
    """A huge input makes its span's levels coarse. That shows only if the layer all but ignores that input."""
    strengths = weight.abs().mean(0)
    return bool((strengths * _WEAKEST >= strengths.mean()).all())


class FixedTile(IntegerTile):
    """Where it takes the identity, two of every three lines go by that, which keeps all four units busy."""

    span = 36  # 1,152 values

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        lines = weight.shape[1] // (2 * LINE)
        units = weight.new_empty((len(weight), lines * LINE + -(-lines // cls.span) * NOTES), dtype=torch.int32)
        threads = compiler.threads_for(weight.numel())
        round_weights()(threads, len(weight), weight.data_ptr(), units.data_ptr(), lines, units.stride(0))
        return by_panel(units)

    def heights(self) -> tuple[int, ...]:
        return (4, 10) if takes_identity() else super().heights()

    def _round(self, row: Pointer, target: Pointer, first: Value, count: Value) -> tuple[Value, Value]:
        stride = self.height * LINE
        return _round(row.view(torch.float32) + first * LINE, target + first * stride, count, stride)

    def _add_span(self, sums: Sums, first: Value, count: Value) -> None:
        if not takes_identity():
            super()._add_span(sums, first, count)
            return
        threes = count // 3 * 3
        for line in (first + index for index in self.code.range(threes, 3)):
            for step in self.code.range(LINE):
                self._prefetch((line * LINE + step * 3) * 2)
                for at in (0, LINE):  # the bunch's next three lines, which are read in no order that can be guessed
                    (self._bunch + ((line + 3) * LINE + step * 3) * self.height + at).prefetch()
                weights = list(zip(*(self._weights(line, step, later) for later in range(2)), strict=True))
                for row, totals in enumerate(sums):
                    x0, x1 = (pairs(self._unit(line, step, row, at).load().repeat(self.lanes)) for at in range(2))
                    for total, (w0, w1) in zip(totals, weights, strict=True):
                        total.set(add_pairs(total.get(), x0 + pairs(w1), x1 + pairs(w0)))
                self._add_step(sums, line, step, later=2)
        super()._add_span(sums, first + threes, count - threes)

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        return add_pairs(total, weights, unit)

    def _as_floats(self, sums: Value, span: Value, at: int) -> Value:
        scales, starts = ((self._panel_note(span * NOTES + note) + at).load(self.lanes) for note in (SCALE, START))
        return (sums + starts.cast("bitcast", "i32")).cast("sitofp", "float") * scales


@compiler.kernel
def round_weights(code: Code) -> None:
    weight, units = code.tensor(torch.float32), code.tensor(torch.float32)
    lines, stride = code.integer(), code.integer()
    panel = 2 * code.target.lanes
    for top in (index * panel for index in code.shared_range(code.rows // panel)):  # rows come in whole panels
        for row in (top + offset for offset in code.range(panel)):
            source, target = weight + row * lines * LINE, units + row * stride
            for index, first, count in spans(lines, FixedTile.span):
                for note, value in enumerate(_round(source + first * LINE, target + first * LINE, count, LINE)):
                    (target + (lines * LINE + index * NOTES + note)).store(value)


def _round(row: Pointer, target: Pointer, lines: Value, stride: int) -> tuple[Value, Value]:
    """From pairs of bfloat16 to pairs of integers, with `stride` from line to line. A NaN reaches the scale."""
    code = lines.code
    squares, peak = Variable(code.constant(0, lanes=LINE)), Variable(code.constant(0, "i16", 2 * LINE))
    for line in code.range(lines):
        values = (row + line * LINE).load(LINE)
        squares.set(_add_squares(squares.get(), values))
        peak.set(peak.get().at_least(pairs(values) & 0x7FFF))  # magnitudes are ordered as their bits
    greatest = (peak.get().cast("zext", "i32") << 16).max().cast("bitcast", "float")
    scale = (squares.get().sum().at_least(1e-30).apply("sqrt") / LONGEST).at_least(greatest / GREATEST)

    inverse = code.constant(1) / scale
    for line in code.range(lines):
        low, high = (levels(half * inverse) for half in halves((row + line * LINE).load(LINE)))
        (target + line * stride).store(low & 0xFFFF | high << 16)

    if not takes_identity():
        return scale, code.constant(0, "i32")
    correction = Variable(code.constant(0, "i32", LINE))
    for line in code.range(lines // 3 * 3, 3):
        correction.set(add_pairs(correction.get(), *((target + (line + at) * stride).load(LINE) for at in range(2))))
    return scale, correction.get().sum() * -1


def _add_squares(total: Value, units: Value) -> Value:
    if total.code.target.pairs:
        return multiply_pairs(total, units, units)
    low, high = halves(units)
    return total + (low * low + high * high)


def pairs(units: Value) -> Value:
    return units.cast("bitcast", "i16")
