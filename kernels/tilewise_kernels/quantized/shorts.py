"""Products of bytes without VNNI. AVX2 gives them 16 bits, and widening each would take as long as multiplying.

So the 16 products of a group are summed first. Inputs and weights are rounded so that a group's norms are short, and
their product bounds the sum. It may wrap on the way. Of 32 neighbours, the even pairs are one group and the odd pairs
another, since the halves of a 32-bit lane sum those.
"""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from tilewise_kernels.llvm.dense import LINE, Sums, by_panel
from tilewise_kernels.llvm.functions import add_pairs, levels, magnitudes, multiply_bytes
from tilewise_kernels.llvm.language import Pointer, Value, Variable
from tilewise_kernels.quantized.matrix import INT8, MIXED, QuantizedMatrix, mix, signed_levels
from tilewise_kernels.quantized.rounded import MixingTile

_STEPS = 8  # that sum one group
_INPUTS_NORM, _WEIGHTS_NORM = 204, 157  # rounding adds up to 2 to each, and their product stays below 2**15
_PAIR = 126  # the magnitudes of two neighbouring weights, so that their products with 255 are not clipped
_MULTIPLE = 2**14 - 1  # a group's scale is a multiple of its row's, so that a line's four sums fit 32 bits


def round_matrix(weight: Tensor) -> QuantizedMatrix:
    """Mixed, with a scale for each group."""
    grouped = _grouped(mix(weight.float()))
    norms, pairs = grouped.square().sum((2, 4), keepdim=True).sqrt_(), grouped.abs().sum(4, keepdim=True)
    scales = (norms / _WEIGHTS_NORM).maximum(pairs.amax(2, keepdim=True) / _PAIR).clamp_(min=1e-18)
    codes = grouped.div_(scales).round_().add_(128).to(torch.uint8).flatten(1)
    columns, scales = torch.arange(weight.shape[1], device=weight.device), scales.flatten(1)
    groups = columns // (4 * _STEPS) * 2 + columns // 2 % 2
    return QuantizedMatrix(INT8, codes, scales, codes.new_full(scales.shape, 128), groups, True, True)


class ShortTile(MixingTile):
    """Here it is the inputs that have no sign.

    After a panel's scales come two notes for each half of a line: what undoes the inputs' 128, and the multiples.
    """

    span = 1

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        signed, least = signed_levels(weight), scales.amax(1, keepdim=True).clamp(min=1e-18) / _MULTIPLE
        starts = _grouped(signed).sum((2, 4), dtype=torch.int16) * -128
        notes = torch.stack([starts, (scales / least).round().short().view_as(starts)], dim=2).flatten(1)
        return by_panel(torch.cat([part.view(torch.int32) for part in (signed, least, notes)], dim=1))

    def heights(self) -> tuple[int, ...]:
        return (1, 3, 5)

    def _round(self, row: Pointer, target: Pointer, first: Value, count: Value) -> tuple[Value, Value]:
        values = self._prepared((row + first * MIXED).load(MIXED))
        squares = (values * values).pick
        low, high = (reduce(add, (squares(range(at, at + 8)) for at in range(top, top + 32, 8))) for top in (0, 32))
        by_group = reduce(add, (low.pick([at, at + 2, at + 8, at + 10], high) for at in (0, 1, 4, 5)))
        norm = by_group.max().apply("sqrt")
        peak = magnitudes(values).max().cast("bitcast", "float")
        scale = (peak * (1 / 127)).at_least(norm * (1 / _INPUTS_NORM)).at_least(1e-18)  # below it, squares vanish
        rounded = levels(values * (self.code.constant(1) / scale)) + 128
        (target + first * (self.height * LINE)).store(rounded.cast("trunc", "i8"))
        return scale * self._gain, self.code.constant(0, "i32")

    def _add_span(self, sums: Sums, first: Value, count: Value) -> None:
        self._prefetch_line(first)
        for half in range(LINE // _STEPS):
            starts, multiples = (self._registers(first * 4 + (2 * half + note)) for note in (1, 2))
            shorts = [[Variable(start) for start in starts] for _ in sums]
            for step in self.code.range(_STEPS):
                self._add_step(shorts, first, step + half * _STEPS)
            for totals, own in zip(sums, shorts, strict=True):
                for total, short, multiple in zip(totals, own, multiples, strict=True):
                    earlier = total.get() if half else self.code.constant(0, "i32", self.lanes)
                    total.set(add_pairs(earlier, short.get(), multiple))

    def _add_product(self, total: Value, weights: Value, unit: Value) -> Value:
        return (total.cast("bitcast", "i16") + multiply_bytes(unit, weights)).cast("bitcast", "i32")

    def _registers(self, note: Value) -> list[Value]:
        return [(self._panel_note(note) + at).view(torch.int32).load(self.lanes) for at in (0, self.lanes)]


def _grouped(rows: Tensor) -> Tensor:  # [rows, halves of lines, steps, groups, 2]
    return rows.unflatten(1, (-1, _STEPS, 2, 2))
