"""Products in integers. Inputs are rounded as they are copied, a span at a time, so an outlier harms only its span."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from tilewise_kernels.llvm.compiler import has_vnni
from tilewise_kernels.llvm.dense import LINE, Sums, Tile
from tilewise_kernels.llvm.language import Pointer, Value

NOTES = 2  # units that describe a span of one row. They follow all the row's values.
SCALE, START = range(NOTES)  # what one level is worth, and the integer at which the span's sums begin


class IntegerTile(Tile, ABC):
    span: int  # lines

    def bunch_size(self) -> Value:
        notes = (self.lines + self.span - 1) // self.span * NOTES
        return (self.lines + (notes + LINE - 1) // LINE) * (LINE * self.height)

    def _copy_row(self, row: Pointer, target: Pointer) -> None:
        for index, first, count in spans(self.lines, self.span):
            for note, value in enumerate(self._round(row, target, first, count)):
                (self._notes(target, index) + note).store(value)

    def _multiply(self, rows: int) -> None:
        self._store(self._start([self.code.constant(0)] * rows), self.sums)
        for index, first, count in spans(self.lines, self.span):
            notes = [self._notes(self._bunch, index) + row * LINE for row in range(rows)]
            sums = self._start([(own + START).view(torch.int32).load() for own in notes])
            self._add_span(sums, first, count)
            for row, (totals, own) in enumerate(zip(sums, notes, strict=True)):
                for at, total in zip((0, self.lanes), totals, strict=True):
                    self._add_scaled(self.sums + (row * self.width + at), total.get(), own, index, at)

    def _add_scaled(self, place: Pointer, sums: Value, notes: Pointer, span: Value, at: int) -> None:
        """Adds a span's sums for the row that has these notes."""
        place.store(place.load(self.lanes) + self._as_floats(sums, span, at) * (notes + SCALE).load())

    @abstractmethod
    def _round(self, row: Pointer, target: Pointer, first: Value, count: Value) -> tuple[Value, Value]:
        """Copies so many lines from `first` on, and returns their notes."""

    def _add_span(self, sums: Sums, first: Value, count: Value) -> None:
        for line in self.code.range(count):
            self._add_line(sums, first + line)

    def _add_line(self, sums: Sums, line: Value) -> None:
        """Without VNNI a product takes two instructions, which leaves a whole bunch no time to fetch at every step."""
        if has_vnni() or len(sums) < self.height:
            super()._add_line(sums, line)
            return
        self._prefetch_line(line)
        for step in self.code.range(LINE):
            self._add_step(sums, line, step)

    def _prefetch_line(self, line: Value) -> None:
        for step in range(0, LINE, 4):
            self._prefetch((line * LINE + step) * 2)

    def _as_floats(self, sums: Value, span: Value, at: int) -> Value:
        """A span's sums for the panel's outputs from `at` on."""
        return sums.cast("sitofp", "float")

    def _notes(self, row: Pointer, span: Value) -> Pointer:
        return row + ((self.lines + span * NOTES // LINE) * (self.height * LINE) + span * NOTES % LINE)

    def _panel_note(self, index: Value | int) -> Pointer:
        return self._panel + (self.lines * (LINE // self.packing) + index) * self.width


def spans(lines: Value, span: int) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over each one's number, first line and count of lines."""
    for index in lines.code.range((lines + span - 1) // span):
        yield index, index * span, (lines - index * span).at_most(span)
