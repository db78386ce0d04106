"""Products of 4-bit weights with AVX2, which decodes and multiplies integers faster than floats.

A code's level times its group's multiple is a weight in 16-bit fixed point. From there on it is bfloat16's product.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewise_kernels.llvm import fixed
from tilewise_kernels.llvm.dense import LINE, Product, Sums, by_panel
from tilewise_kernels.llvm.language import Value
from tilewise_kernels.llvm.spans import NOTES
from tilewise_kernels.llvm.strassen import StrassenTile
from tilewise_kernels.quantized.matrix import Coding, QuantizedMatrix

_PER_LINE = 2 * LINE
_SAMPLE = 128  # outputs, by which an input's weights are judged
_PIECE = 2**19  # codes that are turned into floats at once
_SLACK = 0.99  # for what rounding the multiples adds to a norm
_COARSE = 512  # levels of fixed point, below which a group's greatest weight must not fall
_MIDDLE = 2**11  # of the twelve bits that hold an integer's multiple


def product(matrix: QuantizedMatrix, bias: Tensor | None) -> Product | None:
    """None if a group begins within a line, or if fixed point does not suit the weights."""
    outputs, inputs = matrix.shape
    edges = [inputs, *(matrix.groups.diff().nonzero().flatten() + 1).tolist()]
    lines = next((lines for lines in (4, 2, 1) if not any(edge % (lines * _PER_LINE) for edge in edges)), None)
    sample = matrix.rows(slice(None, None, max(1, outputs // _SAMPLE)))
    if lines is None or not fixed.suits(sample.dequantize()):
        return None
    tile = _tile(matrix.coding, lines)
    scales = tile.scales(matrix)
    return None if scales is None else Product(matrix.codes, bias, tile, torch.bfloat16, scales)


class _NibbleTile(fixed.FixedTile):
    """A step of a panel is 16 bytes. After the steps come the spans' notes, and then one of 16 bits for each group."""

    packing = 4
    group: int  # lines; it divides a span
    table: tuple[float, ...]
    apart: int  # outputs, between a byte's two nibbles

    @classmethod
    def inputs_per_line(cls, weight: Tensor) -> int:
        return _PER_LINE

    @classmethod
    def scales(cls, matrix: QuantizedMatrix) -> Tensor | None:  # int32 [outputs, notes]
        """None if one group so outweighs another of its span that the other's multiple would be coarse."""
        size, per_span = cls.group * _PER_LINE, cls.span // cls.group
        scales, zeros = (each[:, matrix.groups[::size]] for each in (matrix.scales.float(), matrix.zeros))
        norms, reaches = cls._measure_in_pieces(matrix.codes.unflatten(1, (-1, size)), zeros)  # [outputs, groups]
        scales = scales * (norms > 0)  # quantizers give an empty group any scale
        spans = zip(*((each * scales.abs()).split(per_span, dim=1) for each in (norms, reaches)), strict=True)
        worths = torch.stack([_worth(*span) for span in spans], dim=1)  # [outputs, spans]
        multiples = scales / worths.repeat_interleave(per_span, dim=1)[:, : scales.shape[1]]
        if ((multiples.abs() * reaches < _COARSE) & (scales != 0)).any():
            return None
        of_spans = F.pad(worths[..., None], (0, NOTES - 1)).flatten(1).view(torch.int32)
        return torch.cat([of_spans, cls._group_notes(multiples, zeros)], dim=1)

    @classmethod
    def panels(cls, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        low, high = weight.unflatten(0, (-1, 2, cls.apart)).unbind(1)
        steps = (low | high << 4).view(torch.int16).flatten(0, 1).unflatten(0, (-1, 8)).transpose(1, 2)
        count = weight.shape[1] // (cls.group * _PER_LINE)
        of_spans, of_groups = scales[:, :-count], F.pad(scales[:, -count:].short(), (0, count % 2))
        parts = [part.flatten(1).view(torch.int32) for part in (steps, by_panel(of_spans), by_panel(of_groups))]
        return torch.cat(parts, dim=1).unflatten(1, (-1, 16))

    @classmethod
    def _measure_in_pieces(cls, codes: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        outputs = -(-_PIECE // codes[0].numel())
        norms, reaches = zip(*map(cls._measure, codes.split(outputs), zeros.split(outputs)), strict=True)
        return torch.cat(norms), torch.cat(reaches)

    @classmethod
    @abstractmethod
    def _measure(cls, codes: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:  # from [outputs, groups, inputs]
        """Each group's norm of levels, and a level whose weight must fit in fixed point."""

    @classmethod
    @abstractmethod
    def _group_notes(cls, multiples: Tensor, zeros: Tensor) -> Tensor:  # int32 [outputs, groups]
        """From what one level is worth in fixed point."""

    def _groups(self, first: Value, count: Value) -> Iterator[Value]:
        """A loop over the first line of each."""
        return (first + line for line in self.code.range(count, self.group))

    def _add_group(self, sums: Sums, first: Value, weights: Callable[[Value], list[Value]]) -> None:
        """`weights` decodes a step's bytes."""
        for line in (first + index for index in self.code.range(self.group)):
            self._prefetch_line(line)
            for step in self.code.range(LINE):
                units = (self._unit(line, step, row) for row in range(len(sums)))
                self._add_products(sums, weights(self._bytes(line, step)), units)

    def _bytes(self, line: Value, step: Value) -> Value:
        return (self._panel.view(torch.uint8) + (line * LINE + step) * self.width).load(self.width)

    def _group_note(self, line: Value) -> list[Value]:
        """By register, with each output's in both halves of its lane."""
        of_groups = self._panel_note((self.lines + self.span - 1) // self.span * NOTES).view(torch.int16)
        own = of_groups + line // self.group * self.width
        return [(own + at).load(self.lanes).pick([half // 2 for half in range(16)]) for at in (0, self.lanes)]


class _IntegerTile(_NibbleTile):
    """A group's note is its zero, above its multiple. Weights are exact multiples, so that may wait for their sum."""

    apart = 8

    @classmethod
    def _measure(cls, codes: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        levels = codes.float().sub_(zeros[..., None]).abs_()
        return levels.norm(dim=2), levels.amax(2).clamp_(min=fixed.GREATEST / _MIDDLE)  # so that a multiple fits

    @classmethod
    def _group_notes(cls, multiples: Tensor, zeros: Tensor) -> Tensor:
        return zeros.int() << 12 | multiples.round().int() + _MIDDLE

    def _add_span(self, sums: Sums, first: Value, count: Value) -> None:
        for line in self._groups(first, count):
            notes, own = self._group_note(line), self._start([self.code.constant(0, "i32")] * len(sums))
            self._add_group(own, line, partial(self._decoded, notes))
            for totals, terms in zip(sums, own, strict=True):
                for total, term, note in zip(totals, terms, notes, strict=True):
                    total.set(total.get() + term.get() * _multiple(note.cast("bitcast", "i32")))

    def _weights(self, line: Value, step: Value, later: int = 0) -> list[Value]:
        notes = self._group_note(line + later)
        levels = self._decoded(notes, self._bytes(line + later, step))
        return [(each * _multiple(note)).cast("bitcast", "i32") for each, note in zip(levels, notes, strict=True)]

    def _decoded(self, notes: list[Value], step: Value) -> list[Value]:
        both = step.cast("zext", "i16")
        return [codes - (note >> 12) for codes, note in zip((both & 15, both >> 4), notes, strict=True)]


class _TableTile(_NibbleTile):
    """Levels are fractions in 16 bits. A group's note is the weight for a whole one."""

    apart = 4  # AVX2 shuffles within each half of a register

    @classmethod
    def _measure(cls, codes: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        levels = codes.new_tensor(cls.table, dtype=torch.float32).index_select(0, codes.flatten().int())
        norms = levels.view(codes.shape).norm(dim=2)
        return norms, torch.full_like(norms, cls._whole())

    @classmethod
    def _whole(cls) -> float:
        """The level that 2**15 stands for."""
        return max(map(abs, cls.table)) * 2**15 / (2**15 - 1)

    @classmethod
    def _group_notes(cls, multiples: Tensor, zeros: Tensor) -> Tensor:
        return (multiples * cls._whole()).round_().int()

    def _add_span(self, sums: Sums, first: Value, count: Value) -> None:
        for line in self._groups(first, count):
            self._add_group(sums, line, partial(self._decoded, self._group_note(line)))

    def _weights(self, line: Value, step: Value, later: int = 0) -> list[Value]:
        return self._decoded(self._group_note(line + later), self._bytes(line + later, step))

    def _decoded(self, notes: list[Value], step: Value) -> list[Value]:
        code, levels = self.code, [round(level / self._whole() * 2**15) for level in self.table]
        twice = step.cast("bitcast", "i32").pick([0, 1, 2, 3] * 2)
        codes = (twice >> code.vector([0] * 4 + [4] * 4, "i32")).cast("bitcast", "i8") & 15
        tables = (code.vector([level >> bits & 255 for level in levels] * 2, "i8") for bits in (0, 8))
        low, high = (code.call(codes, "llvm.x86.avx2.pshuf.b", table, codes) for table in tables)
        weights = []
        for first, note in zip((0, 8), notes, strict=True):
            zipped = [half + first + byte + side for half in (0, 16) for byte in range(8) for side in (0, 32)]
            scaled = code.call(note, "llvm.x86.avx2.pmul.hr.sw", fixed.pairs(low.pick(zipped, high)), note)
            weights.append(scaled.cast("bitcast", "i32"))
        return weights


@cache
def _tile(coding: Coding, lines: int) -> type[_NibbleTile]:
    """Strassen's tile decodes once for a block of rows, so it pays sooner than for bfloat16, and at any width."""
    plain = type("Plain", (_TableTile if coding.table else _IntegerTile,), {"group": lines, "table": coding.table})
    return type("Strassen", (StrassenTile, plain), {"plain": plain, "least_rows": 17, "most_inputs": math.inf})


def _worth(norms: Tensor, reaches: Tensor) -> Tensor:  # [outputs, groups] -> [outputs]
    """Of one level of fixed point, in a span whose groups have such weights."""
    norm = norms.double().norm(dim=1).float()  # no square vanishes
    return (norm / fixed.LONGEST).maximum(reaches.amax(1) / fixed.GREATEST).clamp_(min=1e-37) / _SLACK


def _multiple(note: Value) -> Value:
    return (note & 2 * _MIDDLE - 1) - _MIDDLE
